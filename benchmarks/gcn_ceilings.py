"""Modelled MI50 (gfx906) ceilings of our kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks import gcn_model, shapes
from benchmarks.ceiling_rows import PERCENT_OF_GCN_PEAK, Card, Minimums, Row
from benchmarks.counted_kernels import Estimate
from benchmarks.gcn_kernels import GcnKernels

CARD = Card("MI50", peak_flops=gcn_model.PEAK_FLOPS, memory_bandwidth=1024e9)
# One wave on each SIMD, which hides latency by loading ahead.
_MINIMUMS = Minimums(
    warps=4, busy_blocks=gcn_model.COMPUTE_UNITS, prefetch_distance=0.4
)
# The fp16 kernel waits for its loads at once, while other waves run.
_FP16_MINIMUMS = replace(_MINIMUMS, warps=8, prefetch_distance=0)
_PREFILL_TARGET = 70


def prefill_rows(ours: GcnKernels) -> Iterator[Row]:
    def row(kind: str, case: str, estimate: Estimate) -> Row:
        target = PERCENT_OF_GCN_PEAK, _PREFILL_TARGET
        return Row("Prefill", kind, case, *target, estimate, None, _MINIMUMS)

    for model in (*shapes.MODELS, shapes.MINERU_VISION):
        kind = model.attention_kind()
        yield row(kind, f"{model.name}, {kind}", ours.prefill(model))
    kind = "4-bit GEMM, many rows"
    yield row(kind, kind, ours.many_row_matmul())


def decode_rows(
    ours: GcnKernels, batches: Sequence[tuple[int, int]] = shapes.DECODE_BATCHES
) -> Iterator[Row]:
    for model in shapes.MODELS:
        for case, (sequences, keys, dtype) in shapes.decode_cases(batches):
            estimate = ours.decode(model, sequences, keys, dtype)
            names = "Decode attention", model.attention_kind(dtype)
            case = f"{model.name}, {case}"
            yield Row(*names, case, "GB/s", None, estimate, None, _MINIMUMS)


def few_row_rows(ours: GcnKernels) -> Iterator[Row]:
    for format, minimums in ((shapes.AWQ, _MINIMUMS), (shapes.FP16, _FP16_MINIMUMS)):
        label = f"{format.name} GEMM"
        for model in shapes.MODELS:
            for name, (_, inner) in model.mlp_matrices.items():
                for rows in shapes.FEW_ROWS:
                    estimate = ours.few_row_matmul(model, format, inner, rows)
                    work = f"{label}, few rows"
                    kind = f"{label}, {shapes.rows_in_words(rows)}"
                    case = f"{model.name} {name}, {rows}"
                    yield Row(work, kind, case, "GB/s", None, estimate, None, minimums)


def format_rows(ours: GcnKernels) -> Iterator[Row]:
    for format, model, _, inner, rows, case in shapes.format_cases():
        estimate = ours.few_row_matmul(model, format, inner, rows)
        kind = f"other formats, {shapes.rows_in_words(rows)}"
        names = "Other formats, few rows", kind, case
        yield Row(*names, "GB/s", None, estimate, None, _MINIMUMS)


def all_rows() -> list[Row]:
    ours = GcnKernels()
    parts = prefill_rows, decode_rows, few_row_rows, format_rows
    return [row for part in parts for row in part(ours)]
