"""Create .venv with the build's own requirements. Needs only the standard library."""

import sys
import tomllib

from tools.base.checkout import Checkout
from tools.base.commands import announce, run
from tools.base.failure_report import reporting
from tools.base.pip import pip_install
from tools.hip.vendor_packages import lend, vendor_packages_to_use


def main() -> None:
    root = Checkout().root
    venv = root / ".venv"
    # pip arrives last, so without it the environment's creation was interrupted.
    if not (venv / "bin" / "pip").exists():
        announce(f"Creating {venv}")
        run(
            [sys.executable, "-m", "venv", venv],
            failure=f"cannot create {venv} (Debian and Ubuntu: apt install "
            "python3-venv).",
        )
    project = tomllib.loads((root / "pyproject.toml").read_text())
    pip_install(venv, "build tools", project["build-system"]["requires"])
    # Only now, so that the build's programs are the environment's own.
    if packages := vendor_packages_to_use():
        lend(packages, venv)


if __name__ == "__main__":
    with reporting():
        main()
