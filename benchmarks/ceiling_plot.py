"""The plot of docs/performance.md: for each kind of work, its lowest ceiling."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.ceiling_rows import Card, Row

_OURS, _UPSTREAM, _LIMIT = "#1f6fb4", "#e08a1e", "#444444"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # With these and no date, the same figures give the same file.
    "svg.fonttype": "none",
    "svg.hashsalt": "ceilings",
}


def plot(rows_of: Mapping[Card, Sequence[Row]], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9.5, 3.6 * len(rows_of)), layout="constrained")
        figure.suptitle(
            "Modelled ceilings: upper bounds from machine code, not timings"
        )
        grid = figure.subplots(len(rows_of), 2, squeeze=False)
        for (left, right), (card, rows) in zip(grid, rows_of.items(), strict=True):
            prefill = [row for row in rows if not row.counts_bytes]
            _draw(left, prefill, 1e12, card.peak_flops, "peak")
            left.set(title=f"{card.name}, prefill", xlabel="modelled TFLOP/s")
            decode = [row for row in rows if row.counts_bytes]
            _draw(right, decode, 1e9, card.memory_bandwidth, "memory")
            right.set(title=f"{card.name}, decode", xlabel="modelled GB/s")
        legend = [
            Patch(color=_OURS, label="ours"),
            Patch(color=_UPSTREAM, label="upstream's Triton kernels"),
            Line2D([], [], color=_LIMIT, linestyle="--", label="the card's limit"),
        ]
        figure.legend(handles=legend, loc="outside lower center", ncols=3)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})


def _draw(
    axes: Axes, rows: Sequence[Row], unit: float, limit: float, limit_name: str
) -> None:
    groups = _by_kind(rows)
    for place, members in enumerate(groups.values()):
        rates = {_OURS: min(row.ours.rate for row in members)}
        if upstream := [row.upstream.rate for row in members if row.upstream]:
            rates[_UPSTREAM] = min(upstream)
        for index, (color, rate) in enumerate(rates.items()):
            middle = place + 0.4 * (index - (len(rates) - 1) / 2)
            axes.barh(middle, min(rate, limit) / unit, 0.4, color=color)
            # What lies past the card's limit cannot be reached, so it is pale.
            whole = axes.barh(middle, rate / unit, 0.4, color=color, alpha=0.25)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(whole, fmt="{:,.0f}", padding=3, fontsize=8, bbox=backing)
    axes.axvline(limit / unit, color=_LIMIT, linestyle="--", linewidth=1, zorder=0)
    axes.annotate(
        f"{limit_name}: {limit / unit:,.4g}",
        (limit / unit, -0.7),
        (4, 0),
        textcoords="offset points",
        color=_LIMIT,
        fontsize=8,
    )
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.95)
    axes.set_xlim(0, 1.2 * axes.get_xlim()[1])


def _by_kind(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each kernel's kinds together, and among them the smaller numbers first."""
    kernels = [row.kind.partition(",")[0] for row in rows]
    kinds = sorted(
        {row.kind for row in rows},
        key=lambda kind: (kernels.index(kind.partition(",")[0]), len(kind), kind),
    )
    return {kind: [row for row in rows if row.kind == kind] for kind in kinds}
