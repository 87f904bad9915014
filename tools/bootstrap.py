"""Create .venv with the build's own requirements. Needs only the standard library."""

import json
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

from tools.base.cache import locked
from tools.base.checkout import Checkout
from tools.base.commands import announce, run
from tools.base.failure_report import reporting
from tools.hip.vendor_packages import lend
from tools.interpreter import vendor_packages_to_use


def pip_install(
    venv: Path,
    what: str,
    arguments: Sequence[str],
    inputs: object = None,
    advice: str = "",
) -> None:
    """Run `pip install`, unless it has succeeded with these arguments and inputs.

    It also runs again once a package that was there after it has gone or changed.
    """
    stamp = venv / "longtail-stamps" / what.replace(" ", "-")
    request = json.dumps([arguments, inputs])
    with locked(stamp.parent):
        recorded = stamp.read_text().splitlines() if stamp.exists() else []
        if recorded[:1] == [request] and set(recorded[1:]) <= _installed(venv):
            return
        announce(f"Installing {what} into {venv}")
        stamp.parent.mkdir(exist_ok=True)
        stamp.unlink(missing_ok=True)
        run(
            [venv / "bin" / "python", "-m", "pip", "install", *arguments],
            failure=f"pip could not install {what}. Its message is above.{advice}",
        )
        stamp.write_text("\n".join([request, *sorted(_installed(venv))]))


def _installed(venv: Path) -> set[str]:
    return {path.name for path in venv.glob("lib/python*/site-packages/*.dist-info")}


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
