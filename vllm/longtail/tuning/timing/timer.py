"""Times calls on the card as the engine runs them."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

Work = Callable[[], object]

_ROUNDS = 5
# After the first round, work that takes this many times the best is not timed again.
_HOPELESS = 2.0


@dataclass(frozen=True)
class Samples:
    seconds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def is_clearly_under(self, other: "Samples") -> bool:
        """Whether the two do not overlap, once each has lost its one worst outlier."""
        ours, theirs = sorted(self.seconds), sorted(other.seconds)
        return ours[max(0, len(ours) - 2)] < theirs[min(1, len(theirs) - 1)]


class Timer:
    """`in_graphs` leaves the host's share out, as the engine's own graphs do."""

    def __init__(self, in_graphs: bool = True) -> None:
        self._in_graphs = in_graphs
        # The default stream cannot be captured.
        self._stream = torch.cuda.Stream()

    def measure(self, works: Mapping[str, Work]) -> dict[str, Samples]:
        """They take turns, so that a change of clock or of load affects all alike."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            runs = {name: self._prepare(work) for name, work in works.items()}
            samples = {name: [seconds] for name, seconds in _round(runs).items()}
            limit = _HOPELESS * min(first for (first,) in samples.values())
            runs = {name: runs[name] for name in runs if samples[name][0] <= limit}
            for _ in range(_ROUNDS - 1):
                for name, seconds in _round(runs).items():
                    samples[name].append(seconds)
        if not all(seconds > 0 for each in samples.values() for seconds in each):
            raise RuntimeError("the card's clock gave a time that is not positive")
        return {name: Samples(tuple(each)) for name, each in samples.items()}

    def _prepare(self, work: Work) -> Work:
        # A library sets itself up for a stream at its first call, outside a graph.
        work()
        if not self._in_graphs:
            return work
        try:
            replay = _capture(work)
        except Exception:
            # A capture that fails leaves torch's generator refusing to draw numbers,
            # until another has ended.
            with suppress(Exception):
                _capture(lambda: torch.zeros(1, device="cuda"))
            raise
        replay()  # the first one uploads the graph
        return replay


def _capture(work: Work) -> Work:
    """Not `torch.cuda.graph`, which empties the allocator's cache every time."""
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog calls CUDA from a thread of its own.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    return graph.replay


def _round(runs: Mapping[str, Work]) -> dict[str, float]:
    # Untimed, so that the first is not the only one to be launched on an idle card.
    next(iter(runs.values()))()
    events = {}
    for name, run in runs.items():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        events[name] = start, end
    torch.cuda.synchronize()
    return {
        name: start.elapsed_time(end) / 1e3 for name, (start, end) in events.items()
    }
