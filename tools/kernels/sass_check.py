"""Checks the sm70 machine code of our kernels.

python -m tools.kernels.sass_check LIBRARY
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tools.base.errors import BuildError
from tools.binaries.sass import Kernel, disassemble
from tools.sm70.toolkit import find_toolkit

_TENSOR_CORE_KERNELS = (
    "prefill_attention",
    "decode_attention",
    "weight_only_matmul",
    "gated_delta_scan",
)
_OTHER_KERNELS = (
    "decode_merge_splits",
    "write_kv_cache",
    "sort_routes",
    "gated_delta_prepare",
)
_FP32_MMA = re.compile(r"HMMA\.884\.F32\.F32")


def check_library(path: Path) -> list[str]:
    """Return what is wrong with the library's kernels."""
    return check_kernels(disassemble(path, find_toolkit().cuobjdump))


def check_kernels(kernels: Sequence[Kernel]) -> list[str]:
    missing = [
        f"there is no {name} kernel"
        for name in _TENSOR_CORE_KERNELS + _OTHER_KERNELS
        if not any(name in kernel.name for kernel in kernels)
    ]
    return missing + [
        f"{kernel.name} {problem}"
        for kernel in kernels
        for problem in _problems(kernel)
    ]


def _problems(kernel: Kernel) -> Iterator[str]:
    if kernel.architecture != "sm_70":
        yield f"is compiled for {kernel.architecture}"
    if kernel.spills or kernel.resources.stack_bytes or kernel.resources.local_bytes:
        yield "spills to local memory"
    if any(name in kernel.name for name in _TENSOR_CORE_KERNELS):
        products = [i for i in kernel.hot_loop("HMMA") if i.mnemonic == "HMMA"]
        if not products:
            yield "has no HMMA.884 in a loop"
        elif not all(_FP32_MMA.match(each.opcode) for each in products):
            yield "does not accumulate in fp32"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.kernels.sass_check")
    parser.add_argument("library", type=Path, help="an sm70 build of _C.so")
    library = parser.parse_args().library
    if problems := check_library(library):
        raise BuildError("\n  ".join([f"{library} fails the SASS checks:", *problems]))
    print(f"{library}: HMMA.884 in every hot loop, and no spills")


if __name__ == "__main__":
    main()
