"""Modelled V100 ceilings of our kernels, beside upstream's."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks import gated_delta_ceilings, shapes, upstream_kernels
from benchmarks.ceiling_rows import Card, Row
from benchmarks.volta_kernels import VoltaKernels
from tools.base.commands import announce
from tools.rehearsal.machine import Machine
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.v100 import V100, sm70_wheel

CARD = Card("V100", peak_flops=125e12, memory_bandwidth=900e9)
_BANDWIDTH_TARGET, _FLOPS_TARGET = 900, 95


def prefill_rows(ours: VoltaKernels, v100: MockedMachine) -> Iterator[Row]:
    for model in (*shapes.MODELS, shapes.MINERU_VISION):
        row = Row(
            "Prefill attention",
            model.attention_kind(),
            f"{model.name}, head {model.head_size}",
            "TFLOP/s",
            110 if model.head_size in (128, 256) else 70,
            ours.prefill(model),
            upstream_kernels.triton_attention(v100, model, is_prefill=True),
        )
        yield row
        _, *others = torch.ops.longtail.attention_variants(
            model.head_size, False, False
        )
        for variant in others:
            yield replace(
                row,
                kind=f"{row.kind}, no overlap",
                case=f"{model.name}, {variant}",
                target=90,
                ours=ours.prefill(model, variant),
            )


def decode_rows(ours: VoltaKernels, v100: MockedMachine) -> Iterator[Row]:
    for model in shapes.MODELS:
        upstream = upstream_kernels.triton_attention(v100, model, is_prefill=False)
        for case, (sequences, keys, dtype) in shapes.decode_cases():
            yield Row(
                "Decode attention",
                model.attention_kind(dtype),
                f"{model.name}, {case}",
                "GB/s",
                _BANDWIDTH_TARGET,
                ours.decode(model, sequences, keys, dtype),
                upstream if dtype == torch.half else None,
            )


def matmul_rows(ours: VoltaKernels, few: bool) -> Iterator[Row]:
    for model in shapes.MODELS:
        for name, (columns, inner) in model.mlp_matrices.items():
            for rows in shapes.FEW_ROWS if few else shapes.MANY_ROWS:
                yield Row(
                    f"4-bit GEMM, {'few' if few else 'many'} rows",
                    f"4-bit GEMM, {shapes.rows_in_words(rows)}",
                    f"{model.name} {name}, {rows}",
                    "GB/s" if few else "TFLOP/s",
                    _BANDWIDTH_TARGET if few else _FLOPS_TARGET,
                    ours.matmul(model, columns, inner, rows),
                    None,
                )


def format_rows(ours: VoltaKernels) -> Iterator[Row]:
    for format, model, columns, inner, rows, case in shapes.format_cases():
        estimate = ours.matmul(model, columns, inner, rows, format)
        names = "Other formats, few rows", "other formats, 1 or 8 rows", case
        yield Row(*names, "GB/s", _BANDWIDTH_TARGET, estimate, None)
    model = shapes.QWEN_27B
    for name, sizes in model.mlp_matrices.items():
        for rows in shapes.MANY_ROWS:
            estimate = ours.matmul(model, *sizes, rows, shapes.NVFP4)
            work = "NVFP4 GEMM, many rows"
            case = f"{model.name} {name}, {rows}"
            yield Row(work, work, case, "TFLOP/s", _FLOPS_TARGET, estimate, None)


def all_rows() -> list[Row]:
    ours = VoltaKernels()
    rows = []
    with MockedMachine(Machine(V100, sm70_wheel())) as v100:
        parts = (prefill_rows(ours, v100), decode_rows(ours, v100))
        delta = gated_delta_ceilings.rows(ours.gated_delta(), v100)
        matmuls = (matmul_rows(ours, few) for few in (True, False))
        for part in (*parts, delta, *matmuls, format_rows(ours)):
            for row in part:
                announce(f"{row.work}: {row.case}")
                rows.append(row)
    return rows
