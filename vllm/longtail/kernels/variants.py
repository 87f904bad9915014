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
    # If set, blocks too few to fill the card split the inner dimension, down to this.
    min_split_inner: int = 0
    # A block with no more rows than one of these runs code of its own.
    fewer_rows: tuple[int, ...] = ()


def matmul_variants(format: str) -> dict[str, Variant]:
    ops = torch.ops.longtail
    tiles = {
        name: ops.matmul_tile(format, name) for name in ops.matmul_variants(format)
    }
    return {
        name: Variant(name, rows, columns, inner, min_split_inner, tuple(fewer_rows))
        for name, (rows, columns, inner, min_split_inner, *fewer_rows) in tiles.items()
    }
