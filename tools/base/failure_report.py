"""Leave one file that says enough about a failed build to be attached to a report."""

from __future__ import annotations

import os
import platform
import re
import shlex
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path

from tools.base.errors import BuildError, CommandError, first_error
from tools.base.network import without_credentials

_ROOT = Path(__file__).resolve().parents[2]
_ERROR_LINES = 40
_LINE_WIDTH = 4000  # above a compile command's
_PACKAGES = ("torch", "triton", "numpy", "pip", "cmake", "py-rattler")
# Only these are shown, since any other variable may hold a secret.
_SETTINGS = (
    *("LONGTAIL_TARGET", "MAX_JOBS", "CXX", "CXXFLAGS", "LDFLAGS"),
    *("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIP_PATH", "DTKROOT"),
)
_COMPILERS = ("c++", "nvcc", "hipcc")
_SECRET_NAME = re.compile("TOKEN|PASSW|SECRET|KEY|CREDENTIAL", re.IGNORECASE)


@contextmanager
def reporting(report: Path = _ROOT / "build" / "failure-report.txt") -> Iterator[None]:
    """If the block fails, write the report and name it in the error."""
    try:
        yield
    except (BuildError, Exception) as error:
        hint = f"To report this, attach {report}"
        # A read-only checkout or a full disk must not hide the error itself.
        with suppress(OSError):
            if hint not in str(error):
                report.parent.mkdir(exist_ok=True)
                report.write_text(redact(_describe(error), os.environ), "utf-8")
                if isinstance(error, BuildError):
                    error.code = f"{error.code}\n{hint}"
                    error.args = (error.code,)
                else:
                    print(hint, file=sys.stderr)
        raise


def redact(text: str, environment: Mapping[str, str]) -> str:
    for name, value in environment.items():
        if _SECRET_NAME.search(name) and len(value) >= 6:
            text = text.replace(value, "***")
    return without_credentials(text)


def _describe(error: BaseException) -> str:
    failed = error if isinstance(error, CommandError) else None
    sections = {
        "Failure": str(error) if isinstance(error, BuildError) else _trace(error),
        "Versions": "\n".join(_versions(failed.commands if failed else [])),
        "Settings": "\n".join(
            f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ
        ),
        "Commands": "\n".join(
            map(shlex.join, [sys.argv, *(failed.commands if failed else [])])
        ),
        "First error": _excerpt(failed.output) if failed else "",
    }
    return "".join(
        f"## {title}\n{body}\n\n" for title, body in sections.items() if body
    )


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def _excerpt(output: str) -> str:
    lines = first_error(output)
    # Ninja names the file and gives the compiler's command line before the error.
    step = re.search(r"^FAILED: .*\n.*", output, re.MULTILINE)
    lines = [*(step[0].splitlines() if step else []), *lines[:_ERROR_LINES]]
    return "\n".join(line[:_LINE_WIDTH] for line in lines)


def _versions(commands: Sequence[Sequence[str]]) -> Iterator[str]:
    yield f"date: {datetime.now().astimezone():%Y-%m-%d %H:%M %z}"
    yield f"commit: {_ask('git', '-C', _ROOT, 'describe', '--always', '--dirty')}"
    yield f"upstream: {_field(_ROOT / 'upstream.toml', 'version')}"
    yield f"system: {_field(Path('/etc/os-release'), 'PRETTY_NAME')}"
    yield f"platform: {platform.platform()}"
    yield f"python: {platform.python_version()} ({sys.executable})"
    for name in _PACKAGES:
        for found in distributions(name=name):
            yield f"{name}: {found.version}"
    named = [
        match[1]
        for command in commands
        for word in command
        if (match := re.fullmatch(r"-D\w+(?:COMPILER|CLANG)=(.+)", word))
    ]
    for compiler in dict.fromkeys([*named, *_COMPILERS]):
        yield f"{compiler}: {_ask(compiler, '--version')}"


def _field(file: Path, name: str) -> str:
    text = file.read_text(errors="replace") if file.exists() else ""
    found = re.search(rf'^{name} ?= ?"(.*)"', text, re.MULTILINE)
    return found[1] if found else "unknown"


def _ask(*command: str | Path) -> str:
    """The lines of a program's answer that hold a version, or else its first."""
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=20
        )
    except (OSError, subprocess.TimeoutExpired):
        return "none"
    lines = answer.stdout.splitlines() or ["unknown"]
    return "; ".join(line for line in lines if re.search(r"\d\.\d", line)) or lines[0]
