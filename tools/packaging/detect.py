"""Work out which target suits this machine."""

import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.base.errors import BuildError

# Each vendor's PCI number, and the class of its cards: display, and co-processor.
_ON_THE_BUS = {"NVIDIA": ("0x10de", "0x03"), "Hygon": ("0x1d94", "0x0b40")}
_FIRST_FOR_UPSTREAM = 75
_ROCMINFO = ("rocminfo", "/opt/dtk/bin/rocminfo", "/opt/rocm/bin/rocminfo")
# The graphics built into AMD processors: such a machine has no accelerator.
_INTEGRATED = re.compile(r"gfx(90[29c]|103[3567]|1103|115.)")


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str  # such as sm70 or gfx906; empty if no driver reports it


def choose(cards: Sequence[Card], targets: Sequence[str]) -> str:
    """The target of the first card that has one, or cpu if there is no card."""
    if not cards:
        return "cpu"
    for card in cards:
        if (target := _target_for(card.architecture)) in targets:
            return target
    found = ", ".join(
        f"{card.name} ({card.architecture or 'no working driver'})"
        for card in dict.fromkeys(cards)
    )
    raise BuildError(
        f"no target matches this machine's accelerator: {found}.\nTo build one anyway, "
        f"name it: TARGET=... for make, LONGTAIL_TARGET=... for pip. The targets are "
        f"{', '.join(targets)}."
    )


def _target_for(architecture: str) -> str:
    nvidia = re.fullmatch(r"sm(\d+)", architecture)
    return "cuda" if nvidia and int(nvidia[1]) >= _FIRST_FOR_UPSTREAM else architecture


def find_cards(sysfs: Path = Path("/sys")) -> list[Card]:
    nvidia = list(_nvidia_by_driver()) or list(_by_bus(sysfs, "NVIDIA"))
    others = list(_amd_and_hygon(sysfs)) or list(_by_bus(sysfs, "Hygon"))
    if not all(card.architecture for card in others):
        others = list(_by_rocminfo()) or others
    return [*nvidia, *others]


def _nvidia_by_driver() -> Iterator[Card]:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    for name, major, minor in re.findall(r"(?m)^(.+), (\d+)\.(\d)$", _ask(query)):
        yield Card(name, f"sm{major}{minor}")


def _by_bus(sysfs: Path, vendor: str) -> Iterator[Card]:
    number, kind = _ON_THE_BUS[vendor]
    for device in sorted(sysfs.glob("bus/pci/devices/*")):
        is_theirs = _read(device / "vendor") == number
        if is_theirs and _read(device / "class").startswith(kind):
            yield Card(f"{vendor} card at {device.name}", "")


def _amd_and_hygon(sysfs: Path) -> Iterator[Card]:
    for path in sorted(sysfs.glob("class/kfd/kfd/topology/nodes/*/properties")):
        properties = dict(re.findall(r"(\w+) (\d+)", _read(path)))
        if int(properties.get("simd_count", 0)):
            major, rest = divmod(int(properties.get("gfx_target_version", 0)), 10000)
            architecture = f"gfx{major}{rest // 100:x}{rest % 100:x}"
            if not _INTEGRATED.fullmatch(architecture):
                yield Card("AMD or Hygon card", architecture if major else "")


def _by_rocminfo() -> Iterator[Card]:
    """For a driver too old to name the chip. Not rocm_agent_enumerator: DTK's prints
    every chip that it knows, from a file."""
    report = next(filter(None, (_ask([program]) for program in _ROCMINFO)), "")
    for architecture in re.findall(r"(?m)^ +Name: +(gfx\w+) *$", report):
        if not _INTEGRATED.fullmatch(architecture):
            yield Card("AMD or Hygon card", architecture)


def _ask(command: Sequence[str]) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
