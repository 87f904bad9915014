"""Do the cards and their driver suit the wheel?"""

from collections.abc import Iterable, Iterator

from vllm.longtail.hardware.architectures import capability, upstream_target
from vllm.longtail.hardware.table import CHIPS, TARGETS, UNSUPPORTED_CHIPS, Target

from .facts import Card, Facts
from .findings import Finding, Severity
from .remedies import Remedy, install_wheel, pip, select_cards

# From NVIDIA's table of minor version compatibility: CUDA major -> driver branch.
_FIRST_DRIVER_BRANCH = {12: 525, 13: 580}


def no_card(facts: Facts, target: Target) -> Iterator[Finding]:
    driver = facts.driver
    if driver.cards or not target.chips:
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
    if target.chips and facts.driver.cards and facts.driver.error:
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
    cards = facts.driver.cards if target.chips else facts.visible_cards
    right = [
        TARGETS[CHIPS[c.architecture].target] for c in cards if c.architecture in CHIPS
    ]
    if not target.chips:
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
    driver, needed = facts.driver, target.toolkit.cuda_major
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
    if chip := next((chip for chip in target.chips if chip.last_driver_branch), None):
        branch = chip.last_driver_branch
        sentence = (
            f"Install the proprietary driver of branch {branch} on the host, and "
            "reboot. The open kernel modules and later branches do not support "
            f"{chip.cards}"
        )
    else:
        branch = max(_FIRST_DRIVER_BRANCH.values())
        sentence = (
            f"Install a driver of branch {branch} or later on the host, and reboot"
        )
    return f"{sentence}. On Ubuntu", f"sudo apt install nvidia-driver-{branch}-server"


def _no_target(facts: Facts) -> Remedy:
    architectures = [card.architecture for card in facts.driver.cards]
    if chip := next(filter(None, map(UNSUPPORTED_CHIPS.get, architectures)), None):
        sentence = f"No wheel of ours is for a {chip.cards}. {chip.reason}"
        return f"{sentence} Remove this wheel", pip(facts, "uninstall", "vllm")
    if facts.driver.vendor != "NVIDIA":
        sentence = (
            "No wheel of ours is for this card, but upstream vLLM has builds for AMD's "
            "newer ones. To install one, first remove ours"
        )
        return sentence, pip(facts, "uninstall", "vllm")
    if any(map(upstream_target, architectures)):
        release = facts.wheel.version.partition("+")[0]
        # === leaves out our own wheels, whose version only adds a local part.
        command = pip(facts, "install", "--force-reinstall", f"vllm==={release}")
        return "Upstream vLLM supports this card. Install it instead", command
    cpu = next(target for target in TARGETS.values() if not target.chips)
    sentence, command = install_wheel(facts, cpu)
    return f"No wheel supports this card. {sentence}", command


def _select_served(facts: Facts) -> Remedy:
    command = select_cards(facts, filter(facts.served, facts.driver.cards))
    return "Select the cards that this wheel is for", command


def _listed(cards: Iterable[Card]) -> str:
    return ", ".join(f"card {c.index} ({c.name}, {c.architecture})" for c in cards)
