"""Compile and link a small library as our kernels are, and explain a failure."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_SOURCE = Path(__file__).with_name("probe_compiler.hip")
_CSRC = Path(__file__).parents[2] / "csrc"
_SECONDS_FOR_A_STEP = 300
_NO_LIBSTDCXX = r"'(span|cmath|cstdlib|new)'|<cmath>|-lstdc\+\+"
_REMEDIES = {
    _NO_LIBSTDCXX: "Install g++ 11 or newer, for its headers and its library",
    r"error while loading shared libraries": (
        "Load the toolkit's settings first; for DTK, `source /opt/dtk/env.sh`"
    ),
    r"invalid target ID|unsupported HIP gpu architecture": (
        "This release does not know the chip. Check TARGET, or take a newer one"
    ),
    r"cannot find ROCm device library": "Install the toolkit's device libraries",
    r"__builtin_|Cannot select|invalid instruction": (
        "Our kernels need this of the compiler. Please report it"
    ),
}


def first_error(compiler: Sequence[str], flags: Sequence[str], runtime: Path) -> str:
    """Nothing, if `compiler` builds HIP with `flags` and links it to `runtime`."""
    options = ["-std=gnu++20", "-O3", "-fPIC", f"-I{_CSRC}"]
    steps = (
        [*flags, *options, "-c", str(_SOURCE), "-o", "probe.o"],
        ["-shared", "-Wl,--no-undefined", "probe.o", "-lstdc++", str(runtime)],
    )
    with tempfile.TemporaryDirectory() as folder:
        errors = (_run([*compiler, *arguments], folder) for arguments in steps)
        return next(filter(None, errors), "")


def lacks_libstdcxx(error: str) -> bool:
    return re.search(_NO_LIBSTDCXX, error) is not None


def explain(error: str) -> str:
    remedies = (text for sign, text in _REMEDIES.items() if re.search(sign, error))
    return f"{error}\n    {remedy}." if (remedy := next(remedies, None)) else error


def _run(command: Sequence[str], folder: str) -> str:
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_FOR_A_STEP,
        )
    except OSError as error:
        return f"its compiler cannot be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"its compiler took over {_SECONDS_FOR_A_STEP} seconds on a small file"
    if not result.returncode:
        return ""
    lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
    # GNU ld gives the cause on a line without the word "error".
    causes = (s for s in lines if re.search("error|cannot find|undefined ref", s, re.I))
    return next(causes, lines[0]).strip()
