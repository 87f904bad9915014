"""Modelled ceilings of our kernels on a V100, an MI50 and an MI210. Needs no GPU.

python -m benchmarks.ceilings [--plot FILE]
"""

import argparse
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import (
    attention_splits,
    gcn_ceilings,
    matmul_counts,
    matrix_ceilings,
    volta_ceilings,
)
from benchmarks.ceiling_plot import plot
from benchmarks.ceiling_rows import report
from tools.base.checkout import Checkout

PLOT = Checkout().root / "docs" / "ceilings.svg"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ceilings")
    parser.add_argument("--plot", type=Path, default=PLOT)
    path = parser.parse_args().plot
    # A process can hold only one family of kernels.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        gcn_rows = pool.submit(gcn_ceilings.all_rows)
        rows_of = {
            volta_ceilings.CARD: volta_ceilings.all_rows(),
            gcn_ceilings.CARD: gcn_rows.result(),
        }
        counts_of = {
            volta_ceilings.CARD: matmul_counts.all_tables(),
            gcn_ceilings.CARD: pool.submit(matmul_counts.all_tables).result(),
        }
        splits_of = {
            volta_ceilings.CARD: attention_splits.all_rows("volta"),
            gcn_ceilings.CARD: pool.submit(attention_splits.all_rows, "gcn").result(),
        }
        matrix_cores = pool.submit(matrix_ceilings.all_tables).result()
    for card, rows in rows_of.items():
        print(f"\n## {card.name}: modelled upper bounds, not timings\n\n{report(rows)}")
        print(f"\n{attention_splits.report(splits_of[card])}")
        print(f"\n{matmul_counts.report(counts_of[card])}")
    print("\n## Matrix cores of AMD and Hygon: modelled upper bounds, not timings")
    print(f"\n{matmul_counts.report(matrix_cores, 'modelled')}")
    plot(rows_of, path)
    print(f"\nThe plot is in {path}.")
    tables: list[Sequence[Any]] = [
        *rows_of.values(),
        *splits_of.values(),
        *matrix_cores.values(),
        *(t for each in counts_of.values() for t in each.values()),
    ]
    raise SystemExit(any(row.misses for rows in tables for row in rows))


if __name__ == "__main__":
    main()
