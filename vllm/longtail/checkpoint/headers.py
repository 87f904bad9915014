"""The names, types and shapes in a weight file, read without its values."""

import math
import os
import zipfile
from pathlib import Path
from typing import IO

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import _TYPES, load_file

from .store import Store

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SAMPLE_BYTES = 1024
_POINTER = b"version https://git-lfs"
_FLOAT_NAMES = {
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}
PLAIN_FLOATS = frozenset(_FLOAT_NAMES.values())


class Entry(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int] = (0, 0)

    @property
    def torch_dtype(self) -> torch.dtype:
        return _TYPES.get(self.dtype) or getattr(torch, self.dtype.split(".")[-1])

    @property
    def nbytes(self) -> int:
        start, end = self.data_offsets
        return end - start or math.prod(self.shape) * self.torch_dtype.itemsize

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.torch_dtype, device="meta")


Header = dict[str, Entry]
_ENTRY = msgspec.json.Decoder(Entry)


class DamagedError(Exception):
    pass


class PointerError(DamagedError):
    pass


def read_header(store: Store, file: str) -> Header | None:
    """None for a pickle that only the loader can judge."""
    with store.open(file) as stream:
        return _parse(stream, file, is_local=store.local_path(file) is not None)


def _parse(stream: IO[bytes], file: str, *, is_local: bool) -> Header | None:
    start = stream.read(len(_POINTER))
    if start == _POINTER:
        raise PointerError
    size = stream.seek(0, os.SEEK_END)
    if file.endswith(".safetensors"):
        return _parse_safetensors(stream, int.from_bytes(start[:8], "little"), size)
    # torch.save writes a zip archive, whose directory is at the end.
    is_archive = start.startswith(b"PK")
    if not start or (is_archive and not zipfile.is_zipfile(stream)):
        raise DamagedError
    # Before torch 1.6 it wrote one stream, which has to be read whole.
    return _parse_pickle(stream) if is_archive or is_local else None


def _parse_safetensors(stream: IO[bytes], length: int, size: int) -> Header:
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise DamagedError
    stream.seek(8)
    try:
        parts = msgspec.json.decode(stream.read(length), type=dict[str, msgspec.Raw])
        parts.pop("__metadata__", None)
        header = {name: _ENTRY.decode(raw) for name, raw in parts.items()}
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamagedError from None
    if (
        8 + length + max((e.data_offsets[1] for e in header.values()), default=0)
        != size
    ):
        raise DamagedError
    return header


def _parse_pickle(stream: IO[bytes]) -> Header | None:
    stream.seek(0)
    try:
        state = torch.load(stream, map_location="meta", weights_only=True)
        return {
            name: Entry(_FLOAT_NAMES.get(each.dtype, str(each.dtype)), (*each.shape,))
            for name, each in state.items()
        }
    except Exception:
        return None


def read_sample(path: Path, entry: Entry) -> bytes | None:
    """A few bytes from the start, middle and end of a tensor. None in a pickle."""
    if path.suffix != ".safetensors":
        return None
    start, end = entry.data_offsets
    size = min(_SAMPLE_BYTES, end - start)
    with path.open("rb") as file:
        data = 8 + int.from_bytes(file.read(8), "little")
        places = start, (start + end - size) // 2, end - size
        return b"".join(os.pread(file.fileno(), size, data + at) for at in places)


def read_tensor(path: Path, name: str) -> torch.Tensor:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)
    return read_tensors(path)[name]


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
