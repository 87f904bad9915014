"""Watch one call of a model's `load_weights`: what it reads, and where it writes.

Hundreds of models rename, split and fuse tensors in code of their own, so names do not
say what became of a tensor. The torch operations that touch its memory do.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

Weights = Iterable[tuple[str, torch.Tensor]]

_ROUNDS_TO_INFINITY = 65520


@dataclass(slots=True)
class Source:
    """The memory of one checkpoint tensor, or of several that are tied."""

    end: int
    # The weak reference stops a new storage from reusing the id, and holds no memory.
    storage: StorageWeakRef
    names: list[str] = field(default_factory=list)
    handed_over: Callable[[], torch.Tensor | None] = lambda: None
    read: bool = False
    copied_to: str | None = None  # the parameter that took it straight
    # Of the tensor that was last handed over here.
    size: int = 0
    bytes_read: int = 0
    set_aside: bool = False  # by a rule in the model's WeightsMapper

    @property
    def is_consumed(self) -> bool:
        """A tensor that the model still holds counts, as it may be read later."""
        return self.read or self.handed_over() is not None


class Sources:
    """The checkpoint tensors seen so far, found by the memory of any view of them."""

    def __init__(self) -> None:
        self._by_storage: dict[int, dict[int, Source]] = {}

    def __iter__(self) -> Iterator[Source]:
        for sources in self._by_storage.values():
            yield from sources.values()

    def add(self, name: str, tensor: torch.Tensor) -> None:
        storage = StorageWeakRef(tensor.untyped_storage())
        start, end = byte_range(tensor)
        sources = self._by_storage.setdefault(storage.cdata, {})
        source = sources.pop(start, None) or Source(end, storage)
        source.end, source.handed_over = end, weakref.ref(tensor)
        source.size, source.bytes_read = tensor.nbytes, 0
        source.names.append(name)
        sources[start] = source

    def find(self, tensor: torch.Tensor) -> Source | None:
        if sources := self._by_storage.get(storage_of(tensor)):
            offset = tensor.storage_offset() * tensor.itemsize
            for start, source in reversed(sources.items()):  # usually the newest
                if start <= offset < source.end:
                    return source
        return None


@dataclass(frozen=True, slots=True)
class Write:
    """Bytes of a parameter, counted from its start. They need not be contiguous."""

    start: int
    end: int
    size: int


class Watcher(TorchDispatchMode):
    def __init__(
        self, parameters: Mapping[str, torch.Tensor], sources: Sources
    ) -> None:
        super().__init__()
        self.writes: dict[str, list[Write]] = {}
        # For each tensor copied into fp16: its largest value, if that did not fit.
        self.peaks: dict[str, float | None] = {}
        self.loading: str | None = None  # the tensor that the model was last given
        self._sources = sources
        self._parameters: dict[int, list[tuple[str, int, int]]] = {}
        # The weak references stop new storages from reusing these ids.
        self._storages = [
            StorageWeakRef(tensor.untyped_storage())
            for tensor in parameters.values()
            if is_plain(tensor)
        ]
        for name, tensor in parameters.items():
            if is_plain(tensor):
                entry = (name, *byte_range(tensor))
                self._parameters.setdefault(storage_of(tensor), []).append(entry)

    def follow(
        self, weights: Weights, inspect: Callable[[str, torch.Tensor], None]
    ) -> Weights:
        """Pass the tensors on. Fetching and inspecting them is not watched."""
        iterator = iter(weights)
        while True:
            self.loading = None
            if is_innermost := _get_current_dispatch_mode() is self:
                self.__exit__(None, None, None)
            try:
                if (item := next(iterator, None)) is None:
                    return
                name, tensor = item
                if is_plain(tensor) and tensor.numel() and not tensor.is_meta:
                    inspect(name, tensor)
                    tensor = _alias(tensor)
                    self._sources.add(name, tensor)
            finally:
                if is_innermost:
                    self.__enter__()
            self.loading = name
            yield name, tensor

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        if operation.is_view and _is_view_of(result, args[0]):
            return result
        for tensor in _tensors(args):
            if source := self._sources.find(tensor):
                source.read = True
                source.bytes_read += tensor.nbytes
        if operation is torch.ops.aten.copy_.default:
            self._note_copy(*args[:2])
        elif operation._schema.is_mutable:
            for tensor in _tensors([(kwargs or {}).get("out", args[:1])]):
                self._note_write(tensor)
        return result

    def _note_write(self, target: torch.Tensor) -> str | None:
        written = None
        if candidates := self._parameters.get(storage_of(target)):
            start, end = byte_range(target)
            for name, first, last in candidates:
                if start < end and start < last and first < end:
                    write = Write(start - first, end - first, target.nbytes)
                    self.writes.setdefault(name, []).append(write)
                    written = written or name
        return written

    def _note_copy(self, target: torch.Tensor, values: torch.Tensor) -> None:
        if (name := self._note_write(target)) is None or not is_plain(values):
            return
        if source := self._sources.find(values):
            source.copied_to, name = name, source.names[-1]
        if target.dtype == torch.float16 and self.peaks.get(name) is None:
            self.peaks[name] = overflowing_peak(target, values)


def set_aside(tensor: torch.Tensor) -> None:
    """The model's own code says that it has no use for this tensor."""
    watcher = _get_current_dispatch_mode()
    if isinstance(watcher, Watcher) and (source := watcher._sources.find(tensor)):
        source.set_aside = True


def overflowing_peak(stored: torch.Tensor, values: torch.Tensor) -> float | None:
    """The largest magnitude in `values`, if their fp16 copy `stored` is not finite."""
    if values.is_meta or not values.is_floating_point() or values.itemsize < 2:
        return None
    # The stored copy is quicker to scan, being on the card, but a meta one has no data.
    limits = torch.aminmax(values if stored.is_meta else stored)
    if all(abs(limit.item()) < _ROUNDS_TO_INFINITY for limit in limits):
        return None
    if values.dim() < 2 and (values.isinf().all() or values.isneginf().any()):
        return None  # these infinities are deliberate, as in a limit or a mask
    return values.abs().max().item()


def is_plain(tensor: object) -> bool:
    """Whether it has memory of its own, unlike a tracer or a distributed tensor."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and torch._C._has_storage(tensor)
    )


def storage_of(tensor: torch.Tensor) -> int:
    if not torch._C._has_storage(tensor):
        return 0
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """From its first byte to its last, within its storage."""
    start = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    extent = tensor.numel() and 1 + sum((size - 1) * step for size, step in steps)
    return start * tensor.itemsize, (start + extent) * tensor.itemsize


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """A new object for the same memory. It stays alive only if the model keeps it."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return tensor
    alias = tensor.detach()
    vars(alias).update(vars(tensor))
    return alias


def _is_view_of(result: object, tensor: torch.Tensor) -> bool:
    """`to`, `reshape` and `contiguous` are listed as views, but may copy."""
    if not isinstance(result, torch.Tensor):
        return True
    return storage_of(result) == storage_of(tensor)


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
