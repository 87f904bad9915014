"""What happened when something was run, as a finding."""

from collections.abc import Iterator, Sequence

from vllm.longtail.hardware.table import Target

from .all_reduce import NO_P2P, SLOW_SECONDS, AllReduce
from .causes import known_cause
from .facts import Facts
from .findings import Finding, Severity
from .remedies import Remedy, install_torch, install_wheel, select_cards
from .steps import Failure


def numpy_fails(failure: Failure, facts: Facts, target: Target) -> Finding:
    step, remedy = "Converting a tensor to NumPy", install_torch(facts, target)
    return _explain("numpy-fails", step, failure, remedy, facts, target)


def triton_fails(
    device: str, failure: Failure, facts: Facts, target: Target
) -> Finding:
    sentence, command = install_torch(facts, target)
    remedy = f"The engine cannot run without Triton. {sentence}", command
    step = f"A small Triton kernel ({device})"
    return _explain("triton-fails", step, failure, remedy, facts, target)


def self_test_fails(
    device: str, failure: Failure, facts: Facts, target: Target
) -> Finding:
    remedy = install_wheel(facts, target)
    if target.chips:
        remedy = (
            "Do not serve from this card. In a checkout of vLLM Longtail, run the full "
            "kernel tests, and attach their report to an issue",
            "make gpu-check",
        )
    step = f"The self-test ({device})"
    return _explain("self-test-fails", step, failure, remedy, facts, target)


def kernels_replaced(device: str, failure: Failure) -> Finding:
    return Finding(
        "kernels-replaced",
        Severity.WARNING,
        f"The self-test ({device}) {_told(failure)}",
        "The engine serves with kernels that passed, which may be slower. Please "
        "attach the report to an issue",
        "vllm doctor --json > report.json",
    )


def engine_fails(failure: Failure, facts: Facts, target: Target) -> Finding:
    remedy = install_wheel(facts, target)
    return _explain(
        "engine-fails", "Loading the engine", failure, remedy, facts, target
    )


def bad_all_reduce(
    attempts: Sequence[AllReduce], facts: Facts, target: Target
) -> Iterator[Finding]:
    if attempts[0].is_healthy:
        return
    first, last = attempts[0], attempts[-1]
    cards = ", ".join(map(str, first.cards))
    problem = f"A small all-reduce between cards {cards} {_outcome(first)}"
    code, severity = "all-reduce-fails", Severity.FATAL
    if not first.failure:
        code, severity = "all-reduce-slow", Severity.WARNING
    if last.is_healthy:
        problem += f" {NO_P2P}=1 cures it: it then {_outcome(last)}"
        remedy = _disable_p2p(target)
    else:
        if first.p2p_disabled:
            problem += f" {NO_P2P}=1 is set already."
        else:
            problem += f" {NO_P2P}=1 does not cure it: it then {_outcome(last)}"
        remedy = _use_fewer_cards(facts)
        if first.failure and (cause := known_cause(first.failure)):
            code, remedy = cause.code or code, cause.remedy(facts, target)
    yield Finding(code, severity, problem, *remedy)


def _explain(
    code: str, step: str, failure: Failure, remedy: Remedy, facts: Facts, target: Target
) -> Finding:
    """`code` and `remedy` are for a failure whose cause is not known."""
    if cause := known_cause(failure):
        code, remedy = cause.code or code, cause.remedy(facts, target)
    return Finding(code, Severity.FATAL, f"{step} {_told(failure)}", *remedy)


def _told(failure: Failure) -> str:
    quote = f' It printed "{failure.printed[0]}".' if failure.printed else ""
    return f"{failure.reason}.{quote}"


def _outcome(attempt: AllReduce) -> str:
    if attempt.failure:
        return _told(attempt.failure)
    assert attempt.seconds is not None
    limit = "" if attempt.is_healthy else f", where {SLOW_SECONDS * 1e3:g} ms is slow"
    return f"took {attempt.seconds * 1e3:.2f} ms{limit}."


def _disable_p2p(target: Target) -> Remedy:
    # Upstream's own all-reduce copies between cards too. Ours use it only on NVLink.
    flag = "" if target.toolkit.is_compiled else ", with --disable-custom-all-reduce"
    return (
        "Direct copies between cards go wrong on hosts with ACS or an IOMMU, and "
        f"between sockets. Set this wherever you serve from several cards{flag}",
        f"export {NO_P2P}=1",
    )


def _use_fewer_cards(facts: Facts) -> Remedy:
    cards = facts.served_cards
    nodes = [[c for c in cards if c.numa_node == card.numa_node] for card in cards]
    if 1 < len(near := max(nodes, key=len)) < len(cards):
        sentence = (
            "RCCL can stall when cards of several sockets are visible, "
            "even unused. Show it those of one, and run this again"
        )
        return sentence, select_cards(facts, near)
    sentence = (
        "Stop other work on the cards, and look for faults with `sudo dmesg`. Until it "
        "is mended, serve from one card"
    )
    return sentence, select_cards(facts, cards[:1])
