"""Lend .venv the vendor's torch and its neighbours, with the standard library alone.

--system-site-packages would not do: an image's Python may itself be a venv, and may
have the vendor's own vLLM, which would hide ours.
"""

from __future__ import annotations

import os
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tools.base.cache import locked, remove
from tools.base.commands import announce
from tools.base.errors import BuildError


def vendor_packages_to_use() -> Path | None:
    # Python 3.9 runs this, and has no tomllib to read the table of hardware with.
    may_be_hip = (os.environ.get("LONGTAIL_TARGET") or "gfx").startswith("gfx")
    return find_vendor_packages() if may_be_hip else None


def find_vendor_packages() -> Path | None:
    """The folder that holds this interpreter's torch, if that is for ROCm or DTK."""
    spec = find_spec("torch")
    torch = Path((spec and spec.origin) or "").resolve().parent
    return torch.parent if (torch / "lib" / "libtorch_hip.so").exists() else None


def lend(packages: Path, venv: Path) -> None:
    """Put links to `packages` last on the path of `venv`. pip changes none of them."""
    version = sysconfig.get_python_version()
    site = venv / "lib" / f"python{version}" / "site-packages"
    if not site.exists():
        raise BuildError(
            f"{venv} was made by another Python than {sys.executable}, which has the "
            "vendor's torch. Delete it, and run the command again."
        )
    if packages == site.resolve():
        return
    links = venv / "vendor-packages"
    wanted = {
        entry.name: entry
        for entry in packages.iterdir()
        if "vllm" not in entry.name.lower()
    }
    with locked(links):
        if not links.exists():
            announce(f"Borrowing torch and the other packages of {packages}")
        links.mkdir(exist_ok=True)
        for link in links.iterdir():
            if not link.is_symlink() or link.readlink() != wanted.get(link.name):
                remove(link)
        for name, entry in wanted.items():
            if not (links / name).is_symlink():
                (links / name).symlink_to(entry)
        (site / "vendor-packages.pth").write_text(
            f"import site; site.addsitedir({str(links)!r})\n"
        )
