"""One shape and number of rows, and the variants that compete for it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

# Runs a variant on the n-th of the rotated inputs, and returns its output.
Call = Callable[[int], torch.Tensor]

# Calls go on to other weights until they have read this much, which is four times the
# largest L2 cache of these cards. So none finds its weights there.
_ROTATED_BYTES = 32 << 20
_MOST_CALLS = 32


@dataclass(frozen=True)
class Trial:
    shape: str
    rows: int
    flops: float  # that a call needs
    bytes: float  # that a call must read and write
    rotated_bytes: float  # the part of them that differs from call to call
    variants: tuple[str, ...]  # those that the engine may take
    built_in: str
    twin: str | None  # which need not be one of them
    # Allocates the inputs, for so many calls. Has each variant, and the twin.
    prepare: Callable[[int], Mapping[str, Call]]

    @property
    def calls(self) -> int:
        return min(math.ceil(_ROTATED_BYTES / self.rotated_bytes), _MOST_CALLS)
