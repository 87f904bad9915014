"""The matmul kernels of the loaded library: one for each format and tiling."""

from dataclasses import dataclass

import torch

DTYPES = (torch.half, torch.bfloat16)


@dataclass(frozen=True)
class Variant:
    name: str  # the matrix ops take it as `variant`
    # What a block multiplies in one iteration of its main loop.
    rows: int
    columns: int
    inner: int
    # If set, blocks too few to fill the card split the inner dimension, down to this.
    min_split_inner: int = 0
    # A block with no more rows than one of these runs code of its own.
    fewer_rows: tuple[int, ...] = ()


def uses_matrix_cores(variant: str) -> bool:
    """AMD's or Hygon's. Every variant uses Volta's tensor cores."""
    return "_matrix" in variant


def matmul_variants(format: str, dtype: torch.dtype = torch.half) -> dict[str, Variant]:
    """Those whose inputs, bias and outputs have `dtype`."""
    if dtype not in DTYPES:
        return {}
    ops = torch.ops.longtail
    names = ops.matmul_variants(format, dtype == torch.bfloat16)
    tiles = {name: ops.matmul_tile(format, name) for name in names}
    return {
        name: Variant(name, rows, columns, inner, min_split_inner, tuple(fewer_rows))
        for name, (rows, columns, inner, min_split_inner, *fewer_rows) in tiles.items()
    }
