"""Modelled ceilings of GCN's matrix cores, beside its dot products and the twin.

The code is gfx90a's, on an MI210's compute units. The memory is a K100-AI's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import ceil

import torch

from benchmarks import gcn_model, shapes
from benchmarks.counted_kernels import CountedKernels, load_on_executor
from benchmarks.matmul_counts import CountRow
from benchmarks.sass_model import LoopBound
from benchmarks.shapes import Format
from tools.binaries.amdgcn import Kernel
from tools.kernels import build
from tools.kernels.executor import Traffic
from tools.kernels.gcn_check import (
    DOT_PRODUCT,
    MATRIX_PRODUCT,
    SIMD_REGISTERS,
    read_kernels,
)
from vllm.longtail.kernels.testing.matmul import QUANTIZATIONS, DenseProduct, Weights
from vllm.longtail.kernels.variants import (
    DTYPES,
    Variant,
    matmul_variants,
    uses_matrix_cores,
)

CHIP = "gfx90a"
MIN_SPEEDUP, MIN_BANDWIDTH, MIN_WAVES = 2.5, 900e9, 2
FEW_ROWS, MANY_ROWS = (16, 32), (64, 256, 4096)
FORMATS = (shapes.AWQ, shapes.NVFP4, shapes.W8A8, shapes.FP8)

_SIMDS = 4
_SIMD_CYCLES_PER_SECOND = 104 * _SIMDS * 1.7e9
_PEAK_FLOPS = _SIMD_CYCLES_PER_SECOND / gcn_model.MATRIX_CYCLES * 2 * 16**3


@dataclass(frozen=True)
class Matrix:
    columns: int
    inner: int
    routing: tuple[int, ...] = ()  # the experts, and how many a token chooses


@dataclass(frozen=True)
class Loop:
    """A variant's main loop, for one count of rows."""

    bound: LoopBound
    block_waves: int
    waves: int  # on a SIMD
    registers: int
    lds_bytes: int
    faults: tuple[str, ...]


@dataclass(frozen=True)
class Ceiling:
    seconds: float
    variant: Variant
    loop: Loop


def matrices() -> list[Matrix]:
    """Of the 27B, the 35B and Qwen3-8B, on one card."""
    small, mixture = shapes.MODELS[0], shapes.QWEN_35B
    dense = [
        *small.mlp_matrices.values(),
        *(each for model in shapes.HYBRIDS for each in model.dense_matrices.values()),
    ]
    routing = mixture.experts, mixture.top_k
    return [
        *(Matrix(*each) for each in dense),
        *(Matrix(*each, routing) for each in mixture.mlp_matrices.values()),
    ]


