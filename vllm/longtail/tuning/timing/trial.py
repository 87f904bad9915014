"""One shape and number of rows, and the variants that compete for it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

# Runs a variant on the n-th of the rotated inputs, and returns its output.
Call = Callable[[int], torch.Tensor]

# Calls go on to other weights until they have read this much. Then none finds its
# weights in the L2 cache, and together they outlast the launch of their graph.
_ROTATED_BYTES = 128 << 20
# Or until they have computed this much, beside which neither of those matters.
_ENOUGH_FLOPS = 50e9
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
        enough = min(_ROTATED_BYTES / self.rotated_bytes, _ENOUGH_FLOPS / self.flops)
        return min(math.ceil(enough), _MOST_CALLS)
