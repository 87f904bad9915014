"""Read AMD's and Hygon's cards from their kernel driver's files, without starting HIP.

Both drivers publish the same topology. amdsmi and hy-smi are not asked: an image may
have neither.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from .table import UNSUPPORTED_CHIPS

DRIVER_MODULES = {"AMD": ("amdgpu",), "Hygon": ("hycu", "hydcu")}
_HYGON_VENDOR = 0x1D94
_INTEGRATED = re.compile(r"gfx(90[29c]|103[3567]|1103|115.)")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    vendor: str
    # As HIP compiles for it, such as gfx906. None if the driver is too old to say.
    architecture: str | None
    is_integrated: bool
    product_name: str
    node_name: str
    render_node: Path
    memory_bytes: int | None
    uuid: str | None
    wave_size: int | None
    numa_node: int | None


def read_gpus(root: Path = Path("/")) -> list[Gpu] | None:
    """In the order in which HIP numbers them, or None if there is no topology."""
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    # The node of a card that a container was not given cannot be read.
    found = {n: _properties(n) for n in sorted(nodes, key=lambda n: int(n.name))}
    if not any(found.values()):
        return None
    gpus = [
        _gpu(root, n, facts) for n, facts in found.items() if facts.get("simd_count")
    ]
    # HIP passes over a card whose render node it cannot open. With none that opens,
    # the cards may only be withheld from this user or container, so all are listed.
    return [gpu for gpu in gpus if may_open(gpu.render_node)] or gpus


def driver_version(vendor: str, root: Path = Path("/")) -> str | None:
    files = (root / "sys/module" / name / "version" for name in DRIVER_MODULES[vendor])
    return next(filter(None, map(read_file, files)), None)


def may_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def is_integrated(architecture: str) -> bool:
    """Whether it is the graphics of an AMD processor, which is no accelerator."""
    return bool(_INTEGRATED.fullmatch(architecture))


def read_file(path: Path) -> str:
    """Empty if the file is absent or may not be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _gpu(root: Path, node: Path, facts: dict[str, int]) -> Gpu:
    major, rest = divmod(facts.get("gfx_target_version", 0), 10000)
    chip = _chip_name(major, *divmod(rest, 100))
    render_node = f"renderD{facts.get('drm_render_minor')}"
    device = root / "sys/class/drm" / render_node / "device"
    memory = sum(
        _properties(bank).get("size_in_bytes", 0) for bank in node.glob("mem_banks/*")
    )
    unique, numa_node = facts.get("unique_id"), read_file(device / "numa_node")
    return Gpu(
        vendor="Hygon" if facts.get("vendor_id") == _HYGON_VENDOR else "AMD",
        architecture=_overridden(chip),
        is_integrated=is_integrated(chip or ""),
        product_name=read_file(device / "product_name"),
        node_name=read_file(node / "name"),
        render_node=root / "dev/dri" / render_node,
        memory_bytes=memory or None,
        uuid=f"GPU-{unique:016x}" if unique else None,
        wave_size=facts.get("wave_front_size"),
        numa_node=int(numa_node) if numa_node.isdecimal() else None,
    )


def _overridden(chip: str | None) -> str | None:
    override = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "")
    is_valid = re.fullmatch(r"\d{1,2}\.\d{1,2}\.\d{1,2}", override)
    # Images for the MI50 set this, which must not let a faulty chip pass for one.
    if is_valid and chip not in UNSUPPORTED_CHIPS:
        return _chip_name(*map(int, override.split(".")))
    return chip


def _chip_name(major: int, minor: int, stepping: int) -> str | None:
    return f"gfx{major}{minor:x}{stepping:x}" if major else None


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"(\w+) (\d+)", read_file(folder / "properties"))
    return {name: int(value) for name, value in pairs}
