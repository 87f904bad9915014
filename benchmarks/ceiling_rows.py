"""A modelled ceiling, the targets that it is held to, and tables of them."""

from dataclasses import dataclass
from itertools import groupby

from tabulate import tabulate

from benchmarks import gcn_model
from benchmarks.counted_kernels import Estimate
from benchmarks.upstream_kernels import UpstreamEstimate

PERCENT_OF_GCN_PEAK = "% of peak"
_UNITS = {"TFLOP/s": 1e12, "GB/s": 1e9, PERCENT_OF_GCN_PEAK: gcn_model.PEAK_FLOPS / 100}
_MAX_READ_RATIO = 1.05


@dataclass(frozen=True)
class Card:
    name: str
    peak_flops: float
    memory_bandwidth: float  # in bytes per second


@dataclass(frozen=True)
class Minimums:
    """The least of each thing that hides latency."""

    warps: int
    busy_blocks: int
    prefetch_distance: float


# Decode's keys and values each travel during the other's product.
_V100_MINIMUMS = Minimums(warps=8, busy_blocks=80, prefetch_distance=0.4)


@dataclass(frozen=True)
class Row:
    work: str  # the title of its table
    kind: str  # cases of one kind share a bar of the plot
    case: str
    unit: str
    target: float | None  # with none, only the other checks apply
    ours: Estimate
    upstream: UpstreamEstimate | None
    minimums: Minimums = _V100_MINIMUMS

    @property
    def counts_bytes(self) -> bool:
        return self.unit == "GB/s"

    def in_units(self, estimate: Estimate | UpstreamEstimate) -> float:
        return estimate.rate / _UNITS[self.unit]

    @property
    def misses(self) -> list[str]:
        ours, minimums = self.ours, self.minimums
        blocks = minimums.busy_blocks if ours.busy_blocks is None else ours.busy_blocks
        is_fast = self.target is None or self.in_units(ours) >= self.target
        checks = {
            f"{ours.bound.limiting_pipe} pipe": is_fast,
            "bytes read": (ours.read_ratio or 1) <= _MAX_READ_RATIO,
            "blocks": blocks >= minimums.busy_blocks,
            "spills": not ours.spills,
            "bank conflicts": not ours.bank_conflicts,
            "warps": ours.warps >= minimums.warps,
            "prefetch": ours.prefetch_distance >= minimums.prefetch_distance,
        }
        return [name for name, holds in checks.items() if not holds]


def cells(row: Row) -> dict[str, str]:
    def optional(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    ours, upstream = row.ours, row.upstream
    verdict = f"MISSED ({', '.join(row.misses)})" if row.misses else "met"
    spills = " (spills)" if upstream and upstream.spills else ""
    return {
        "case": row.case,
        f"ours, {row.unit}": f"{row.in_units(ours):.0f}",
        "pipe": ours.bound.limiting_pipe,
        "upstream": f"{row.in_units(upstream):.0f}{spills}" if upstream else "",
        "read / needed": optional(ours.read_ratio, ".2f"),
        "scratch / needed": optional(ours.scratch_ratio, ".2f"),
        "blocks": optional(ours.busy_blocks, "d"),
        "warps": str(ours.warps),
        "prefetch": f"{ours.prefetch_distance:.1f}",
        "target": f"{row.target}: {verdict}" if row.target else verdict,
    }


def report(rows: list[Row]) -> str:
    sections = []
    for work, group in groupby(rows, lambda row: row.work):
        lines = [cells(row) for row in group]
        header = [name for name in lines[0] if any(line[name] for line in lines)]
        body = [[line[name] for name in header] for line in lines]
        table = tabulate(body, header, "github", disable_numparse=True)
        sections.append(f"### {work} (modelled)\n\n{table}")
    return "\n\n".join(sections)
