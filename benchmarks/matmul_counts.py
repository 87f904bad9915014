"""How the built-in 4-bit GEMMs fill a card, counted on the host executor.

The launch is recorded at full size. One tile of columns is then run and counted, since
every other does the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import torch
from tabulate import tabulate

from benchmarks import shapes
from benchmarks.counted_kernels import SECTOR_BYTES
from benchmarks.shapes import GROUP_SIZE, INT4, INT4_BYTES, Model
from tools.kernels.executor import Executor, Traffic
from vllm.longtail import kernels
from vllm.longtail.kernels.testing.matmul import DenseProduct, ExpertProduct, Weights
from vllm.longtail.kernels.variants import Variant, matmul_variants

MAX_LOAD_RATIO, LOAD_RATIO_ROWS = 2.4, 32
MAX_WORK_RATIO, WORK_RATIO_ROWS = 1.2, range(9, 257)
# Smaller matrices cannot both fill a card and meet MAX_LOAD_RATIO: blocks with few
# columns read the inputs too often, and those with few inputs write too many sums.
MIN_WEIGHTS = 6 << 20
MIN_BYTES_PER_WARP, SHORT_INNER = 2048, 128
EXPERT_TOKENS = (1, 5, 32, 512)

_GROUP_ROWS = 8
_COUNTED_INNER = 512


@dataclass(frozen=True)
class Family:
    multiprocessors: int
    warp_size: int
    # Multiplications in each of the instructions that Traffic counts.
    products_per_instruction: int
    min_fill: float


_FAMILIES = {
    "volta": Family(80, 32, 4 * 8 * 8 * 4, 0.8),
    "gcn": Family(60, 64, 64 * 2, 0.7),
}


@dataclass(frozen=True)
class DenseCount:
    variant: Variant
    blocks: int
    splits: int
    fill: float  # the share of the multiprocessors' time in which they have a block
    loaded_bytes: float  # in whole sectors: weights, inputs and the splits' sums
    work_ratio: float  # over that needed, in whole groups of 8 rows


@dataclass(frozen=True)
class ExpertCount:
    variant: Variant
    bytes_per_warp: float  # of weights
    idle_share: float  # of a busy block's warps


class MatmulCounts:
    """For the family of kernels that this process has loaded."""

    def __init__(self) -> None:
        self._executor = Executor()
        self.family = _FAMILIES[str(kernels.loaded_family())]
        self._variants = matmul_variants("int4")
        self._slices: dict[tuple[Variant, int, int], Traffic] = {}

    def dense(self, columns: int, inner: int, rows: int) -> DenseCount:
        variant, (row_tiles, column_tiles, splits) = self._record(columns, inner, rows)
        blocks = row_tiles * column_tiles * splits
        stages = ceil(inner / variant.inner)
        slots = self.family.multiprocessors
        duration = ceil(blocks / slots) * ceil(stages / splits)
        counted = min(inner, _COUNTED_INNER)
        loaded = self._slice(variant, rows, counted).loaded_sectors * SECTOR_BYTES
        sums = 0 if splits == 1 else splits * rows * columns * torch.float.itemsize
        return DenseCount(
            variant,
            blocks,
            splits,
            fill=row_tiles * column_tiles * stages / (slots * duration),
            loaded_bytes=loaded * column_tiles * inner / counted + sums,
            work_ratio=self.work_ratio(variant, rows),
        )

    def default(self, columns: int, inner: int, rows: int, *routing: int) -> Variant:
        name = torch.ops.longtail.default_matmul_variant(
            torch.empty(0), "int4", rows, columns, inner, *routing
        )
        return self._variants[name]

    def work_ratio(self, variant: Variant, rows: int) -> float:
        """For one tile of columns, and one iteration."""
        traffic = self._slice(variant, rows, variant.inner)
        instructions = traffic.mma_instructions + traffic.dot_instructions
        needed = (
            ceil(rows / _GROUP_ROWS) * _GROUP_ROWS * variant.columns * variant.inner
        )
        return instructions * self.family.products_per_instruction / needed

    def experts(self, model: Model, tokens: int) -> ExpertCount:
        """The down projection, for one expert with its mean share of the routes."""
        columns, inner = model.mlp_matrices["down"]
        variant = self.default(columns, inner, tokens, model.experts, model.top_k)
        weights = Weights(INT4, (1, variant.columns, inner), GROUP_SIZE)
        rows = ceil(tokens * model.top_k / model.experts)
        product = ExpertProduct(weights, torch.zeros(rows, 1))
        self._executor.reset(count_traffic=True)
        self._executor.watch(weights.tensors[0])
        product.run(product.new_output(), variant=variant.name)
        traffic = self._executor.traffic(product.op)
        threads = traffic.busy_blocks * self._executor.last_shape(product.op).threads
        return ExpertCount(
            variant,
            bytes_per_warp=traffic.loaded_bytes * self.family.warp_size / threads,
            # Every warp has a part of each whole iteration.
            idle_share=max(0, 1 - inner / variant.inner),
        )

    def _record(self, columns: int, inner: int, rows: int) -> tuple[Variant, list[int]]:
        """The launch is not run, so the tensors need no values."""
        weight = torch.empty(columns // 32, inner // 32, 32, 4, dtype=torch.int32)
        scales = torch.empty(columns // 32, inner // GROUP_SIZE, 32, dtype=torch.half)
        x, output = scales.new_empty(rows, inner), scales.new_empty(rows, columns)
        op = "weight_only_matmul"
        with self._executor.recording():
            torch.ops.longtail.weight_only_matmul(
                output, x, "int4", weight, scales, None, GROUP_SIZE
            )
        variant = self._variants[self._executor.last_variant(op)]
        return variant, list(self._executor.last_shape(op).grid)

    def _slice(self, variant: Variant, rows: int, inner: int) -> Traffic:
        if (key := (variant, rows, inner)) not in self._slices:
            weights = Weights(INT4, (variant.columns, inner), GROUP_SIZE)
            product = DenseProduct(weights, rows)
            # As the engine has them: rows that begin on a sector.
            product.input = product.input.contiguous()
            self._executor.reset(count_traffic=True)
            product.run(product.new_output(), variant=variant.name)
            self._slices[key] = self._executor.traffic(product.op)
        return self._slices[key]


@dataclass(frozen=True)
class CountRow:
    cells: dict[str, str]
    misses: list[str]


def dense_shapes() -> list[tuple[int, int]]:
    return sorted(
        {each for rank in shapes.RANKS for each in rank.dense_matrices.values()}
    )


def _dense_row(counts: MatmulCounts, columns: int, inner: int, rows: int) -> CountRow:
    count = counts.dense(columns, inner, rows)
    load_ratio = count.loaded_bytes / (columns * inner * INT4_BYTES)
    checks = {"work": count.work_ratio <= MAX_WORK_RATIO}
    if rows == LOAD_RATIO_ROWS and columns * inner >= MIN_WEIGHTS:
        checks |= {
            "bytes": load_ratio <= MAX_LOAD_RATIO,
            "fill": count.fill >= counts.family.min_fill,
        }
    cells = {
        "columns x inner": f"{columns} x {inner}",
        "rows": str(rows),
        "variant": count.variant.name,
        "blocks": str(count.blocks),
        "splits": str(count.splits),
        "fill": f"{count.fill:.2f}",
        "loaded / weights": f"{load_ratio:.2f}",
        "work / needed": f"{count.work_ratio:.2f}",
    }
    return CountRow(cells, [name for name, holds in checks.items() if not holds])


def dense_rows(counts: MatmulCounts) -> Iterator[CountRow]:
    """Every matrix at 32 rows, and the 27B's on four cards at other counts."""
    for shape in dense_shapes():
        yield _dense_row(counts, *shape, LOAD_RATIO_ROWS)
    for shape in shapes.QWEN_27B.on_cards(4).mlp_matrices.values():
        for rows in shapes.MIDDLE_ROWS:
            if rows != LOAD_RATIO_ROWS:
                yield _dense_row(counts, *shape, rows)


