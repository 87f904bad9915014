"""Install packages into an environment, with the standard library alone."""

import json
from collections.abc import Sequence
from pathlib import Path

from tools.base.cache import locked
from tools.base.commands import announce, run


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
