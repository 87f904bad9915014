"""Inspect a built sm70 wheel, with no card."""

import argparse
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.binaries.elf import read_linkage
from tools.binaries.platform_tag import platform_tag
from tools.checks import gpu_wheel
from tools.checks.any_wheel import check_search_paths
from tools.extensions import exclusions
from tools.extensions.check_kernels import Flaw, check_kernels
from tools.extensions.exclusions import Exclusions, unlisted
from tools.extensions.language import SM70
from tools.kernels.sass_check import check_library
from tools.sm70 import stub_driver
from tools.sm70.kernel_flaws import inspect_device_code
from tools.sm70.requirements import DROPPED, TORCH_BUILDS
from tools.sm70.toolkit import Toolkit, find_toolkit

# The C and C++ runtimes, the driver, and what torch's CUDA 12 build loads.
_LINKABLE = re.compile(
    gpu_wheel.C_RUNTIMES + r"|libcuda\.so\.1|lib(cudart|cublas|cublasLt)\.so\.12"
    r"|libtorch(_cpu|_cuda)?\.so"
)
_UNWANTED_PACKAGE = re.compile(r"flash-?infer|flash-attn|cu13|cuda13")
_NEWEST_GLIBC = 28  # as torch's own wheels


def check_wheel(wheel: Path, table: Exclusions, toolkit: Toolkit) -> list[str]:
    """Return everything that is wrong with `wheel`."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        requirements, libraries = _unpack(wheel, root)
        problems = [
            *gpu_wheel.check_contents(root, libraries),
            *check_requirements(requirements),
            *check_tag(wheel.stem.rpartition("-")[2], libraries),
            *(problem for path in libraries for problem in check_linkage(path)),
            *check_loading(libraries, table, toolkit),
            *check_device_code(libraries, table, toolkit),
        ]
        if root / gpu_wheel.OUR_KERNELS in libraries:
            problems += check_library(root / gpu_wheel.OUR_KERNELS)
    return problems


def check_requirements(lines: Iterable[str]) -> Iterator[str]:
    required = [Requirement(line) for line in lines]
    for name, version in TORCH_BUILDS.items():
        if Requirement(f"{name}=={version}") not in required:
            yield f"the wheel does not require {name}=={version}"
    for requirement in required:
        name = canonicalize_name(requirement.name)
        if name in DROPPED or _UNWANTED_PACKAGE.search(f"{name} {requirement.extras}"):
            yield f"the wheel requires {requirement}, which is not for Volta"


def check_tag(tag: str, libraries: Sequence[Path]) -> Iterator[str]:
    earned = platform_tag(libraries)
    if tag != earned:
        yield f"the wheel is tagged {tag}, but its symbols make it {earned}"
    glibc = re.match(r"manylinux_2_(\d+)_", earned)
    if not glibc or int(glibc[1]) > _NEWEST_GLIBC:
        yield (
            f"the libraries need {earned}, so they will not load on older systems. "
            "Unset CXX, and the build fetches a compiler that targets manylinux_2_28"
        )


def check_linkage(library: Path) -> Iterator[str]:
    linkage = read_linkage(library)
    for needed in linkage.needed:
        if not _LINKABLE.fullmatch(needed):
            yield f"{library.name} links {needed}, which a CUDA 12 torch does not bring"
    yield from check_search_paths([library])
    yield from gpu_wheel.check_stable_abi(library, linkage)


def check_loading(
    libraries: Sequence[Path], table: Exclusions, toolkit: Toolkit
) -> Iterator[str]:
    refusals = {op: row.message(op) for row in table.refusals for op in row.ops}
    loaded = stub_driver.load(libraries, toolkit, refusals)
    yield from loaded.failures
    if loaded.failures:
        return
    for op in unlisted(loaded.only_declared, table.ops):
        yield f"the op {op} has no implementation, and is not excluded"
    for op, message in refusals.items():
        if message not in loaded.errors.get(op, ""):
            yield f"the op {op} does not raise its refusal"
    announce(
        f"Loaded against a stub driver: {len(loaded.implemented)} ops, of which "
        f"{len(refusals)} have a refusal"
    )


def check_device_code(
    libraries: Sequence[Path], table: Exclusions, toolkit: Toolkit
) -> Iterator[str]:
    flaws: dict[str, Flaw] = {}
    for library in libraries:
        code = inspect_device_code(library, toolkit.cuobjdump)
        flaws |= code.flaws
        yield from gpu_wheel.check_architectures(library, code, "sm_70")
    yield from check_kernels(flaws, table)


def _unpack(wheel: Path, root: Path) -> tuple[list[str], list[Path]]:
    """Return the wheel's requirements and its libraries, extracted under `root`."""
    remedy = "Build one with `make wheel TARGET=sm70`."
    fields, libraries = gpu_wheel.unpack(wheel, root, remedy)
    if not fields.get("Version", "").endswith(".sm70"):
        raise BuildError(f"{wheel} is not an sm70 wheel. {remedy}")
    return fields.get_all("Requires-Dist", []), libraries


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.checks.sm70_wheel")
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    if problems := check_wheel(wheel, exclusions.load(SM70), find_toolkit()):
        raise BuildError("\n  ".join([f"{wheel} fails its checks:", *problems]))
    print(f"{wheel.name} passes. Nothing was run on a card.")


if __name__ == "__main__":
    main()