def expert_rows(counts: MatmulCounts) -> Iterator[CountRow]:
    for model in (rank for rank in shapes.RANKS if rank.experts):
        for tokens in EXPERT_TOKENS:
            count = counts.experts(model, tokens)
            checks = {
                "bytes": count.bytes_per_warp >= MIN_BYTES_PER_WARP,
                "idle": count.idle_share == 0,
            }
            cells = {
                "inputs": str(model.mlp_size),
                "tokens": str(tokens),
                "variant": count.variant.name,
                "bytes for each warp": f"{count.bytes_per_warp:.0f}",
                "idle warps": f"{count.idle_share:.0%}",
            }
            misses = [name for name, holds in checks.items() if not holds]
            yield CountRow(cells, misses if model.mlp_size == SHORT_INNER else [])


def all_tables() -> dict[str, list[CountRow]]:
    counts = MatmulCounts()
    return {
        "4-bit GEMM, 16 to 100 rows": list(dense_rows(counts)),
        "4-bit experts, down projection": list(expert_rows(counts)),
    }


def report(tables: dict[str, list[CountRow]], method: str = "counted") -> str:
    def line(row: CountRow) -> dict[str, str]:
        return row.cells | {"missed": ", ".join(row.misses)}

    return "\n\n".join(
        f"### {title} ({method})\n\n"
        + tabulate(list(map(line, rows)), "keys", "github", disable_numparse=True)
        for title, rows in tables.items()
    )
