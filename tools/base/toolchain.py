"""The host tools that every compiled target needs."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from tools.base import conda, portable_gcc
from tools.base.cache import link
from tools.base.commands import announce, require
from tools.base.errors import BuildError

_GIB_PER_JOB = 3
_CXX20_PROBE = "#include <omp.h>\n#include <span>\nstd::span<int> probe;\n"
# What Triton, torch.compile and the wheel checks look for on PATH.
_PROGRAMS = ("cc", "gcc", "c++", "g++", "c++filt", "objdump", "readelf")


def cxx_compiler() -> str:
    """CXX, or else the compiler whose libraries load on other machines too."""
    return _named_compiler() or _portable_compiler()


def system_cxx_compiler() -> str:
    """CXX, or else the machine's own, which a vendor's torch and toolkit expect."""
    return _named_compiler() or _default_compiler() or str(portable_gcc.install().cxx)


def cxx_compiler_for(arch: str) -> str:
    return system_cxx_compiler() if arch == "gcn" else cxx_compiler()


def _named_compiler() -> str | None:
    return require(os.environ["CXX"], "g++") if os.environ.get("CXX") else None


def _default_compiler() -> str | None:
    path = shutil.which("c++")
    return path if path and _compiles_cxx20(path) else None


@cache
def _portable_compiler() -> str:
    try:
        return str(portable_gcc.install().cxx)
    except BuildError as error:
        if not (compiler := _default_compiler()):
            raise
        print(
            f"{str(error).removeprefix('error: ')}\nGoing on with {compiler}, so the "
            "result may not load on systems older than this one.",
            file=sys.stderr,
        )
        return compiler


def _compiles_cxx20(compiler: str) -> bool:
    probe = [compiler, "-std=c++20", "-fopenmp", "-fsyntax-only", "-x", "c++", "-"]
    result = subprocess.run(probe, input=_CXX20_PROBE.encode(), capture_output=True)
    return result.returncode == 0


def link_missing_programs(folder: Path) -> None:
    """Put in `folder` the compilers and binutils that the machine lacks."""
    path = os.pathsep.join([str(folder), *os.get_exec_path()])
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=path)]:
        programs = portable_gcc.install().programs
        announce(f"Linking {', '.join(missing)} into {folder}")
        for name in missing:
            link(folder / name, programs / name)


def check_host_tools(compiler: str) -> None:
    """Fail now, with the remedy, instead of minutes into a compile."""
    if not _compiles_cxx20(compiler):
        raise BuildError(
            f"{compiler} cannot compile C++20 with OpenMP. Unset CXX to have a "
            "compiler fetched, or name g++ 12 or newer in it (such as CXX=g++-12)."
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        raise BuildError(
            f"{header} is missing. Install Python's headers (Debian and Ubuntu: apt "
            f"install python{sysconfig.get_python_version()}-dev)."
        )


def find_ccache() -> str | None:
    """Return the system's ccache or the cache's. A build works without one."""
    if path := shutil.which("ccache"):
        return path
    try:
        return str(conda.install("ccache", ["ccache=4"]) / "bin" / "ccache")
    except BuildError:
        print("No ccache could be had, so objects are not cached.", file=sys.stderr)
        return None


def job_count() -> int:
    """Upstream's MAX_JOBS, or as many compilers as the cores and memory allow."""
    if given := os.environ.get("MAX_JOBS"):
        if not given.isdecimal() or int(given) < 1:
            raise BuildError(
                f"MAX_JOBS is {given!r}. Set it to 1 or more, or unset it."
            )
        return int(given)
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    return max(1, min(len(os.sched_getaffinity(0)), gib // _GIB_PER_JOB))
