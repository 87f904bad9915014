"""Run other programs and tell the user what is happening."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.base.errors import BuildError, CommandError


def announce(step: str) -> None:
    print(f"==> {step}", file=sys.stderr, flush=True)


def require(program: str, package: str) -> str:
    """Return the path of `program`, or name the Debian `package` that has it."""
    path = shutil.which(program)
    if path is None:
        raise BuildError(
            f"the build needs {program}, which is not on PATH. Install it "
            f"(Debian and Ubuntu: apt install {package})."
        )
    return path


def run(
    command: Sequence[str | Path],
    *,
    failure: str,
    env: Mapping[str, str] | None = None,
    quiet: bool = False,
    errors_on_stdout: bool = False,
) -> None:
    """Run `command`, and keep its errors for the failure report.

    If `quiet`, its output is shown only when it fails. Standard output otherwise
    stays with the terminal, where pip draws its progress, unless the errors are in it.
    """
    merged = quiet or errors_on_stdout
    words = [str(word) for word in command]
    lines = []
    with subprocess.Popen(
        words,
        env=env,
        stdout=subprocess.PIPE if merged else None,
        stderr=subprocess.STDOUT if merged else subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or process.stderr or ():
            lines.append(line)
            if not quiet:
                print(line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        output = "".join(lines)
        if quiet:
            print(output, file=sys.stderr)
        raise CommandError(failure, words, output)
