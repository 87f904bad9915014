"""Run what can crash or hang in processes of its own, and keep what they said."""

import os
import sys
import tempfile
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from vllm.longtail.common.complaints import complaints, told_as_raised
from vllm.longtail.common.isolation import Limits, Stopped, run_isolated

from . import amd
from .facts import Card

Result = TypeVar("Result")

# No limit in effect: CUDA reserves address space by the size of the cards.
_MEMORY_BYTES = 2**50
_JOBS = 4


@dataclass(frozen=True)
class Failure:
    reason: str  # ends a sentence whose subject is the step
    # Native code names the cause only here, before it aborts or raises a vague error.
    printed: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join([self.reason, *self.printed])


def run_each(
    steps: Sequence[Callable[[], Result]], seconds: float
) -> list[Result | Failure]:
    results = dict(_run(steps, _JOBS, seconds))
    return [results[position] for position in range(len(steps))]


def run_together(
    steps: Sequence[Callable[[], Result]], seconds: float
) -> list[Result] | Failure:
    """For steps that wait for each other, so that the first failure ends them all."""
    results = []
    with closing(_run(steps, len(steps), seconds)) as finished:
        for _, result in finished:
            if isinstance(result, Failure):
                return result
            results.append(result)
    return results


def show_only(cards: Sequence[Card]) -> None:
    """Hide the other cards from this process, which has not used a card yet."""
    indices = ",".join(str(card.index) for card in cards)
    if torch.version.hip:
        for name in amd.VARIABLES:
            os.environ.pop(name, None)
        os.environ["HIP_VISIBLE_DEVICES"] = indices
    # A slice of a card is tested as it was given to us.
    elif not os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
        os.environ.update(CUDA_VISIBLE_DEVICES=indices, CUDA_DEVICE_ORDER="PCI_BUS_ID")


def _run(
    steps: Sequence[Callable[[], Result]], jobs: int, seconds: float
) -> Generator[tuple[int, Result | Failure], None, None]:
    with tempfile.TemporaryDirectory(prefix="vllm-doctor-") as folder:
        logs = [Path(folder, str(position)) for position in range(len(steps))]
        for log in logs:
            log.touch()

        def attempt(position: str) -> Result | Stopped:
            return _attempt(steps[int(position)], logs[int(position)])

        positions = [log.name for log in logs]
        limits = Limits(seconds, _MEMORY_BYTES)
        with closing(run_isolated(attempt, positions, jobs, limits)) as finished:
            for position, result in finished:
                if isinstance(result, Stopped):
                    # The limit on memory is never the reason.
                    reason = result.reason.partition(", or needed more")[0]
                    printed = logs[position].read_text(errors="replace")
                    yield position, Failure(reason, complaints(printed, reason))
                else:
                    yield position, result


def _attempt(step: Callable[[], Result], log: Path) -> Result | Stopped:
    with log.open("a", errors="backslashreplace") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        try:
            return step()
        except Exception as error:
            sys.stderr.flush()
            reason, rest = told_as_raised(error)
            print(*rest, sep="\n", file=output)
            return Stopped(reason)
