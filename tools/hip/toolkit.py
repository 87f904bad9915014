"""Find a HIP toolkit: ROCm, Hygon's DTK, or else the cache's cross compiler.

`python -m tools.hip.toolkit` prints the toolkit that a build would use, and
`python -m tools.hip.toolkit install` fetches the cross compiler from conda-forge.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tools.base import conda, portable_gcc, toolchain
from tools.base.errors import BuildError
from tools.base.hardware import table
from tools.hip import probe

ROCM, DTK, CROSS = "ROCm", "DTK", "cross compiler for HIP"
_HIP_CHIPS = [chip for chip in table.CHIPS.values() if chip.toolkit.is_hip]
ROCM_TARGETS = tuple(chip.name for chip in _HIP_CHIPS if not chip.toolkit.is_dtk)
# Upstream asks for ROCm 6.3. Hygon builds torch 2.11 for no earlier DTK.
_OLDEST = {ROCM: (6, 3), DTK: (26, 4)}

_SYSTEM_FOLDER = Path("/opt")
_CROSS_PACKAGES = (
    "clang-22=22.1",
    "clang-tools=22.1",
    "lld=22.1",
    "llvm-tools=22.1",
    "hip-runtime-amd=6.3",
    "rocm-device-libs=6.4",
)
# As hipcc does. A lambda left as a call would keep its registers in scratch memory.
_INLINE_ALL = (
    "-mllvm=-amdgpu-early-inline-all=true",
    "-mllvm=-amdgpu-function-calls=false",
)


@dataclass(frozen=True)
class Toolkit:
    kind: str  # ROCM, DTK or CROSS
    release: tuple[int, int]  # of that product
    root: Path
    compiler: Path
    headers: Path  # holds hip/hip_runtime.h
    runtime: Path  # libamdhip64.so
    device_libraries: Path | None = None  # None where the compiler finds its own
    host_flags: tuple[str, ...] = ()  # for every compile and link: which gcc to use

    def __str__(self) -> str:
        return f"{self.kind} {_dotted(self.kind, self.release)} in {self.root}"

    @property
    def hip_version(self) -> tuple[int, int]:
        return _hip_version(self.headers) or (0, 0)

    def tool(self, name: str) -> Path:
        """One of LLVM's programs, such as llvm-objdump."""
        if not (path := self.compiler.with_name(name)).exists():
            raise BuildError(f"{self} has no {path}. Install its LLVM tools.")
        return path

    def flags(self, targets: Sequence[str]) -> list[str]:
        """What makes the compiler build a source as HIP, for these chips."""
        return [
            "-xhip",
            *(f"--offload-arch={target}" for target in targets),
            f"--rocm-path={self.root}",
            f"-isystem{self.headers}",
            "-fno-gpu-rdc",
            # DTK's default is 256, and a larger launch then gives garbage.
            "--gpu-max-threads-per-block=1024",
            *self.own_hip_flags,
        ]

    @property
    def own_hip_flags(self) -> list[str]:
        """What a vendor's compiler knows without being told."""
        flags = []
        if self.device_libraries:
            flags.append(f"--rocm-device-lib-path={self.device_libraries}")
        if self.kind == CROSS:
            flags.append("--hip-version={}.{}".format(*self.hip_version))
            # Headers before ROCm 7 need this macro, which clang no longer defines.
            flags.append("-D__AMDGCN_WAVEFRONT_SIZE=64")
        return flags

    def cmake_arguments(self, targets: Sequence[str]) -> list[str]:
        """What csrc/arch/gcn/hip.cmake and cmake/hip.cmake read."""
        chips = [c for c in _HIP_CHIPS if c.name in targets and c.matrix_instruction]
        instruction = chips[0].matrix_instruction if chips else ""
        matrix_flags = self.flags([chip.name for chip in chips])
        return [
            f"-DCMAKE_CXX_COMPILER={self.compiler}",
            f"-DCMAKE_CXX_FLAGS_INIT={shlex.join(self.host_flags)}",
            f"-DLONGTAIL_HIP_FLAGS={';'.join(self.flags(targets))}",
            f"-DLONGTAIL_HIP_MATRIX_INSTRUCTION={instruction}",
            f"-DLONGTAIL_HIP_MATRIX_FLAGS={';'.join(matrix_flags)}",
            f"-DLONGTAIL_HIP_INLINE_ALL={';'.join(_INLINE_ALL)}",
            f"-DLONGTAIL_HIP_HEADERS={self.headers}",
            f"-DLONGTAIL_HIP_RUNTIME={self.runtime}",
        ]


