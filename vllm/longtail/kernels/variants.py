"""The matmul kernels of the loaded library: one for each format and tiling."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Variant:
    name: str  # the matrix ops take it as `variant`
    # What a block multiplies in one iteration of its main loop.
    rows: int
    columns: int
    inner: int


def matmul_variants(format: str) -> dict[str, Variant]:
    ops = torch.ops.longtail
    return {
        name: Variant(name, *ops.matmul_tile(format, name))
        for name in ops.matmul_variants(format)
    }
