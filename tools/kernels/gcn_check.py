"""Checks the AMD machine code of our kernels.

python -m tools.kernels.gcn_check LIBRARY
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tools.base.errors import BuildError
from tools.binaries.amdgcn import Kernel, disassemble
from tools.hip.toolkit import find_toolkit

DOT_PRODUCT = "v_dot2"
# The second is the same in a shorter encoding, from gfx908 on.
_FP32_DOT_PRODUCTS = ("v_dot2_f32_f16", "v_dot2c_f32_f16")
MATRIX_PRODUCT = "v_mfma_f32_16x16"
_PRODUCT_KERNELS = (
    "prefill_attention",
    "decode_attention",
    "weight_only_matmul",
    "few_row_matmul",
)
_OTHER_KERNELS = ("decode_merge_splits", "write_kv_cache", "sort_routes")
_WAVE_SIZE = 64
# Of a SIMD's lane. gfx908 has as many again, for the matrix instruction's sums alone.
_MAX_REGISTERS = 256
SIMD_REGISTERS = {"gfx906": 256, "gfx908": 256, "gfx90a": 512}
_TWO_WAVE_TILINGS = re.compile(r"Matrix\d|TwoWaves")
_MAX_LDS_BYTES = 64 * 1024
# DTK's limit, unless a compiler flag raises it.
_MAX_THREADS = 256


def read_kernels(library: Path) -> list[Kernel]:
    return list(disassemble(library, find_toolkit().tool("llvm-objdump")))


def is_matrix_kernel(kernel: Kernel) -> bool:
    return re.search(r"weight_only_matmul.*Matrix\d", kernel.name) is not None


def check_kernels(kernels: Sequence[Kernel]) -> list[str]:
    """Return what is wrong with them, for each target that they were compiled for."""
    missing = [
        f"there is no {name} kernel for {target}"
        for target in sorted({kernel.architecture for kernel in kernels}) or ["any"]
        for name in _PRODUCT_KERNELS + _OTHER_KERNELS
        if not any(name in k.name and k.architecture == target for k in kernels)
    ]
    return missing + [
        f"{kernel.name} for {kernel.architecture} {problem}"
        for kernel in kernels
        for problem in _problems(kernel)
    ]


def _problems(kernel: Kernel) -> Iterator[str]:
    resources = kernel.resources
    opcodes = {instruction.opcode for instruction in kernel.instructions}
    if resources.wave_size != _WAVE_SIZE:
        yield f"has waves of {resources.wave_size}"
    if resources.scratch_bytes or resources.vgpr_spills:
        yield "spills to scratch memory"
    if resources.vgprs > _MAX_REGISTERS:
        yield f"needs {resources.vgprs} registers"
    # What a launch adds is held to the same limit by each tiling's static_assert.
    if resources.lds_bytes > _MAX_LDS_BYTES:
        yield f"needs {resources.lds_bytes} bytes of LDS"
    if resources.max_workgroup_size > _MAX_THREADS:
        yield "has no launch bounds"
    if any(opcode.startswith(("flat_", "s_swappc")) for opcode in opcodes):
        yield "makes a call or a flat memory access"
    registers = SIMD_REGISTERS.get(kernel.architecture, _MAX_REGISTERS)
    if _TWO_WAVE_TILINGS.search(kernel.name) and 2 * resources.vgprs > registers:
        yield f"needs {resources.vgprs} registers, too many for two waves"
    if is_matrix_kernel(kernel):
        if not kernel.hot_loop(MATRIX_PRODUCT):
            yield "has no matrix instruction in a loop"
    elif any(name in kernel.name for name in _PRODUCT_KERNELS):
        products = {
            each.opcode
            for each in kernel.hot_loop(DOT_PRODUCT)
            if each.opcode.startswith(DOT_PRODUCT)
        }
        if not products:
            yield "has no packed dot product in a loop"
        elif not all(opcode.startswith(_FP32_DOT_PRODUCTS) for opcode in products):
            yield "does not accumulate in fp32"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.kernels.gcn_check")
    parser.add_argument("library", type=Path, help="a HIP build of _C.so")
    library = parser.parse_args().library
    if problems := check_kernels(read_kernels(library)):
        raise BuildError("\n  ".join([f"{library} fails the checks:", *problems]))
    print(f"{library}: its product in every hot loop, and no scratch memory")


if __name__ == "__main__":
    main()
