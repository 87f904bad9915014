"""Work out which target suits this machine."""

import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.base.errors import BuildError
from tools.base.hardware import architectures, kfd, table

# Each vendor's PCI number, and the class of its cards: display, and co-processor.
_ON_THE_BUS = {"NVIDIA": ("0x10de", "0x03"), "Hygon": ("0x1d94", "0x0b40")}
_ROCMINFO = ("rocminfo", "/opt/dtk/bin/rocminfo", "/opt/rocm/bin/rocminfo")


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str  # such as sm70 or gfx906; empty if no driver reports it


def choose(cards: Sequence[Card]) -> str:
    """The target of the first card that has one, or cpu if there is no card."""
    if not cards:
        return "cpu"
    for card in cards:
        if target := _target_for(card.architecture):
            return target.name
    found = ", ".join(
        f"{card.name} ({card.architecture or 'no working driver'})"
        for card in dict.fromkeys(cards)
    )
    raise BuildError(
        f"no target matches this machine's accelerator: {found}.\nTo build one anyway, "
        f"name it: TARGET=... for make, LONGTAIL_TARGET=... for pip. The targets are "
        f"{', '.join(table.TARGETS)}."
    )


def _target_for(architecture: str) -> table.Target | None:
    if chip := table.CHIPS.get(architecture):
        return table.TARGETS[chip.target]
    return architectures.upstream_target(architecture)


def find_cards(root: Path = Path("/")) -> list[Card]:
    nvidia = list(_nvidia_by_driver()) or list(_by_bus(root, "NVIDIA"))
    others = list(_amd_and_hygon(root)) or list(_by_bus(root, "Hygon"))
    if not all(card.architecture for card in others):
        others = list(_by_rocminfo()) or others
    return [*nvidia, *others]


def _nvidia_by_driver() -> Iterator[Card]:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    for name, major, minor in re.findall(r"(?m)^(.+), (\d+)\.(\d)$", _ask(query)):
        yield Card(name, f"sm{major}{minor}")


def _by_bus(root: Path, vendor: str) -> Iterator[Card]:
    number, kind = _ON_THE_BUS[vendor]
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        is_theirs = kfd.read_file(device / "vendor") == number
        if is_theirs and kfd.read_file(device / "class").startswith(kind):
            yield Card(f"{vendor} card at {device.name}", "")


def _amd_and_hygon(root: Path) -> Iterator[Card]:
    for gpu in kfd.read_gpus(root) or ():
        if not gpu.is_integrated:
            yield Card(f"{gpu.vendor} card", gpu.architecture or "")


def _by_rocminfo() -> Iterator[Card]:
    """For a driver too old to name the chip. Not rocm_agent_enumerator: DTK's prints
    every chip that it knows, from a file."""
    report = next(filter(None, (_ask([program]) for program in _ROCMINFO)), "")
    for architecture in re.findall(r"(?m)^ +Name: +(gfx\w+) *$", report):
        if not kfd.is_integrated(architecture):
            yield Card("AMD or Hygon card", architecture)


def _ask(command: Sequence[str]) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
