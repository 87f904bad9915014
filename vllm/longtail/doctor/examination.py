"""The whole examination. Whatever can crash or hang runs in a process of its own."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

from vllm.longtail.hardware.table import Target

from . import step_rules
from .all_reduce import AllReduce, time_all_reduce
from .facts import Card, Driver, Facts
from .findings import Finding, fatal
from .gather import gather, read_driver, read_packages
from .paths import Paths, choose_paths
from .rules import diagnose
from .self_test import Check, Choice, Outcome, run_on_card, run_on_host
from .steps import Failure, run_each, show_only

Result = TypeVar("Result")

HOST_EXECUTOR = "host executor"
# The self-test compiles Triton's kernels, and ends a kernel that hangs by itself.
_SELF_TEST_TIMEOUTS = 5
# Triton needs these; the other steps do not.
_TRITON_ONLY = {"no-c-compiler", "no-python-headers"}


@dataclass(frozen=True)
class SelfTest:
    device: str  # "card N", or HOST_EXECUTOR
    checks: tuple[Check, ...]
    failure: str | None  # why there are no checks
    cache: str | None = None  # the folder
    choices: tuple[Choice, ...] = ()


@dataclass(frozen=True)
class LibraryTest:
    library: str
    device: str
    failure: Failure | None


@dataclass
class Examination:
    """Each step adds its results and its findings. A step that is skipped adds none."""

    facts: Facts
    findings: list[Finding]
    paths: Paths | None = None
    self_tests: list[SelfTest] = field(default_factory=list)
    library_tests: list[LibraryTest] = field(default_factory=list)
    all_reduces: list[AllReduce] = field(default_factory=list)


def examine(seconds: float) -> Examination:
    """`seconds` limits each step that runs in its own process."""
    (driver,) = run_each([read_driver], seconds)
    if isinstance(driver, Failure):
        driver = Driver(error=f"nothing; asking it {driver.reason}")
    facts = gather(driver, read_packages())
    examination = Examination(facts, diagnose(facts))
    target = facts.wheel.target
    obstacles = {finding.code for finding in fatal(examination.findings)}
    if not target or obstacles - _TRITON_ONLY:
        return examination

    _test_numpy(examination, target, seconds)
    if target.toolkit.is_compiled:
        _test_our_kernels(examination, target, seconds)
    if not obstacles and not _has_faulty_card(examination):
        _test_triton(examination, target, seconds)
    if not _has_faulty_card(examination):
        _test_all_reduce(examination, target, seconds)
    _choose_paths(examination, target, seconds)
    return examination


def _has_faulty_card(examination: Examination) -> bool:
    """Later steps on it would only repeat the fault, each after its own long wait."""
    codes = {finding.code for finding in examination.findings}
    return bool(codes & {"self-test-fails", "card-busy"})


def _test_numpy(examination: Examination, target: Target, seconds: float) -> None:
    (result,) = run_each([_numpy_converts], seconds)
    failure = _as_failure(result)
    examination.library_tests.append(LibraryTest("NumPy", "host", failure))
    if failure:
        finding = step_rules.numpy_fails(failure, examination.facts, target)
        examination.findings.append(finding)


def _test_our_kernels(examination: Examination, target: Target, seconds: float) -> None:
    facts = examination.facts
    steps: dict[str, Callable[[], Outcome]] = {
        f"card {card.index}": partial(_on_card, card, run_on_card)
        for card in facts.served_cards
    } or {HOST_EXECUTOR: run_on_host}
    print("Checking the kernels. This takes about a minute.", file=sys.stderr)
    results = run_each([*steps.values()], _SELF_TEST_TIMEOUTS * seconds)
    for device, result in zip(steps, results, strict=True):
        if isinstance(result, Failure):
            examination.self_tests.append(SelfTest(device, (), result.reason))
            failure = result
        else:
            test = SelfTest(device, result.checks, None, result.cache, result.choices)
            examination.self_tests.append(test)
            if not result.failure:
                continue
            failure = result.failure
            if result.has_replacements:
                examination.findings.append(
                    step_rules.kernels_replaced(device, failure)
                )
                continue
        finding = step_rules.self_test_fails(device, failure, facts, target)
        examination.findings.append(finding)


def _test_triton(examination: Examination, target: Target, seconds: float) -> None:
    facts, findings = examination.facts, examination.findings
    # It is the compiler that is in question, so one card of each chip will do.
    cards = {c.architecture: c for c in reversed(facts.served_cards)}.values()
    steps = [partial(_on_card, card, _triton_computes_right) for card in cards]
    for card, result in zip(cards, run_each(steps, seconds), strict=True):
        device, failure = f"card {card.index}", _as_failure(result)
        examination.library_tests.append(LibraryTest("Triton", device, failure))
        # That one is a guess from Triton's version, and now we know.
        findings[:] = [f for f in findings if f.code != "wrong-triton"]
        if failure:
            findings.append(step_rules.triton_fails(device, failure, facts, target))


def _test_all_reduce(examination: Examination, target: Target, seconds: float) -> None:
    facts = examination.facts
    if len(facts.served_cards) < 2:
        return
    wait = f"If it hangs, this takes up to {2 * seconds:g} s."
    print(f"Timing an all-reduce between the cards. {wait}", file=sys.stderr)
    attempts = examination.all_reduces = time_all_reduce(facts, seconds)
    examination.findings += step_rules.bad_all_reduce(attempts, facts, target)


def _choose_paths(examination: Examination, target: Target, seconds: float) -> None:
    facts = examination.facts
    indices = [card.index for card in facts.served_cards]
    (paths,) = run_each([partial(choose_paths, indices)], seconds)
    if isinstance(paths, Failure):
        examination.findings.append(step_rules.engine_fails(paths, facts, target))
    else:
        examination.paths = paths


def _on_card(card: Card, step: Callable[[], Result]) -> Result:
    show_only([card])
    return step()


def _numpy_converts() -> bool:
    return torch.from_numpy(torch.arange(3).numpy() + 1).tolist() == [1, 2, 3]


def _triton_computes_right() -> bool:
    from .triton_kernel import computes_right

    return computes_right()


def _as_failure(is_right: bool | Failure) -> Failure | None:
    if isinstance(is_right, Failure):
        return is_right
    return None if is_right else Failure("gave wrong results")
