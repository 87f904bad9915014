"""What the chosen weight files hold, and whether they are whole."""

import re
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from .findings import Finding, WeightsError, describe
from .headers import (
    DamagedError,
    Header,
    PointerError,
    read_header,
    read_sample,
    read_tensor,
)
from .report import Kind, Repair, quote_some
from .selection import DAMAGED, Selection, select
from .store import Repository, Store

Weights = Iterable[tuple[str, torch.Tensor]]

_REQUESTS_AT_ONCE = 8
# Phi-4-multimodal and Jina's encoders carry adapters by design, under other names.
_UNMERGED = re.compile(
    r"\.(lora_(embedding_)?[AB]\.(?!vision\.|speech\.)|modules_to_save\.)"
)

MISSING = Finding(
    "Weight files are missing",
    "The download or the copy did not finish. Fetch these files again.",
)
_POINTERS = Finding(
    "Weight files are Git LFS pointers, not weights",
    "The model was cloned without Git LFS. Run `git lfs install && git lfs pull` in "
    "its folder, or fetch it with `hf download`.",
)
_TWICE = Finding(
    "Tensors stand in more than one file, with other values and no index to choose",
    "The folder holds the weights of two runs. Move the older files out of it.",
)
_ADAPTER = Finding(
    "The weights hold a LoRA adapter that was never merged",
    "The model was saved while PEFT still wrapped it. Call merge_and_unload() before "
    "save_pretrained(), or save the adapter alone and serve that folder.",
)


@dataclass(frozen=True)
class WeightFiles:
    store: Store
    selection: Selection
    headers: dict[str, Header | None]

    @cached_property
    def tensors(self) -> Header:
        """Empty if any file would not tell."""
        tensors: Header = {}
        for header in self.headers.values():
            if header is None:
                return {}
            tensors |= header
        for name, files in self.stored_twice.items():
            if (file := self.selection.index.get(name, "")) in files:
                tensors[name] = (self.headers[file] or {})[name]
        return tensors

    @cached_property
    def stored_twice(self) -> dict[str, list[str]]:
        seen: set[str] = set()
        twice: set[str] = set()
        for header in filter(None, self.headers.values()):
            twice |= seen.intersection(header)
            seen.update(header)
        return {
            name: [file for file, each in self.headers.items() if name in (each or ())]
            for name in twice
        }

    @property
    def repairs(self) -> list[Repair]:
        repairs = self.selection.repairs
        if self.stored_twice and self.selection.index:
            detail = (
                f"followed it for {quote_some(sorted(self.stored_twice))}, stored twice"
            )
            repairs.append(Repair(Kind.WEIGHTS, self.selection.layout.index, detail))
        if missing := self.selection.missing:
            detail = f"did without {quote_some(missing)}, as the model needs no more"
            repairs.append(Repair(Kind.WEIGHTS, "weights", detail))
        return repairs

    def each_once(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """A loader's stream does not say which file a tensor is from."""
        homes = {
            name: self._home(name, files) for name, files in self.stored_twice.items()
        }
        yield from ((name, each) for name, each in weights if name not in homes)
        yield from ((name, self._read(file, name)) for name, file in homes.items())

    def _home(self, name: str, files: list[str]) -> str:
        if (file := self.selection.index.get(name, "")) in files:
            return file
        first, *others = (self._read(file, name).flatten() for file in files)
        if all(torch.equal(_as_bytes(first), _as_bytes(each)) for each in others):
            return files[0]
        raise self.refusal(_TWICE.about([f"{name} ({', '.join(files)})"]))

    def read(self, name: str) -> torch.Tensor:
        return self._read(self._file_of(name), name)

    def sample(self, name: str, file: str | None = None) -> bytes | None:
        """A few of a tensor's bytes, if they are on this machine and easy to find."""
        file = file or self._file_of(name)
        path = self.store.local_path(file)
        return read_sample(path, (self.headers[file] or {})[name]) if path else None

    def _file_of(self, name: str) -> str:
        files = [file for file, each in self.headers.items() if name in (each or ())]
        listed = self.selection.index.get(name, "")
        return listed if listed in files else files[0]

    def unsettled_copies(self) -> list[str]:
        """Tensors stored twice, that only their values tell to be equal.

        Refuses those whose samples already differ.
        """
        unsettled = []
        for name, files in sorted(self.stored_twice.items()):
            if self.selection.index.get(name) not in files:
                if len({self.sample(name, file) for file in files} - {None}) > 1:
                    raise self.refusal(_TWICE.about([f"{name} ({', '.join(files)})"]))
                unsettled.append(name)
        return unsettled

    def _read(self, file: str, name: str) -> torch.Tensor:
        path = self.store.local_path(file) or self.store.download([file]) / file
        return read_tensor(path, name)

    def refusal(self, *findings: Finding) -> WeightsError:
        return WeightsError(describe(f"{self.store.name} cannot be loaded.", findings))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(torch.uint8)


def examine(store: Store, load_format: str = "auto") -> WeightFiles | None:
    """Only files that the loader would read are judged."""
    return _examine(store, load_format, store.version())


# One start asks several times.
@lru_cache(maxsize=4)
def _examine(store: Store, load_format: str, version: Hashable) -> WeightFiles | None:
    if (selection := select(store, load_format)) is None:
        return None
    flaws: dict[Finding, list[str]] = {}

    def header_of(file: str) -> Header | None:
        try:
            return read_header(store, file)
        except DamagedError as error:
            flaw = _POINTERS if isinstance(error, PointerError) else DAMAGED
            path = store.local_path(file) if flaw is DAMAGED else None
            size = f" ({path.stat().st_size:,} bytes)" if path else ""
            flaws.setdefault(flaw, []).append(file + size)
            return None

    threads = _REQUESTS_AT_ONCE if isinstance(store, Repository) else 1
    with ThreadPoolExecutor(threads) as pool:
        headers = pool.map(header_of, selection.files)
        files = WeightFiles(
            store, selection, dict(zip(selection.files, headers, strict=True))
        )
    if _lacks_files(files):
        flaws[MISSING] = list(selection.missing)
    if unmerged := [name for name in files.tensors if _UNMERGED.search(name)]:
        flaws[_ADAPTER] = unmerged
    if flaws:
        raise files.refusal(*(flaw.about(names) for flaw, names in flaws.items()))
    return files


def _lacks_files(files: WeightFiles) -> bool:
    """What names alone promise may not be needed, which only the model can tell."""
    selection = files.selection
    return bool(selection.missing) and (
        not files.tensors
        or not files.store.files.isdisjoint(selection.missing)  # a link to nothing
        or not files.tensors.keys() >= selection.index.keys()
    )
