"""An examination as text, and as JSON."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from vllm.longtail.common.printable import printable
from vllm.longtail.hardware.table import Target

from .all_reduce import NO_P2P
from .examination import HOST_EXECUTOR, Examination, SelfTest
from .facts import Facts
from .findings import fatal

FORMAT_VERSION = 1
_GIB = 2**30

Row = tuple[str, str]


def as_json(examination: Examination) -> dict[str, Any]:
    report = asdict(examination)
    facts = report.pop("facts")
    if target := examination.facts.wheel.target:
        facts["wheel"]["target"] = _target_fields(target)
    ok = not fatal(examination.findings)
    return {"version": FORMAT_VERSION, "ok": ok, **facts, **report}


def _target_fields(target: Target) -> dict[str, Any]:
    """Stored reports have these names, whatever the table of hardware calls them."""
    toolkit = target.toolkit
    return {
        "name": target.name,
        "hardware": target.hardware,
        "cards": target.architectures,
        "cuda_major": toolkit.cuda_major,
        "torch_index": toolkit.torch_index,
        "compiled": toolkit.is_compiled,
        "needs_dtk": toolkit.is_dtk,
    }


def as_text(examination: Examination) -> str:
    findings = examination.findings
    paths = asdict(examination.paths) if examination.paths else {}
    tests = [row for test in examination.self_tests for row in _test_rows(test)]
    chosen = [row for test in examination.self_tests for row in _choice_rows(test)]
    sections = [
        _section("This machine", list(_fact_rows(examination.facts))),
        _section(
            "Paths for a typical bfloat16 model",
            [(name.replace("_", " "), path) for name, path in paths.items()],
        ),
        _section("Self-test of our kernels", tests or _no_kernels(examination.facts)),
        *([_section("Kernels chosen by timing", chosen)] if chosen else []),
        _section("Tests of the libraries", list(_library_rows(examination))),
        *map(str, findings),
    ]
    problems = len(fatal(findings))
    summary = f"Fatal problems: {problems}. Warnings: {len(findings) - problems}."
    return "\n\n".join([*sections, summary if findings else "No problems found."])


def _section(title: str, rows: list[Row]) -> str:
    lines = [f"  {label:18}{value}" for label, value in rows]
    return "\n".join([title, *map(printable, lines or ["  skipped: see below"])])


def _no_kernels(facts: Facts) -> list[Row]:
    target = facts.wheel.target
    has_none = target and not target.toolkit.is_compiled
    return [("none", "this wheel has upstream's kernels alone")] if has_none else []


def _fact_rows(facts: Facts) -> Iterator[Row]:
    wheel, torch, driver, host = facts.wheel, facts.torch, facts.driver, facts.host
    target = wheel.target
    built_for = f"{target.name} ({target.hardware})" if target else "unknown"
    yield "wheel", f"vllm {wheel.version}, target {built_for}"
    cuda = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
    runtime = f"HIP {torch.hip}" if torch.hip else cuda
    code = " ".join(torch.architectures) or "no card"
    yield "torch", f"{torch.version}, {runtime}, code for {code}"
    triton = torch.builds.get("triton", "not found by that name")
    yield "NumPy, Triton", f"{torch.numpy}, {triton}"
    if target and target.toolkit.is_hip:
        yield "toolkit", host.hip_toolkit or "none but torch's own libraries"
    if driver.vendor != "NVIDIA" and driver.cards:
        yield "driver", f"{driver.vendor} {driver.version or '(in the kernel)'}"
    elif driver.version:
        yield "driver", f"NVIDIA {driver.version}, up to CUDA {driver.cuda or '?'}"
    else:
        yield "driver", f"none ({driver.error})" if driver.error else "unknown"
    for card in driver.cards:
        notes = [card.name, card.architecture]
        if card.memory_bytes:
            notes.append(f"{card.memory_bytes / _GIB:.0f} GiB")
        if card.wave_size:
            notes.append(f"waves of {card.wave_size}")
        if card.index not in facts.selection.visible:
            notes.append(f"hidden by {facts.selection.variable}")
        yield f"card {card.index}", ", ".join(notes)
    if not driver.cards:
        yield "cards", "none"
    for name, version in facts.add_ons.items():
        yield "add-on", f"{name} {version}, which the engine ignores"
    yield "C compiler", host.c_compiler or "none"
    yield "Python headers", host.python_headers or "none"
    free = host.free_shared_memory_bytes
    yield "/dev/shm", "none" if free is None else f"{free / _GIB:.2f} GiB free"


def _test_rows(test: SelfTest) -> Iterator[Row]:
    passed = not test.failure and all(check.passed for check in test.checks)
    verdict = "passed" if passed else "FAILED"
    if test.device == HOST_EXECUTOR:
        verdict += " (the kernels' source on the CPU; no card was tested)"
    yield test.device, verdict
    for check in test.checks:
        error = "not finite" if check.error is None else f"{check.error:.1e}"
        mark = "" if check.passed else ": WRONG"
        measured = f"error {error}, limit {check.tolerance:g}{mark}"
        yield f"  {check.name} ", check.failure or measured


def _choice_rows(test: SelfTest) -> Iterator[Row]:
    if not test.cache:
        return
    yield test.device, test.cache
    rows_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for choice in sorted(test.choices, key=lambda choice: (choice.shape, choice.rows)):
        if choice.variant:
            rows_of[choice.shape, choice.variant].append(str(choice.rows))
    for (shape, variant), rows in rows_of.items():
        yield "", f"{shape}: {variant} for rows {', '.join(rows)}"
    kept = sum(not choice.variant for choice in test.choices)
    summary = f"the built-in choice stands in {kept} of {len(test.choices)} timed cases"
    yield "", summary if test.choices else "nothing has been timed yet"


def _library_rows(examination: Examination) -> Iterator[Row]:
    for test in examination.library_tests:
        yield test.library, f"{'FAILED' if test.failure else 'passed'} ({test.device})"
    for attempt in examination.all_reduces:
        verdict = "FAILED"
        if attempt.seconds is not None:
            speed = "passed" if attempt.is_healthy else "SLOW"
            verdict = f"{speed}, {attempt.seconds * 1e3:.2f} ms"
        cards = ", ".join(map(str, attempt.cards))
        setting = f", with {NO_P2P}=1" if attempt.p2p_disabled else ""
        yield "all-reduce", f"{verdict} (cards {cards}{setting})"
