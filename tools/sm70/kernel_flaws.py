"""Find, in compiled code, the kernels that would not do their work on sm70."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.base.commands import require
from tools.base.errors import BuildError
from tools.binaries.sass import Kernel, disassemble
from tools.extensions.check_kernels import DeviceCode, Flaw, demangle

_GLOBAL_WRITES = frozenset({"ST", "STG", "ATOM", "ATOMG", "RED", "SUST", "SURED"})
# A trap, or a call into the driver, which is how an assert fails.
_ABORTS = ("BPT.TRAP", "CALL.ABS")
# In x86 disassembly: a function's start, a write to the first argument, or a launch.
_HOST_EVENT = re.compile(
    r"^[0-9a-f]+ <(?P<function>.+)>:$"
    r"|\t(?P<null>xor +%edi|mov +\$0x0),%[er]di$"
    r"|,%[er]di(?: +#.*)?$"
    r"|(?P<launch><cudaLaunchKernel(?:_ptsz)?@plt>)$",
    re.MULTILINE,
)


def inspect_device_code(library: Path, cuobjdump: Path) -> DeviceCode:
    architectures = set()
    found: dict[str, Flaw | None] = {}
    for kernel in _kernels(library, cuobjdump):
        architectures.add(kernel.architecture)
        # Two sources may each hold a kernel of one name.
        found[kernel.name] = found.get(kernel.name) or _flaw(kernel)
    if found and "PTX file" in _cuobjdump(cuobjdump, "-lptx", library.absolute()):
        architectures.add("PTX")
    names = demangle(found)
    flaws = {
        name: flaw for name, flaw in zip(names, found.values(), strict=True) if flaw
    }
    flaws |= dict.fromkeys(_null_launchers(library), Flaw.MISSING)
    return DeviceCode(frozenset(architectures), len(found), flaws)


def _flaw(kernel: Kernel) -> Flaw | None:
    if not any(each.mnemonic in _GLOBAL_WRITES for each in kernel.instructions):
        return Flaw.EMPTY
    if any(each.opcode.startswith(_ABORTS) for each in kernel.instructions):
        return Flaw.ABORTS
    return None


def _null_launchers(library: Path) -> list[str]:
    """Host functions that launch a kernel which only the compiler's host pass saw.

    `#if __CUDA_ARCH__` around a launch causes this. nvcc then launches a null pointer,
    and upstream does not look at the error.
    """
    listing = subprocess.check_output(
        [require("objdump", "binutils"), "-d", "--no-show-raw-insn", library], text=True
    )
    launchers = set()
    function, kernel_is_null = "", False
    for event in _HOST_EVENT.finditer(listing):
        if event["launch"] and kernel_is_null:
            launchers.add(function)
        function = event["function"] or function
        kernel_is_null = bool(event["null"])
    return demangle(sorted(launchers))


def _kernels(library: Path, cuobjdump: Path) -> Iterator[Kernel]:
    """One source's code at a time: all of upstream's would take gigabytes."""
    with tempfile.TemporaryDirectory() as folder:
        _cuobjdump(cuobjdump, "-xelf", "all", library.absolute(), cwd=folder)
        for cubin in sorted(Path(folder).glob("*.cubin")):
            yield from disassemble(cubin, cuobjdump)


def _cuobjdump(*command: str | Path, cwd: str | None = None) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode and "does not contain device code" not in result.stderr:
        raise BuildError(f"cuobjdump cannot read {command[-1]}: {result.stderr}")
    return result.stdout
