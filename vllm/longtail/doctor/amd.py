"""Read AMD's and Hygon's cards from their kernel driver's files, without starting HIP.

Both drivers publish the same topology. amdsmi and hy-smi are not asked: an image may
have neither.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm.longtail.platform.chips import CHIPS

from .facts import UNKNOWN_CHIP, Card, Driver, Selection

ROOT = Path("/")
NO_DEVICE = "/dev/kfd does not exist"
# The runtime applies the first, and numbers what is left for one of the others.
VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# The driver's name for the chip. HIP calls it gfx906, whose code it runs wrongly.
Z100L = "gfx916"
_HYGON_VENDOR = 0x1D94
_MODULES = {"AMD": ("amdgpu",), "Hygon": ("hycu", "hydcu")}


def read_driver() -> Driver:
    device = ROOT / "dev/kfd"
    if not device.exists():
        return Driver(vendor="AMD", error=NO_DEVICE)
    nodes = ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    # The node of a card that a container was not given cannot be read.
    found = {n: _properties(n) for n in sorted(nodes, key=lambda n: int(n.name))}
    gpus = {node: facts for node, facts in found.items() if facts.get("simd_count")}
    renderers = {
        node: ROOT / f"dev/dri/renderD{facts.get('drm_render_minor')}"
        for node, facts in gpus.items()
    }
    # The runtime passes over a card whose render node it cannot open.
    usable = [node for node in gpus if _may_open(renderers[node])]
    needed = [device] if usable else [device, *renderers.values()]
    denied = (p for p in needed if p.exists() and not _may_open(p))
    is_hygon = any(facts.get("vendor_id") == _HYGON_VENDOR for facts in gpus.values())
    vendor = "Hygon" if is_hygon else "AMD"
    versions = (_read(ROOT / "sys/module" / m / "version") for m in _MODULES[vendor])
    error = None
    if not any(found.values()):
        error = "its topology in /sys/class/kfd"
    elif gpus and not usable:
        error = "the cards' render nodes in /dev/dri"
    return Driver(
        vendor=vendor,
        version=next(filter(None, versions), None),
        error=error,
        # With no render node at all, this driver may work otherwise: list every card.
        cards=tuple(_card(i, n, gpus[n]) for i, n in enumerate(usable or gpus)),
        denied=next((f"/{path.relative_to(ROOT)}" for path in denied), None),
    )


def select(cards: Sequence[Card], environment: Mapping[str, str]) -> Selection:
    """Read the variables as the runtime does: up to an entry that names no card."""
    given = [name for name in VARIABLES if environment.get(name)]
    if VARIABLES[1] in given:
        given = [name for name in given if name != VARIABLES[2]]
    visible = list(cards)
    for name in given:
        known = {str(place): card for place, card in enumerate(visible)}
        known |= {card.uuid: card for card in visible if card.uuid}
        visible = []
        for entry in dict.fromkeys(environment[name].replace(" ", "").split(",")):
            if entry not in known:
                break
            visible.append(known[entry])
    variable = given[-1] if given else VARIABLES[1]
    indices = tuple(card.index for card in visible)
    return Selection(variable, environment.get(variable), indices, in_bus_order=True)


def installed_toolkit(environment: Mapping[str, str]) -> str | None:
    """Such as "DTK 26.10". A torch for ROCm may bring its own libraries instead."""
    named = environment.get("ROCM_PATH")
    for root in [Path(named)] if named else [ROOT / "opt/dtk", ROOT / "opt/rocm"]:
        for product, name in (("DTK", "rocm_version"), ("ROCm", "version")):
            if release := re.search(r"\d+(\.\d+)+", _read(root / ".info" / name)):
                return f"{product} {release[0]}"
    return None


def _card(index: int, node: Path, facts: dict[str, int]) -> Card:
    major, rest = divmod(facts.get("gfx_target_version", 0), 10000)
    architecture = _chip_name(major, *divmod(rest, 100))
    override = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "")
    # Images for the MI50 set this, which must not let a Z100L pass for one.
    if re.fullmatch(r"\d{1,2}\.\d{1,2}\.\d{1,2}", override) and architecture != Z100L:
        architecture = _chip_name(*map(int, override.split(".")))
    device = ROOT / f"sys/class/drm/renderD{facts.get('drm_render_minor')}/device"
    chip = CHIPS.get(architecture)
    name = _read(device / "product_name") or (chip and chip.cards)
    memory = sum(
        _properties(bank).get("size_in_bytes", 0) for bank in node.glob("mem_banks/*")
    )
    unique, numa_node = facts.get("unique_id"), _read(device / "numa_node")
    return Card(
        index=index,
        name=name or _read(node / "name"),
        architecture=architecture,
        memory_bytes=memory or None,
        uuid=f"GPU-{unique:016x}" if unique else None,
        wave_size=facts.get("wave_front_size"),
        numa_node=int(numa_node) if numa_node.isdecimal() else None,
    )


def _chip_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}" if major else UNKNOWN_CHIP


def _may_open(path: Path) -> bool:
    return os.access(path, os.R_OK | os.W_OK)


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"(\w+) (\d+)", _read(folder / "properties"))
    return {name: int(value) for name, value in pairs}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
