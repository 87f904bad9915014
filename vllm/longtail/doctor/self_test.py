"""The engine's check of the kernels, run afresh and summed up for the report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm.longtail import kernels
from vllm.longtail.common.device import hip_wheel_chip
from vllm.longtail.tuning import card, checking, store
from vllm.longtail.tuning.check import catalogue
from vllm.longtail.tuning.check.case import TOLERANCE, Error, Kernel, Result
from vllm.longtail.tuning.timing.search import disagreements

from .steps import Failure

_HEAD_SIZES = (128,)


@dataclass(frozen=True)
class Check:
    name: str  # of a group of cases, or of a kernel that failed
    passed: bool
    error: float | None  # None if there was no finite output
    tolerance: float
    failure: str | None = None  # what that kernel did


@dataclass(frozen=True)
class Choice:
    shape: str
    rows: int
    variant: str | None  # None if the built-in choice was not beaten


@dataclass(frozen=True)
class Outcome:
    checks: tuple[Check, ...]
    failure: Failure | None
    has_replacements: bool
    cache: str | None = None
    choices: tuple[Choice, ...] = ()


def run_on_host() -> Outcome:
    kernels.load()
    results = checking.check_on_host(catalogue.ours())
    # The host executor is the same everywhere, so a failure means a broken install.
    return Outcome(_checks(results), _failure(results), has_replacements=False)


def run_on_card() -> Outcome:
    """On the only visible one. The results replace those that the engine has kept."""
    chip, device = hip_wheel_chip(), torch.device("cuda", 0)
    kernels.load(chip.kernel_family if chip else None)
    dtype = torch.bfloat16 if chip and chip.has_bfloat16 else torch.half
    needs = catalogue.Needs(dtype, _HEAD_SIZES, has_experts=True, has_gated_delta=True)
    wanted = catalogue.for_card(needs)
    results = checking.check_card(device, wanted, afresh=True)
    cache = store.timings(card.describe(device))
    timings = cache.read()
    results += [Result(*each) for each in disagreements(timings).items()]
    return Outcome(
        *(_checks(results), _failure(results), _has_replacements(wanted, results)),
        cache=str(cache.path.parent),
        choices=tuple(Choice(t.shape, t.rows, t.chosen) for t in timings if t.seconds),
    )


def _checks(results: Sequence[Result]) -> tuple[Check, ...]:
    """Each group's worst error, and then each kernel that failed."""
    groups: dict[str, list[Error]] = defaultdict(list)
    for error in (error for result in results for error in result.errors):
        groups[error.group].append(error)
    checks = []
    for name, errors in groups.items():
        worst = max(errors, key=_excess)
        checks.append(Check(name, _excess(worst) <= 0, worst.error, worst.tolerance))
    for result in results:
        if result.failure:
            worst = max(result.errors, key=_excess, default=Error("", None, TOLERANCE))
            figures = worst.error, worst.tolerance
            checks.append(Check(result.name, False, *figures, result.failure))
    return tuple(checks)


def _excess(error: Error) -> float:
    return torch.inf if error.error is None else error.error - error.tolerance


def _failure(results: Sequence[Result]) -> Failure | None:
    if not (failures := checking.failures_of(results)):
        return None
    printed = tuple(line for result in results for line in result.printed)
    return Failure(f"found that {checking.in_words(failures)}", printed)


def _has_replacements(wanted: Sequence[Kernel], results: Sequence[Result]) -> bool:
    """Each kernel of ours has a twin in a library, and the libraries have none."""
    failures = checking.failures_of(results)
    return not any(
        kernel.is_last_resort and kernel.name in failures for kernel in wanted
    )
