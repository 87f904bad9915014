"""AMD's and Hygon's driver, the cards that the environment selects, and the toolkit."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm.longtail.hardware import kfd
from vllm.longtail.hardware.table import CHIPS

from .facts import UNKNOWN_CHIP, Card, Driver, Selection

ROOT = Path("/")
NO_DEVICE = "/dev/kfd does not exist"
# The runtime applies the first, and numbers what is left for one of the others.
VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def read_driver() -> Driver:
    device = ROOT / "dev/kfd"
    if not device.exists():
        return Driver(vendor="AMD", error=NO_DEVICE)
    topology = kfd.read_gpus(ROOT)
    gpus = topology or []
    closed = [gpu.render_node for gpu in gpus if not kfd.may_open(gpu.render_node)]
    denied = (p for p in [device, *closed] if p.exists() and not kfd.may_open(p))
    vendor = "Hygon" if any(gpu.vendor == "Hygon" for gpu in gpus) else "AMD"
    error = None
    if topology is None:
        error = "its topology in /sys/class/kfd"
    elif closed:
        error = "the cards' render nodes in /dev/dri"
    return Driver(
        vendor=vendor,
        version=kfd.driver_version(vendor, ROOT),
        error=error,
        cards=tuple(_card(index, gpu) for index, gpu in enumerate(gpus)),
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
            text = kfd.read_file(root / ".info" / name)
            if release := re.search(r"\d+(\.\d+)+", text):
                return f"{product} {release[0]}"
    return None


def _card(index: int, gpu: kfd.Gpu) -> Card:
    architecture = gpu.architecture or UNKNOWN_CHIP
    chip = CHIPS.get(architecture)
    return Card(
        index=index,
        name=gpu.product_name or (chip.cards if chip else gpu.node_name),
        architecture=architecture,
        memory_bytes=gpu.memory_bytes,
        uuid=gpu.uuid,
        wave_size=gpu.wave_size,
        numa_node=gpu.numa_node,
    )
