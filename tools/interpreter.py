"""Print the path of a Python that can build vLLM, fetching one if need be.

This module and what it imports run on Python 3.9, with the standard library alone.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.base import conda
from tools.base.commands import announce, run
from tools.base.errors import BuildError
from tools.base.failure_report import reporting
from tools.hip.vendor_packages import vendor_packages_to_use

_ROOT = Path(__file__).resolve().parent.parent
_RELEASES = ("3.11", "3.12", "3.13", "3.14")
_FETCHED = ("python", ("python=3.12",))
_FETCH = f"from tools.base import conda; conda.install(*{_FETCHED})"
# The extensions and Triton compile against Python.h.
_PROBE = f"""
import ensurepip, os, ssl, sys, sysconfig
assert sysconfig.get_python_version() in {_RELEASES}
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
"""


def choose_python() -> Path:
    if packages := vendor_packages_to_use():
        return _vendors_python(packages)
    candidates: list[Path | str] = [
        sys.executable,
        _ROOT / ".venv/bin/python",
        *filter(None, (shutil.which(f"python{release}") for release in _RELEASES)),
    ]
    return next((Path(path) for path in candidates if _suits(path)), None) or _fetch()


def _vendors_python(packages: Path) -> Path:
    """No other Python would do, since the vendor's torch is built for this one."""
    release = "{}.{}".format(*sys.version_info)
    if release not in _RELEASES:
        raise BuildError(
            f"the torch in {packages} is for Python {release}, and vLLM needs "
            f"{_RELEASES[0]} to {_RELEASES[-1]}. Use the vendor's image for such a "
            "Python (see docs/hygon.md or docs/amd.md), or name a Python that has the "
            "vendor's torch: make PYTHON=python3.12"
        )
    return Path(sys.executable)


def _suits(python: Path | str) -> bool:
    try:
        probe = subprocess.run([python, "-I", "-c", _PROBE], capture_output=True)
    except OSError:
        return False
    return probe.returncode == 0


def _fetch() -> Path:
    python = conda.prefix_of(*_FETCHED) / "bin" / "python"
    if python.exists():
        return python
    announce(
        f"This machine has no Python {_RELEASES[0]} to {_RELEASES[-1]} with its "
        "headers and venv, so one is fetched"
    )
    with tempfile.TemporaryDirectory() as folder:
        installer = Path(folder, "bin", "python")
        run(
            [sys.executable, "-m", "venv", folder],
            failure=f"{sys.executable} cannot create an environment (Debian and "
            "Ubuntu: apt install python3-venv).",
            quiet=True,
        )
        run(
            [installer, "-m", "pip", "install", "--only-binary=:all:", "py-rattler"],
            failure="pip could not install py-rattler, which fetches Python. Its "
            "message is above.",
            quiet=True,
        )
        run(
            [installer, "-c", _FETCH],
            failure="no Python could be fetched. Install 3.12 with its headers and "
            "venv, and name it: make PYTHON=python3.12",
            env={**os.environ, "PYTHONPATH": str(_ROOT)},
            quiet=True,
        )
    return python


if __name__ == "__main__":
    with reporting():
        print(choose_python())