def find_toolkit(targets: Sequence[str] = ROCM_TARGETS[:1]) -> Toolkit:
    """Return the first toolkit that compiles for `targets`: the user's, then ours."""
    rejected = []
    for root, found in _candidates():
        tried = found if isinstance(found, str) else _try(found, tuple(targets))
        if isinstance(tried, Toolkit):
            return tried
        rejected.append(f"\n  {root} {tried}")
    if _needs_dtk(targets):
        needed = f"Hygon's {oldest(DTK)}"
        remedy = "Build in Hygon's torch image for that DTK, or set ROCM_PATH to one."
    else:
        needed = oldest(ROCM)
        remedy = (
            "Install its HIP development packages, or set ROCM_PATH to them. For a "
            "compile check alone, `make hip-toolkit` fetches a cross compiler."
        )
    raise BuildError(
        f"{', '.join(targets)} needs {needed} or newer, and none that works was found."
        f"{''.join(rejected)}\n{remedy}"
    )


def oldest(kind: str) -> str:
    """The first release that will do, such as "ROCm 6.3"."""
    return f"{kind} {_dotted(kind, _OLDEST[kind])}"


def install() -> Path:
    """Put the cross compiler in the cache, unless it is there, and return its root."""
    return conda.install("hip", _CROSS_PACKAGES)


def _candidates() -> Iterator[tuple[Path, Toolkit | str]]:
    roots = [
        Path(named) for name in ("ROCM_PATH", "ROCM_HOME") if (named := os.getenv(name))
    ]
    roots += _installed_by_pip()
    if hipcc := shutil.which("hipcc"):
        # DTK keeps it in hip/bin.
        folder = Path(hipcc).resolve().parents[1]
        roots.append(folder.parent if folder.name == "hip" else folder)
    for name in ("dtk", "rocm"):
        roots += _SYSTEM_FOLDER.glob(name)
        roots += sorted(_SYSTEM_FOLDER.glob(f"{name}-*"), key=_numbers, reverse=True)
    for root in dict.fromkeys(path.resolve() for path in roots):
        yield root, _inspect(root)
    if (cached := conda.prefix_of("hip", _CROSS_PACKAGES)).exists():
        yield cached, cross_toolkit(cached)


