"""The cuda target: upstream's own binaries and requirements, under our Python."""

import zipfile
from pathlib import Path

from tools.base.cache import create_once
from tools.base.checkout import Checkout
from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.base.git import Git
from tools.base.requirement_files import read_requirements
from tools.upstream import history
from tools.upstream.fetch import fetch_wheel


def requirements(upstream_dir: Path) -> list[str]:
    """Return the wheel's whole Requires-Dist, extras aside."""
    return [
        str(requirement)
        for name in ("common.txt", "cuda.txt")
        for requirement in read_requirements(upstream_dir / "requirements" / name)
    ]


def unpack_binaries(checkout: Checkout, folder: Path) -> Path:
    """Unpack what upstream's build adds to its sources, and return the tree's root.

    That is its extensions, and the Python and headers that it vendors from other
    projects.
    """
    pin = checkout.pin
    wheel = fetch_wheel(pin)

    def unpack(partial: Path) -> None:
        announce(f"Unpacking the binaries of {wheel.name}")
        listing = ("ls-tree", "-r", "-z", "--name-only", history.BASE, "vllm")
        sources = set(Git(checkout.staged)(*listing).split("\0"))
        with zipfile.ZipFile(wheel) as archive:
            if f"vllm-{pin.version}.dist-info/METADATA" not in archive.namelist():
                raise BuildError(
                    f"upstream.toml pins vLLM {pin.version}, but its [wheel] is "
                    f"{wheel.name}, of another release. Pin the wheel of {pin.version}."
                )
            for member in archive.infolist():
                name = member.filename
                if name.startswith("vllm/") and name not in sources:
                    path = Path(archive.extract(member, partial))
                    if member.external_attr >> 16 & 0o100:
                        path.chmod(0o755)

    # The cache names the wheel's folder by its hash.
    return create_once(folder / f"{pin.version}-{wheel.parent.name[:12]}", unpack)
