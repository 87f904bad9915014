"""The plot of whole steps in docs/performance.md."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.ceiling_plot import STYLE
from benchmarks.whole_step.launches import Part
from benchmarks.whole_step.steps import Step

# Okabe and Ito's, which readers with colour blindness can tell apart.
_PALETTE = ("#0072b2", "#56b4e9", "#009e73", "#d55e00", "#e69f00", "#cc79a7", "#999999")
_COLORS = dict(zip(Part, _PALETTE, strict=True))


def plot(steps: Sequence[Step], path: Path) -> None:
    loads = list(dict.fromkeys(step.recording.load for step in steps))
    with matplotlib.rc_context(STYLE):
        height = 1.2 + 0.26 * len(steps) + 0.3 * len(loads)
        figure = Figure(figsize=(9.5, height), layout="constrained")
        figure.suptitle(
            "Modelled lower bounds on a V100's time, not timings\n"
            "Thick bars: as launched. Thin bars: the work that is needed"
        )
        grid = figure.subplots(-(-len(loads) // 2), 2, squeeze=False, sharey=True)
        for axes, load in zip(grid.flat, loads, strict=False):
            _draw(axes, [step for step in steps if step.recording.load == load])
            axes.set(title=load.name, xlabel="modelled ms")
        legend = [Patch(color=color, label=p.value) for p, color in _COLORS.items()]
        figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
        figure.savefig(path, metadata={"Date": None})


def _draw(axes: Axes, steps: Sequence[Step]) -> None:
    for place, step in enumerate(steps):
        for seconds, middle, thickness in (
            (step.launched, place - 0.14, 0.42),
            (step.needed, place + 0.25, 0.16),
        ):
            end = 0.0
            for part, color in _COLORS.items():
                length = seconds.get(part, 0) * 1e3
                axes.barh(middle, length, thickness, left=end, color=color)
                end += length
            text = f" {end:,.0f}" if end >= 100 else f" {end:.1f}"
            axes.text(end, middle, text, va="center", fontsize=7.5)
    axes.set_yticks(range(len(steps)), [step.rank.name for step in steps])
    axes.set_ylim(len(steps) - 0.4, -0.6)
    axes.set_xlim(0, 1.12e3 * max(sum(step.launched.values()) for step in steps))
