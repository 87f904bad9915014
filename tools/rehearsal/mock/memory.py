"""Which tensors count as being on the card. All of them live in host memory."""

import ctypes
from collections.abc import Iterator

import torch

_MARK = "_mocked_card"
_NAN_IN_EVERY_FORMAT = 0xFF
# The card that this process has selected. Each rank is a process of its own.
selected_card = 0


def card_of(tensor: torch.Tensor) -> int | None:
    """The index of the card that holds `tensor`, or None for the host."""
    with torch._C.DisableTorchFunction():
        if not (tensor.is_cpu and torch._C._has_storage(tensor)):
            return None
        return getattr(tensor.untyped_storage(), _MARK, None)


def place(tensor: torch.Tensor, card: int | None = None) -> torch.Tensor:
    """Count `tensor`, and every view of it, as being on a card."""
    with torch._C.DisableTorchFunction():
        if tensor.is_cpu and torch._C._has_storage(tensor):
            index = selected_card if card is None else card
            setattr(tensor.untyped_storage(), _MARK, index)
    return tensor


def mark_uninitialized(tensor: torch.Tensor) -> None:
    """Floats and bytes (workspaces) become NaN, so that a read before a write shows in
    the answer. Indices become 0, since start-up skips kernels that set them."""
    if tensor.is_cpu:
        may_be_floats = tensor.is_floating_point() or tensor.dtype == torch.uint8
        byte = _NAN_IN_EVERY_FORMAT if may_be_floats else 0
        tensor.untyped_storage().fill_(byte)  # type: ignore[attr-defined]


def at_address(address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """A host tensor over memory that something else owns."""
    if not count:
        return torch.empty(0, dtype=dtype, device="cpu")
    buffer = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(buffer, dtype=dtype)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
