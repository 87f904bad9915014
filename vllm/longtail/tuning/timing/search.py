"""Decides a trial: compares each variant with the twin, and times those that agree."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from vllm.longtail.kernels.testing.errors import relative_error
from vllm.longtail.tuning.timing.timer import Samples, Timer
from vllm.longtail.tuning.timing.trial import Call, Trial

# A challenger must take less than this share of the built-in choice's time.
_TO_WIN = 0.9
# Wide, since the twin rounds too, and a wrong lane is off by about 1.
_TOLERANCE = 0.05
# Rows compared at a time, which bounds the memory that comparing takes.
_COMPARED_ROWS = 256


@dataclass(frozen=True)
class Timing:
    shape: str
    rows: int
    chosen: str | None = None  # None leaves the built-in choice
    built_in: str | None = None
    # Of one call of each variant. Empty if no time was left for this case.
    seconds: dict[str, float] = field(default_factory=dict)
    wrong: tuple[str, ...] = ()  # they disagreed with the twin


def decide(trial: Trial, timer: Timer, times_twin: bool = False) -> Timing:
    """`times_twin` times it even where the engine may not take it."""
    calls = trial.prepare(trial.calls)
    right, wrong = _compare(trial, calls)
    timed = {*right, *filter(None, [trial.twin] * times_twin)}
    works = {n: partial(_rotate, calls[n], trial.calls) for n in calls if n in timed}
    samples = timer.measure(works) if works else {}
    return Timing(
        *(trial.shape, trial.rows),
        chosen=winner({name: samples[name] for name in right}, trial.built_in),
        built_in=trial.built_in,
        seconds={name: each.median / trial.calls for name, each in samples.items()},
        wrong=tuple(wrong),
    )


def winner(samples: Mapping[str, Samples], built_in: str) -> str | None:
    """The fastest, if it beats the built-in choice by more than the noise."""
    best = min(samples, key=lambda name: samples[name].median, default=None)
    if best is None or built_in not in samples:
        return best
    challenger, holder = samples[best], samples[built_in]
    has_margin = challenger.median < _TO_WIN * holder.median
    return best if has_margin and challenger.is_clearly_under(holder) else None


def disagreements(timings: Iterable[Timing]) -> dict[str, str]:
    """A variant that is wrong at one shape counts as having failed its check."""
    return {
        name: f"disagreed with its twin ({timing.shape})"
        for timing in timings
        for name in timing.wrong
    }


def _rotate(call: Call, calls: int) -> None:
    for turn in range(calls):
        call(turn)


def _compare(trial: Trial, calls: Mapping[str, Call]) -> tuple[list[str], list[str]]:
    """The variants that may be chosen, and those that disagree with the twin."""
    output = calls[trial.built_in](0)

    def result_of(name: str) -> torch.Tensor:
        output.zero_()  # or a variant that writes nothing would pass
        return calls[name](0)

    # With no twin, a variant is not to blame for differing from another.
    expected = result_of(trial.twin or trial.built_in).clone()
    if not expected.isfinite().all():
        # Seeded inputs overflow these weights, so there is nothing to compare.
        return [name for name in trial.variants if name == trial.built_in], []
    right, wrong = [], []
    for name in trial.variants:
        found = result_of(name)
        if name == trial.twin:
            # rocBLAS may add with atomics, and a later start must give the same bits.
            right += [name] * (name == trial.built_in or torch.equal(found, expected))
        elif _agrees(found, expected):
            right.append(name)
        elif trial.twin:
            wrong.append(name)
    return right, wrong


def _agrees(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Against the largest of many rows, since a narrow row may be near zero."""
    parts = zip(
        found.split(_COMPARED_ROWS), expected.split(_COMPARED_ROWS), strict=True
    )
    return all(relative_error(a.flatten(), b.flatten()) <= _TOLERANCE for a, b in parts)
