"""Inspect the machine code and the requirements of a built HIP wheel, with no card."""

import argparse
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.base import hardware
from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.binaries.amdgcn import named_targets
from tools.binaries.elf import read_linkage
from tools.checks import gpu_wheel
from tools.extensions import exclusions
from tools.extensions.check_kernels import Flaw, check_kernels
from tools.extensions.exclusions import Exclusions
from tools.extensions.language import HIP
from tools.hip.kernel_flaws import inspect_device_code
from tools.hip.requirements import DROPPED
from tools.hip.toolkit import DTK, find_toolkit
from tools.packaging.metadata import COMPILE_CHECK

_VENDORS_OWN = re.compile(r"torch(audio|vision)?|.*(triton|aiter|flash-attn|amdsmi).*")
_HIP_RUNTIMES = r"lib(amdhip64|galaxyhip)\.so(\.\d+)?"  # ROCm's and DTK's
_LINKABLE = rf"{gpu_wheel.C_RUNTIMES}|{_HIP_RUNTIMES}|libtorch_(cpu|hip)\.so"
# The table was written from this chip's code. Another may lack some of its flaws.
_REFERENCE_CHIP = "gfx906"


def check_wheel(wheel: Path, table: Exclusions, code_for: str = "") -> list[str]:
    """Return everything that is wrong with `wheel`.

    `code_for` is the chip that the fake DTK took in place of the wheel's own.
    """
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        fields, libraries = gpu_wheel.unpack(
            wheel, root, "Build one with `make wheel`."
        )
        version = fields.get("Version", "")
        target = hardware.table.target_of(version)
        if not (target and target.toolkit.is_hip):
            raise BuildError(f"{wheel} is not a wheel for an AMD or Hygon chip.")
        (chip,) = target.architectures
        toolkit = find_toolkit([chip])
        if toolkit.kind == DTK and not code_for:
            announce(
                "DTK's device code cannot be disassembled. Only its chip is checked"
            )
            device_code = check_targets(libraries, chip)
        else:
            objdump = toolkit.tool("llvm-objdump")
            device_code = check_device_code(libraries, code_for or chip, table, objdump)
        return [
            *gpu_wheel.check_contents(root, libraries),
            *check_requirements(fields.get_all("Requires-Dist", [])),
            *check_linkage(libraries, version.endswith(COMPILE_CHECK)),
            *device_code,
        ]


def check_requirements(lines: Iterable[str]) -> Iterator[str]:
    for requirement in map(Requirement, lines):
        name = canonicalize_name(requirement.name)
        is_extra = "extra ==" in str(requirement.marker)
        # Upstream's common requirements name setuptools too.
        unwanted = name in DROPPED.keys() - {"setuptools", "apache-tvm-ffi"}
        if not is_extra and (unwanted or _VENDORS_OWN.fullmatch(name)):
            yield f"the wheel requires {requirement}, a vendor's package or add-on"


def check_linkage(libraries: Iterable[Path], is_compile_check: bool) -> Iterator[str]:
    linkable = _LINKABLE + (r"|libtorch_cuda\.so" if is_compile_check else "")
    for library in libraries:
        linkage = read_linkage(library)
        for needed in linkage.needed:
            if not re.fullmatch(linkable, needed):
                yield f"{library.name} links {needed}, which the vendor's torch lacks"
        yield from gpu_wheel.check_stable_abi(library, linkage)


def check_targets(libraries: Sequence[Path], chip: str) -> Iterator[str]:
    for library in filter(gpu_wheel.needs_kernels, libraries):
        if (found := named_targets(library)) != {chip}:
            names = ", ".join(sorted(found)) or "no chip"
            yield f"{library.name} holds code for {names}, not {chip} alone"


def check_device_code(
    libraries: Sequence[Path], chip: str, table: Exclusions, objdump: Path
) -> Iterator[str]:
    flaws: dict[str, Flaw] = {}
    for library in libraries:
        code = inspect_device_code(library, objdump)
        flaws |= code.flaws
        yield from gpu_wheel.check_architectures(library, code, chip)
    yield from check_kernels(flaws, table, report_idle=chip == _REFERENCE_CHIP)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.checks.hip_wheel")
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    if problems := check_wheel(wheel, exclusions.load(HIP)):
        raise BuildError("\n  ".join([f"{wheel} fails its checks:", *problems]))
    print(f"{wheel.name} passes. Nothing was loaded, or run on a card.")


if __name__ == "__main__":
    main()
