"""Modelled V100 ceilings of our kernels, beside upstream's. Needs no GPU.

python -m benchmarks.ceilings [--plot FILE]
"""

import argparse
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch

from benchmarks import shapes, stock_kernels
from benchmarks.ceiling_rows import Row, cells, report
from benchmarks.our_kernels import OurKernels
from tools.base.commands import announce
from tools.rehearsal.machine import Machine
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.v100 import V100, sm70_wheel

__all__ = ["Row", "all_rows", "cells", "plot", "report"]

_BANDWIDTH_TARGET = 900


def prefill_rows(ours: OurKernels, v100: MockedMachine) -> Iterator[Row]:
    for model in (*shapes.MODELS, shapes.MINERU_VISION):
        yield Row(
            "Prefill attention",
            f"{model.name}, head {model.head_size}",
            "TFLOP/s",
            90 if model.head_size in (128, 256) else 70,
            ours.prefill(model),
            stock_kernels.triton_attention(v100, model, is_prefill=True),
        )


def decode_rows(ours: OurKernels, v100: MockedMachine) -> Iterator[Row]:
    for model in shapes.MODELS:
        stock = stock_kernels.triton_attention(v100, model, is_prefill=False)
        for case, (sequences, keys, dtype) in shapes.decode_cases():
            yield Row(
                "Decode attention",
                f"{model.name}, {case}",
                "GB/s",
                _BANDWIDTH_TARGET,
                ours.decode(model, sequences, keys, dtype),
                stock if dtype == torch.half else None,
            )


def matmul_rows(ours: OurKernels, few: bool) -> Iterator[Row]:
    for model in shapes.MODELS:
        for name, (columns, inner) in model.mlp_matrices.items():
            for rows in shapes.FEW_ROWS if few else shapes.MANY_ROWS:
                yield Row(
                    f"4-bit GEMM, {'few' if few else 'many'} rows",
                    f"{model.name} {name}, {rows}",
                    "GB/s" if few else "TFLOP/s",
                    _BANDWIDTH_TARGET if few else 95,
                    ours.matmul(model, columns, inner, rows),
                    None,
                )


def all_rows() -> list[Row]:
    ours = OurKernels()
    rows = []
    with MockedMachine(Machine(V100, sm70_wheel())) as v100:
        parts = (prefill_rows(ours, v100), decode_rows(ours, v100))
        for part in (*parts, matmul_rows(ours, few=True), matmul_rows(ours, few=False)):
            for row in part:
                announce(f"{row.work}: {row.case}")
                rows.append(row)
    return rows


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 8.5), layout="constrained")
    figure.suptitle("Modelled V100 ceilings: upper bounds from SASS, not timings")
    groups = groupby(rows, lambda row: row.work)
    for axes, (work, group) in zip(figure.subplots(2, 2).flat, groups, strict=True):
        members = list(group)
        places = torch.arange(len(members))
        axes.barh(
            places - 0.2, [row.in_units(row.ours) for row in members], 0.4, label="ours"
        )
        if any(row.stock for row in members):
            stock = [row.in_units(row.stock) if row.stock else 0 for row in members]
            axes.barh(places + 0.2, stock, 0.4, label="stock")
        targets = [row.target for row in members]
        axes.vlines(targets, places - 0.5, places + 0.5, "black", label="target")
        axes.set_yticks(places, [row.case for row in members], fontsize=8)
        axes.set(title=work, xlabel=members[0].unit, ylim=(len(members) - 0.5, -0.5))
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ceilings")
    parser.add_argument("--plot", type=Path, default=Path("reports/ceilings.png"))
    path = parser.parse_args().plot
    rows = all_rows()
    print("Modelled for a V100. These are upper bounds, not timings.\n")
    print(report(rows))
    plot(rows, path)
    print(f"\nThe plot is in {path}.")
    raise SystemExit(any(row.misses for row in rows))


if __name__ == "__main__":
    main()