class GcnProducts:
    def __init__(self, code: Sequence[Kernel] | None = None) -> None:
        self._executor = load_on_executor("gcn")
        self._code = code or read_kernels(build.build_for_gcn())
        self.loop = cache(self._loop)

    def ceiling(
        self, format: Format, matrix: Matrix, rows: int, dtype: torch.dtype | None
    ) -> Ceiling:
        """Of the built-in choice: with no `dtype`, that among the dot products.

        `rows` counts those that meet one matrix.
        """
        name = QUANTIZATIONS[format.quantization].format
        tokens = (
            rows * matrix.routing[0] // matrix.routing[1] if matrix.routing else rows
        )
        sizes = tokens, matrix.columns, matrix.inner, *matrix.routing
        self._executor.set_matrix_cores("mfma" if dtype else None)
        chosen = torch.ops.longtail.default_matmul_variant(
            torch.empty(0), name, *sizes, bfloat16=dtype == torch.bfloat16
        )
        variant = matmul_variants(name, dtype or torch.half)[chosen]
        own = min(
            n
            for n in (*variant.fewer_rows, variant.rows)
            if n >= min(rows, variant.rows)
        )
        loop = self.loop(format, variant, own, CHIP)
        self._executor.set_matrix_cores(None)
        blocks = ceil(rows / own) * ceil(matrix.columns / variant.columns)
        iterations = blocks * loop.block_waves * ceil(matrix.inner / variant.inner)
        return Ceiling(iterations / loop.bound.per_second(1), variant, loop)

    def _loop(self, format: Format, variant: Variant, rows: int, chip: str) -> Loop:
        is_bfloat16 = variant.name.endswith("_bf16")
        code = [
            each
            for each in self._code
            if each.architecture == chip and ("Bfloat16" in each.name) == is_bfloat16
        ]
        kernel = code[CountedKernels._matmul_variant([k.name for k in code], variant)]

        def counted(iterations: int) -> Traffic:
            shape = variant.columns, iterations * variant.inner
            weights = Weights(format.quantization, shape, format.group_size)
            tile = DenseProduct(weights, rows, dtype=DTYPES[is_bfloat16])
            self._executor.reset(count_traffic=True)
            tile.run(tile.new_output(), variant=variant.name)
            return self._executor.traffic(tile.op)

        traffic, with_another = counted(1), counted(2)
        launch = self._executor.last_shape(DenseProduct.op)
        block_waves = launch.threads // gcn_model.WAVE_SIZE
        opcode = MATRIX_PRODUCT if uses_matrix_cores(variant.name) else DOT_PRODUCT
        count = (traffic.mma_instructions + traffic.dot_instructions) // block_waves
        instructions = min(
            (
                loop
                for loop in kernel.loops()
                if sum(each.opcode.startswith(opcode) for each in loop) == count
            ),
            key=len,
        )
        registers = kernel.resources.vgprs
        waves = gcn_model.resident_waves(
            registers, launch.threads, launch.shared_bytes, SIMD_REGISTERS[chip]
        )
        cycles = gcn_model.bound_loop(instructions, waves).cycles_of_pipe
        checks = {
            "scratch": not kernel.resources.scratch_bytes,
            "conflicts in the loop": with_another.bank_conflicts
            == traffic.bank_conflicts,
            "waves": waves >= MIN_WAVES * _SIMDS,
            "prefetch": gcn_model.prefetch_distance(instructions, opcode) >= 0.4,
        }
        return Loop(
            LoopBound(cycles, _SIMD_CYCLES_PER_SECOND),
            *(block_waves, waves // _SIMDS, registers, launch.shared_bytes),
            faults=tuple(name for name, holds in checks.items() if not holds),
        )


def _twin_seconds(format: Format, weights: int, flops: int) -> float:
    """It reads the packed weights, writes them out, and multiplies at the peak."""
    unpacking = weights * (format.bytes_per_weight + 2) / MIN_BANDWIDTH
    return unpacking + max(flops / _PEAK_FLOPS, 2 * weights / MIN_BANDWIDTH)


def _row(ours: GcnProducts, format: Format, dtype: torch.dtype, rows: int) -> CountRow:
    """Each figure is the lowest over the matrices."""
    is_few = rows in FEW_ROWS
    rates, speedups, faults = [], [], set()
    for matrix in matrices():
        weights = matrix.columns * matrix.inner
        flops = 2 * rows * weights
        work = weights * format.bytes_per_weight if is_few else flops
        own, dots = (ours.ceiling(format, matrix, rows, each) for each in (dtype, None))
        twin = _twin_seconds(format, weights, flops)
        rates.append((work / own.seconds, work / dots.seconds, work / twin, own))
        speedups.append(dots.seconds / own.seconds)
        faults |= set(own.loop.faults)
    rate, *_, slowest = min(rates, key=lambda each: each[0])
    pipe, loop = slowest.loop.bound.limiting_pipe, slowest.loop
    is_fast = rate >= MIN_BANDWIDTH if is_few else min(speedups) >= MIN_SPEEDUP
    unit, name = (1e9, "GB/s") if is_few else (1e12, "TFLOP/s")
    cells = {
        "weights": format.name,
        "activations": "fp16" if dtype == torch.half else "bf16",
        "rows": str(rows),
        f"matrix cores, {name}": f"{rate / unit:.0f}",
        "pipe": pipe,
        "dot products": f"{min(each[1] for each in rates) / unit:.0f}",
        "speed-up": f"{min(speedups):.1f}",
        "twin": f"{min(each[2] for each in rates) / unit:.0f}",
        "variant": slowest.variant.name,
        "registers": str(loop.registers),
        "LDS bytes": str(loop.lds_bytes),
        "waves": str(loop.waves),
    }
    return CountRow(cells, [f"{pipe} pipe"] * (not is_fast) + sorted(faults))


def _two_wave_rows(ours: GcnProducts) -> Iterator[CountRow]:
    for format, tiling in product(FORMATS, ("rows32", "rows16_two_waves")):
        name = QUANTIZATIONS[format.quantization].format
        variant = matmul_variants(name)[f"{name}_{tiling}"]
        loop = ours.loop(format, variant, variant.rows, "gfx906")
        flops = 2 * variant.rows * variant.columns * variant.inner / loop.block_waves
        rate = LoopBound(loop.bound.cycles_of_pipe, gcn_model.SIMD_CYCLES_PER_SECOND)
        cells = {
            "variant": variant.name,
            "TFLOP/s": f"{rate.per_second(flops) / 1e12:.1f}",
            "pipe": rate.limiting_pipe,
            "registers": str(loop.registers),
            "waves": str(loop.waves),
        }
        yield CountRow(cells, list(loop.faults) if tiling != "rows32" else [])


def all_tables(code: Sequence[Kernel] | None = None) -> dict[str, list[CountRow]]:
    ours = GcnProducts(code)
    few, many = (
        [_row(ours, *case) for case in product(FORMATS, DTYPES, counts)]
        for counts in (FEW_ROWS, MANY_ROWS)
    )
    return {
        f"{CHIP}, 16 and 32 rows": few,
        f"{CHIP}, 64 rows or more": many,
        "gfx906, one wave on a SIMD or two": list(_two_wave_rows(ours)),
    }
