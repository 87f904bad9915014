"""A recorded step with its bounds, and the tables of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from benchmarks.shapes import Hybrid
from benchmarks.whole_step.bounds import Bound, CyclesPerMma, bound
from benchmarks.whole_step.launches import Launch, Part, Recording
from benchmarks.whole_step.needed import needed_seconds


@dataclass(frozen=True)
class Step:
    rank: Hybrid
    recording: Recording
    bounds: dict[Launch, Bound]

    @staticmethod
    def model(
        rank: Hybrid, recording: Recording, pipes: Callable[[Launch], CyclesPerMma]
    ) -> "Step":
        launches = recording.launches
        bounds = {each: bound(each, rank.cards, pipes(each)) for each in launches}
        return Step(rank, recording, bounds)

    @property
    def launched(self) -> dict[Part, float]:
        seconds: defaultdict[Part, float] = defaultdict(float)
        for launch, times in self.recording.launches.items():
            seconds[launch.part] += times * self.bounds[launch].seconds
        return dict(seconds)

    @property
    def needed(self) -> dict[Part, float]:
        return needed_seconds(self.rank, self.recording.load)


def launch_table(step: Step) -> str:
    """Equal launches share a row, in the order of the first of them."""
    rows = [
        {
            "kernel": launch.name,
            "whose": launch.source.value,
            "shape": launch.shape,
            "times": str(times),
            "busy blocks": f"{launch.busy_blocks} of {launch.blocks}"
            if launch.blocks
            else "",
            "kB": f"{(launch.loaded_bytes + launch.stored_bytes) / 1e3:,.0f}",
            "bound, µs": f"{step.bounds[launch].seconds * 1e6:,.1f}",
            "limit": step.bounds[launch].limit,
            "in all, ms": _ms(times * step.bounds[launch].seconds),
        }
        for launch, times in step.recording.launches.items()
    ]
    return tabulate(rows, "keys", "github", disable_numparse=True)


def summary_table(steps: Sequence[Step]) -> str:
    return tabulate(map(_summary, steps), "keys", "github", disable_numparse=True)


def _summary(step: Step) -> dict[str, str]:
    launched, needed, recording = step.launched, step.needed, step.recording
    gaps = {part: seconds - needed.get(part, 0) for part, seconds in launched.items()}
    widest = max(gaps, key=gaps.__getitem__)
    return {
        "load": recording.load.name,
        "model": step.rank.name,
        "tokens computed": f"{recording.computed_tokens:,}",
        "launches": f"{recording.launches.total():,}",
        "as launched, ms": _ms(sum(launched.values())),
        "needed, ms": _ms(sum(needed.values())),
        "ratio": f"{sum(launched.values()) / sum(needed.values()):.2f}",
        "largest gap, ms": f"{widest.value}: {_ms(gaps[widest])}",
    }


def _ms(seconds: float) -> str:
    milliseconds = seconds * 1e3
    digits = 0 if milliseconds >= 100 else 1 if milliseconds >= 10 else 2
    return f"{milliseconds:,.{digits}f}"
