"""A card that skips the arithmetic, so that a model of full size runs in seconds.

Weights and activations are pages of zeros that are never written. What steers the
kernels is still computed: positions, lengths and block tables. An observer is shown
each launch, those that a CUDA graph replays too.
"""

import math
import mmap
from collections.abc import Callable, Hashable, Sequence
from functools import partial, wraps
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tools.rehearsal.mock import (
    collectives,
    graphs,
    interpreter,
    memory,
    op_models,
    ops,
    tensors,
)
from tools.rehearsal.mock.runtime import constant, nothing, replace

# A tensor with more elements than this is a weight or an activation.
_MOST_FLOATS, _MOST_INDICES = 1 << 10, 1 << 19
_MAPPED_BYTES = 1 << 16
_NO_KERNEL = ("_unsafe_view", "_local_scalar_dense", "set_", "resize_")
_RUNNER_MODULES = ("vllm.v1.worker.gpu.", "vllm.v1.attention.")
_FEW_PROGRAMS = 16


class Observer(Protocol):
    def our_op(self, op: OpOverload, arguments: dict[str, Any]) -> None:
        """It has not run."""

    def triton(
        self, kernel: JITFunction, grid: Sequence[int], arguments: dict[str, Any]
    ) -> None:
        """It has not run. If it `steers`, the observer must run it, once."""

    def library_op(
        self, name: str, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        """One of torch's ops, or of upstream's compiled ones."""

    def collective(self, name: str, sent_bytes: int) -> None: ...


observer: Observer | None = None


def steers(kernel: JITFunction, grid: Sequence[int], arguments: object) -> bool:
    """Whether later launches depend on it. Passes over the logits are slow to
    interpret, and without them the token chosen is 0."""
    floats = (each for each in memory.tensors_in(arguments) if each.is_floating_point())
    is_pass = math.prod(grid) > _FEW_PROGRAMS and any(map(_is_large, floats))
    return kernel.module.startswith(_RUNNER_MODULES) and not is_pass


def signature(value: object) -> Hashable:
    """Equal for arguments that differ only in their tensors' contents."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return signature(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    return repr(value)


def _by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def written(op: OpOverload, arguments: dict[str, Any]) -> list[Tensor]:
    names = (each.name for each in op._schema.arguments if each.is_write)
    return list(memory.tensors_in([arguments.get(name) for name in names]))


def _is_large(tensor: Tensor) -> bool:
    most = _MOST_FLOATS if tensor.is_floating_point() else _MOST_INDICES
    return tensor.numel() > most


def _zeros_like(meta: Tensor) -> Tensor:
    size = meta.untyped_storage().nbytes()
    if size < _MAPPED_BYTES:
        data = torch.zeros(size, dtype=torch.uint8, device="cpu")
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        data = torch.frombuffer(pages, dtype=torch.uint8)
    tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
    return tensor.set_(data.untyped_storage(), 0, meta.shape, meta.stride())


def _on_meta(tensor: Tensor) -> Tensor:
    layout = tensor.shape, tensor.stride()
    return torch.empty_strided(*layout, dtype=tensor.dtype, device="meta")


_results: dict[Hashable, Any] = {}


def _shapes_of(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if (key := (op, signature((args, kwargs)))) not in _results:
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if any(argument.name == "device" for argument in op._schema.arguments):
            kwargs["device"] = "meta"
        _results[key] = op(*args, **kwargs)
    return _results[key]


class _SkipLargeOps(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, op._opname
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if is_view or name in _NO_KERNEL or op.namespace != "aten":
            return op(*args, **kwargs)
        inputs = list(memory.tensors_in((args, kwargs)))
        if any(tensor.is_meta for tensor in inputs) or _is_meta(kwargs.get("device")):
            return op(*args, **kwargs)
        if "empty" in name:
            return _zeros_like(_shapes_of(op, args, kwargs))
        outputs = written(op, _by_name(op, args, kwargs))
        if name == "all":  # the loaders ask so whether what they were given is valid
            result = _zeros_like(_shapes_of(op, args, kwargs)).fill_(True)
        elif not any(map(_is_large, inputs or [_shapes_of(op, args, kwargs)])):
            result = op(*args, **kwargs)
        elif outputs:
            result = outputs[0] if len(outputs) == 1 else tuple(outputs)
        else:
            result = tree_map_only(Tensor, _zeros_like, _shapes_of(op, args, kwargs))
        if observer:
            observer.library_op(op._schema.name, inputs, [*memory.tensors_in(result)])
        return result


def _is_meta(device: torch.device | None) -> bool:
    return device is not None and device.type == "meta"


def _skipping(compute_on: Callable[..., Any]) -> Callable[..., Any]:
    def compute(card: int, call: partial[Any], inputs: list[Tensor]) -> Any:
        @wraps(call.func)
        def skipped() -> Any:
            with _SkipLargeOps():
                return call()

        return compute_on(card, partial(skipped), inputs)

    return compute


def _compiled_op(find: Callable[[str], Any], name: str) -> Callable[..., Any]:
    namespace, _, short_name = name.partition("::")
    op = getattr(getattr(torch.ops, namespace), short_name).default
    if op._schema.returns:
        return find(name)

    def call(*args: Any, **kwargs: Any) -> None:
        arguments = _by_name(op, args, kwargs)
        outputs = written(op, arguments)
        if observer:
            observer.library_op(name, list(memory.tensors_in(arguments)), outputs)
        if observer and not all(tensor.is_floating_point() for tensor in outputs):
            if "gating_output" in arguments:
                # Every router's logits are zeros, which would choose the same experts.
                seeded = torch.Generator().manual_seed(0)
                arguments["gating_output"].normal_(generator=seeded)
            find(name)(*args, **kwargs)

    return call


def _launch_ours(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    def launch() -> None:
        if observer:
            observer.our_op(op, _by_name(op, args, kwargs))

    graphs.launch(launch)


def _launch_triton(
    kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> None:
    """Without compiling it, which would take most of the time."""
    if warmup:
        return
    bind = kernel.device_caches[memory.selected_card][-1]
    arguments = bind(*args, **kwargs)[0]
    sides = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]

    def launch() -> None:
        if observer:
            observer.triton(kernel, sides, arguments)
        elif steers(kernel, sides, arguments):
            interpreter.run(kernel, sides, list(arguments.values()))

    graphs.launch(launch)


def _collective(name: str) -> Callable[..., None]:
    def method(self: Any, send: Any, out: Any, count: int, dtype: int, *_: Any) -> None:
        def launch() -> None:
            if observer:
                observer.collective(name, count * collectives.DTYPES[dtype].itemsize)

        graphs.launch(launch)

    return method


def install() -> None:
    """In a job's fork, before the engine starts."""
    replace(memory, mark_uninitialized=nothing)
    replace(tensors, _compute_on=_skipping(tensors._compute_on))
    replace(op_models, find=partial(_compiled_op, op_models.find))
    for name, packet in ops.our_launching_ops.items():
        tensors.op_handlers[name] = partial(_launch_ours, packet.default)
    replace(JITFunction, run=_launch_triton)
    replace(Autotuner, _bench=constant([1.0] * 3))
    replace(
        collectives.NcclLibrary,
        ncclCommInitRank=nothing,
        ncclAllReduce=_collective("all_reduce"),
        ncclAllGather=_collective("all_gather"),
    )
