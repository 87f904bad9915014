"""Find a CUDA toolkit that can compile for sm70, or install one into the cache.

`python -m tools.sm70.toolkit` prints the toolkit that a build would use, and
`python -m tools.sm70.toolkit install` fetches CUDA 12.6 from conda-forge.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tools.base import conda
from tools.base.errors import BuildError, first_error
from tools.base.failure_report import reporting
from tools.base.toolchain import cxx_compiler

# Upstream's kernels do bf16 arithmetic, which CUDA emulates on Volta from 12.2 on.
OLDEST = (12, 2)
FIRST_WITHOUT_VOLTA = (13, 0)

_PROBE = """
#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cmath>
static_assert(__cplusplus >= 202002L);
"""
_SYSTEM_FOLDER = Path("/usr/local")
_PREFIX_NAME = "cuda"
_PACKAGES = (
    "cuda-version=12.6",
    "cuda-nvcc-tools",
    "cuda-nvcc-impl",
    "cuda-cudart-dev",
    "cuda-cuobjdump",
    "cuda-nvdisasm",
    "cuda-nvrtc-dev",
    "libcublas-dev",
    "cuda-driver-dev",
)


@dataclass(frozen=True)
class Toolkit:
    root: Path
    nvcc: Path
    cuobjdump: Path
    version: tuple[int, int]

    def command(self) -> list[str]:
        """nvcc, with the host compiler that it has accepted."""
        return [str(self.nvcc), "-ccbin", cxx_compiler()]

    def library(self, name: str) -> Path:
        """Find a file such as "stubs/libcuda.so", whichever layout this toolkit has."""
        for folder in ("lib64", "targets/*/lib", "lib", "lib/*-linux-gnu"):
            for path in self.root.glob(f"{folder}/{name}"):
                return path
        raise BuildError(
            f"the CUDA toolkit in {self.root} has no {name}. Install its cuBLAS, "
            "runtime and driver development packages, or set CUDA_HOME to another."
        )


def find_toolkit() -> Toolkit:
    """Return the first toolkit that can target sm70: the user's, then the cache's."""
    toolkit, rejected = _search()
    if toolkit:
        return toolkit
    raise BuildError(
        f"the sm70 target needs a CUDA 12 toolkit ({_dotted(OLDEST)} or newer), and "
        f"none will do.{rejected}\n{_remedy()}"
    )


def provide_toolkit() -> Toolkit:
    """Return a toolkit that can target sm70, fetching one if the machine has none."""
    toolkit, rejected = _search()
    if toolkit:
        return toolkit
    if not conda.prefix_of(_PREFIX_NAME, _PACKAGES).exists():
        print(f"This machine has no CUDA toolkit for sm70.{rejected}", file=sys.stderr)
        install()
    return find_toolkit()


def cmake_arguments(nvcc: Path) -> list[str]:
    return [
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        f"-DCMAKE_CUDA_HOST_COMPILER={cxx_compiler()}",
    ]


def install() -> Path:
    """Put CUDA 12.6 in the cache, unless it is there, and return its root."""
    return conda.install(_PREFIX_NAME, _PACKAGES)


def _remedy() -> str:
    if os.environ.get("CXX"):
        return "Unset CXX: the build then fetches a compiler that CUDA 12 accepts."
    return (
        "Set CUDA_HOME to one, or run `make cuda-toolkit` in a checkout: it installs "
        "CUDA 12.6 into the build cache, and needs no root."
    )


def _search() -> tuple[Toolkit | None, str]:
    """Return the first toolkit that will do, and a line for each one before it."""
    rejected = ""
    for nvcc in dict.fromkeys(path.resolve() for path in _candidates()):
        found = _inspect(nvcc)
        if isinstance(found, Toolkit):
            return found, rejected
        rejected += f"\n  {nvcc} {found}"
    return None, rejected


def _candidates() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if root := os.environ.get(variable):
            yield Path(root, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    yield from _SYSTEM_FOLDER.glob("cuda/bin/nvcc")
    yield from sorted(_SYSTEM_FOLDER.glob("cuda-*/bin/nvcc"), reverse=True)
    yield from conda.prefix_of(_PREFIX_NAME, _PACKAGES).glob("bin/nvcc")


def _inspect(nvcc: Path) -> Toolkit | str:
    """Return the toolkit that `nvcc` belongs to, or why it will not do."""
    try:
        banner = subprocess.run(
            [nvcc, "--version"], capture_output=True, text=True, errors="replace"
        ).stdout
    except OSError as error:
        return f"cannot be run: {error.strerror}"
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if not release:
        return "does not report a CUDA release"
    version = (int(release[1]), int(release[2]))
    if version >= FIRST_WITHOUT_VOLTA:
        return f"is CUDA {_dotted(version)}, which cannot compile for sm70"
    if version < OLDEST:
        return f"is CUDA {_dotted(version)}, which is too old"
    for tool in ("cuobjdump", "nvdisasm"):
        if not nvcc.with_name(tool).exists():
            return f"has no {tool} beside it"
    compiler = cxx_compiler()
    if fault := _compile_fault(nvcc, compiler):
        return f"cannot compile C++20 for sm70 with {compiler}: {fault}"
    return Toolkit(nvcc.parent.parent, nvcc, nvcc.with_name("cuobjdump"), version)


@cache
def _compile_fault(nvcc: Path, compiler: str) -> str:
    """The first error, such as a gcc or a glibc that is too new for this nvcc."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text(_PROBE)
        probe = subprocess.run(
            [nvcc, "-ccbin", compiler, "-std=c++20", "-arch=sm_70", "-c", "probe.cu"],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
        )
    return first_error(probe.stderr + probe.stdout)[0] if probe.returncode else ""


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.sm70.toolkit")
    parser.add_argument(
        "action",
        nargs="?",
        choices=["show", "install"],
        default="show",
        help="install: first fetch CUDA 12.6 into the cache, if no toolkit will do",
    )
    fetch = parser.parse_args().action == "install"
    toolkit = provide_toolkit() if fetch else find_toolkit()
    print(f"CUDA {_dotted(toolkit.version)} in {toolkit.root}")


if __name__ == "__main__":
    with reporting():
        main()