def _installed_by_pip() -> list[Path]:
    """AMD's wheels of ROCm. Their program unpacks the headers on its first run."""
    if not find_spec("rocm_sdk"):
        return []
    # Not its script, which is beside the vendor's Python and need not be on PATH.
    command = [sys.executable, "-m", "rocm_sdk", "path", "--root"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    return [Path(line) for line in printed.splitlines()[-1:]]


def _inspect(root: Path) -> Toolkit | str:
    """Return the toolkit that is installed in `root`, or what it lacks."""
    found = []
    for places in (
        ("llvm/bin/clang++", "lib/llvm/bin/clang++"),
        ("include/hip/hip_version.h", "hip/include/hip/hip_version.h"),
        ("lib/libamdhip64.so", "hip/lib/libamdhip64.so", "lib64/libamdhip64.so"),
    ):
        if not (paths := [root / name for name in places if (root / name).exists()]):
            return f"has no {places[0]}"
        found.append(paths[0])
    compiler, headers, runtime = found[0], found[1].parents[1], found[2]
    dtk_file = root / ".info" / "rocm_version"
    if dtk_file.exists():
        kind, numbers = DTK, _numbers(dtk_file.read_text(errors="replace"))
    else:
        kind, numbers = ROCM, _hip_version(headers) or ()
    if len(numbers) < 2:
        return f"does not say which {kind} release it is"
    release = (numbers[0], numbers[1])
    if release < _OLDEST[kind]:
        return f"is {kind} {_dotted(kind, release)}, which is too old"
    return Toolkit(kind, release, root, compiler, headers, runtime)


def cross_toolkit(prefix: Path) -> Toolkit | str:
    # conda-forge's packages lack HIP's headers. Triton's are pinned along with torch.
    triton = find_spec("triton")
    headers = Path((triton and triton.origin) or "").parent / "backends/amd/include"
    if not (version := _hip_version(headers)):
        return "takes HIP's headers from Triton, which is not installed (`make dev`)"
    return Toolkit(
        CROSS,
        version,
        prefix,
        compiler=prefix / "bin" / "clang++-22",
        headers=headers,
        runtime=prefix / "lib" / "libamdhip64.so",
        device_libraries=prefix / "lib" / "amdgcn" / "bitcode",
        host_flags=_portable_host_flags(),
    )


def _portable_host_flags() -> tuple[str, ...]:
    """The machine may have no gcc, and clang has no C++ library of its own."""
    gcc = portable_gcc.install()
    return (
        _use_gcc(str(gcc.cxx)),
        f"--sysroot={gcc.sysroot}",
        # For Debian's Python.h, as in tools/base/portable_gcc.py.
        f"-idirafter{gcc.programs.parent / 'include'}",
        f"-ffile-prefix-map={gcc.prefix}/=",
        "-fuse-ld=lld",
        "-Wno-unused-command-line-argument",
    )


def _use_gcc(gcc: str) -> str:
    libgcc = subprocess.check_output([gcc, "-print-libgcc-file-name"], text=True)
    return f"--gcc-install-dir={Path(libgcc.strip()).resolve().parent}"


@cache
def _try(toolkit: Toolkit, targets: tuple[str, ...]) -> Toolkit | str:
    """Return `toolkit` as it works for `targets`, or why it does not."""
    if _needs_dtk(targets) and toolkit.kind != DTK:
        return "is not DTK, whose compiler alone knows Hygon's chips"
    fault = _probe(toolkit, targets)
    if probe.lacks_libstdcxx(fault) and not toolkit.host_flags:
        # clang takes the newest gcc. Ubuntu 22.04 often has one without its C++ part.
        gcc = _use_gcc(toolchain.system_cxx_compiler())
        if not _probe(mended := replace(toolkit, host_flags=(gcc,)), targets):
            return mended
    return (
        f"fails for {', '.join(targets)}: {probe.explain(fault)}" if fault else toolkit
    )


def _probe(toolkit: Toolkit, targets: Sequence[str]) -> str:
    compiler = [str(toolkit.compiler), *toolkit.host_flags]
    flags = [*toolkit.flags(targets), *_INLINE_ALL]
    return probe.first_error(compiler, flags, toolkit.runtime)


def _needs_dtk(targets: Sequence[str]) -> bool:
    return any(chip.toolkit.is_dtk for chip in _HIP_CHIPS if chip.name in targets)


def _hip_version(headers: Path) -> tuple[int, int] | None:
    path = headers / "hip" / "hip_version.h"
    text = path.read_text(errors="replace") if path.exists() else ""
    found = re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) +(\d+)", text)
    return (int(found[0]), int(found[1])) if len(found) == 2 else None


def _numbers(text: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(text))))


def _dotted(kind: str, release: tuple[int, int]) -> str:
    # A DTK release is a year and a month.
    return f"{release[0]}.{release[1]:0{2 if kind == DTK else 1}}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.hip.toolkit")
    parser.add_argument(
        "action",
        nargs="?",
        choices=["show", "install"],
        default="show",
        help="install: first fetch the cross compiler, if no toolkit will do",
    )
    parser.add_argument("--targets", nargs="+", default=ROCM_TARGETS, metavar="GFX")
    args = parser.parse_args()
    try:
        toolkit = find_toolkit(args.targets)
    except BuildError:
        if args.action != "install" or _needs_dtk(args.targets):
            raise
        install()
        toolkit = find_toolkit(args.targets)
    print(toolkit)


if __name__ == "__main__":
    main()
