"""Do the cards and their driver suit the wheel?"""

from collections.abc import Iterable, Iterator

from . import amd
from .architectures import capability
from .facts import Card, Facts, Target
from .findings import Finding, Severity
from .remedies import Remedy, install_wheel, pip, select_cards

# From NVIDIA's table of minor version compatibility: CUDA major -> driver branch.
_FIRST_DRIVER_BRANCH = {12: 525, 13: 580}
# It runs CUDA 12 and 13, and is the last to support Volta.
_INSTALL_DRIVER = (
    "Install the proprietary driver of branch 580 on the host, and reboot. The open "
    "kernel modules and later branches do not support Volta. On Ubuntu",
    "sudo apt install nvidia-driver-580-server",
)
_INSTALL_ANY_DRIVER = (
    "Install a driver of branch 580 or later on the host, and reboot. On Ubuntu",
    _INSTALL_DRIVER[1],
)
_FIRST_UPSTREAM_CAPABILITY = 75


def no_card(facts: Facts, target: Target) -> Iterator[Finding]:
    driver = facts.driver
    if driver.cards or not target.cards:
        return
    why = f"NVML says: {driver.error}" if driver.error else "The driver lists none"
    remedy = _install_driver(target)
    if "mismatch" in why:
        remedy = "The driver was upgraded while it was loaded. Reboot", "sudo reboot"
    elif facts.host.in_container:
        remedy = (
            "Check that nvidia-smi works on the host, then pass the cards in",
            "docker run --gpus all ...",
        )
    problem = (
        f"The {target.name} wheel is for {target.hardware}, but no NVIDIA card is "
        f"found. {why.rstrip('.')}."
    )
    yield Finding("no-card", Severity.FATAL, problem, *remedy)


def faulty_card(facts: Facts, target: Target) -> Iterator[Finding]:
    if target.cards and facts.driver.cards and facts.driver.error:
        problem = f"The driver cannot read {facts.driver.error}."
        remedy = "Look for its fault in the kernel's log", "sudo dmesg | grep NVRM"
        yield Finding("faulty-card", Severity.WARNING, problem, *remedy)


def hidden_cards(facts: Facts, target: Target) -> Iterator[Finding]:
    selection = facts.selection
    if any(map(facts.served, facts.driver.cards)) and not selection.visible:
        problem = (
            f"{selection.variable}={selection.value!r} leaves no card visible. This "
            f"machine has {_listed(facts.driver.cards)}."
        )
        yield Finding("cards-hidden", Severity.FATAL, problem, *_select_served(facts))


def wrong_wheel(facts: Facts, target: Target) -> Iterator[Finding]:
    if any(map(facts.served, facts.driver.cards)):
        return
    # Hiding the cards is a way to say that the cpu wheel is meant.
    cards = facts.driver.cards if target.cards else facts.visible_cards
    right = [
        other
        for card in cards
        for other in facts.wheel.all_targets
        if card.architecture in other.cards
    ]
    if not target.cards:
        if right:
            problem = f"The {target.name} wheel leaves {_listed(cards)} idle."
            remedy = install_wheel(facts, right[0])
            yield Finding("wrong-wheel", Severity.WARNING, problem, *remedy)
    elif cards:
        problem = (
            f"The {target.name} wheel is for {target.hardware}, but this machine has "
            f"{_listed(cards)}."
        )
        remedy = install_wheel(facts, right[0]) if right else _no_target(facts)
        yield Finding("wrong-wheel", Severity.FATAL, problem, *remedy)


def mixed_cards(facts: Facts, target: Target) -> Iterator[Finding]:
    cards, visible = facts.driver.cards, facts.visible_cards
    foreign = [card for card in cards if not facts.served(card)]
    if not visible or len(foreign) in (0, len(cards)):
        return
    # vLLM chooses kernels for a card by its place on the bus, but CUDA by default
    # puts the fastest first.
    newest = max(cards, key=lambda card: capability(card.architecture))
    if not facts.selection.in_bus_order and newest != cards[0]:
        severity = Severity.FATAL
        effect = "CUDA may number the cards differently from vLLM, and use that one"
    elif not facts.served(visible[0]):
        severity, effect = Severity.FATAL, "the engine would start on such a card"
    elif not all(map(facts.served, visible)):
        severity, effect = Severity.WARNING, "an engine on all visible cards will fail"
    else:
        return
    problem = f"The {target.name} wheel cannot use {_listed(foreign)}, and {effect}."
    yield Finding("mixed-cards", severity, problem, *_select_served(facts))


def old_driver(facts: Facts, target: Target) -> Iterator[Finding]:
    driver, needed = facts.driver, target.cuda_major
    if needed is None or driver.vendor != "NVIDIA" or facts.host.cuda_compatibility:
        return
    branch = _FIRST_DRIVER_BRANCH[needed]
    # The first counts a forward-compatibility library; the branch does not.
    found, minimum = (driver.cuda, needed) if driver.cuda else (driver.version, branch)
    major = (found or "").partition(".")[0]
    if major.isdecimal() and int(major) < minimum:
        problem = (
            f"NVIDIA driver {driver.version} is too old: the {target.name} wheel uses "
            f"CUDA {needed}, which needs driver {branch} or newer."
        )
        yield Finding("old-driver", Severity.FATAL, problem, *_install_driver(target))


def _install_driver(target: Target) -> Remedy:
    return _INSTALL_DRIVER if "sm70" in target.cards else _INSTALL_ANY_DRIVER


def _no_target(facts: Facts) -> Remedy:
    newest = max(capability(card.architecture) for card in facts.driver.cards)
    if any(card.architecture == amd.Z100L for card in facts.driver.cards):
        sentence = (
            "No wheel of ours is for a Hygon Z100L. It passes for gfx906, but an owner "
            "reports that its exp and reciprocal then give wrong answers without an "
            "error. Remove this wheel"
        )
        return sentence, pip(facts, "uninstall", "vllm")
    if facts.driver.vendor != "NVIDIA":
        sentence = (
            "No wheel of ours is for this card, but upstream vLLM has builds for AMD's "
            "newer ones. To install one, first remove ours"
        )
        return sentence, pip(facts, "uninstall", "vllm")
    if newest >= _FIRST_UPSTREAM_CAPABILITY:
        release = facts.wheel.version.partition("+")[0]
        # === leaves out our own wheels, whose version only adds a local part.
        command = pip(facts, "install", "--force-reinstall", f"vllm==={release}")
        return "Upstream vLLM supports this card. Install it instead", command
    cpu = next(target for target in facts.wheel.all_targets if not target.cards)
    sentence, command = install_wheel(facts, cpu)
    return f"No wheel supports this card. {sentence}", command


def _select_served(facts: Facts) -> Remedy:
    command = select_cards(facts, filter(facts.served, facts.driver.cards))
    return "Select the cards that this wheel is for", command


def _listed(cards: Iterable[Card]) -> str:
    return ", ".join(f"card {c.index} ({c.name}, {c.architecture})" for c in cards)
