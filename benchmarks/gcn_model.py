"""An upper bound on an MI50's speed, from the gfx906 code of a kernel's hot loop.

As in sass_model.py, the busiest pipe of one SIMD limits the loop, and latency is
ignored.
"""

import re
from collections.abc import Iterable, Sequence

from benchmarks.sass_model import LoopBound
from tools.binaries.amdgcn import Instruction
from tools.kernels.gcn_check import DOT_PRODUCT, MATRIX_PRODUCT

COMPUTE_UNITS = 60
WAVE_SIZE = 64
_SIMDS = 4
SIMD_CYCLES_PER_SECOND = COMPUTE_UNITS * _SIMDS * 1.725e9
# A SIMD has 16 lanes, and a wave issues at most one instruction in each turn.
_TURN = 4
PEAK_FLOPS = SIMD_CYCLES_PER_SECOND / _TURN * WAVE_SIZE * 4
# For which gfx90a's 16 x 16 x 16 instruction holds a SIMD's matrix core.
MATRIX_CYCLES = 32

_REGISTERS, _REGISTER_GRANULE, _MAX_WAVES_PER_SIMD = 256, 4, 10
_LDS_BYTES = 64 * 1024
_QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|mul_lo|mul_hi|mad_[iu]64)")
# For the whole compute unit. Writes to the LDS take twice as long.
_LDS_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 128, 64
_LOAD_WORDS = re.compile(r"dwordx(\d)")


def bound_loop(loop: Iterable[Instruction], waves: int) -> LoopBound:
    """`waves` are resident on a compute unit. No bank conflicts are assumed."""
    vector = matrix = lds = cache = issued = 0
    for instruction in loop:
        opcode = instruction.opcode
        issued += 1
        matrix += MATRIX_CYCLES * opcode.startswith(MATRIX_PRODUCT)
        if opcode.startswith("v_"):
            vector += _TURN * (4 if _QUARTER_RATE.match(opcode) else 1)
        elif opcode.startswith("ds_"):
            passes = WAVE_SIZE * _lds_bytes(opcode) // _LDS_BYTES_PER_CYCLE
            lds += _SIMDS * passes * (2 if "write" in opcode else 1)
        elif opcode.startswith("global_"):
            cache += _SIMDS * WAVE_SIZE * 4 * _words(opcode) // _CACHE_BYTES_PER_CYCLE
    # Only different waves' instructions issue together.
    issue = _TURN * issued * _SIMDS // waves
    cycles = {"vector": vector, "LDS": lds, "cache": cache, "issue": issue}
    return LoopBound(cycles | {"matrix": matrix}, SIMD_CYCLES_PER_SECOND)


def resident_waves(
    registers: int, threads: int, lds_bytes: int, available: int = _REGISTERS
) -> int:
    """How many waves of a kernel fit on one compute unit."""
    granule = _REGISTER_GRANULE * available // _REGISTERS
    allocated = -(-registers // granule) * granule
    waves = _SIMDS * min(available // allocated, _MAX_WAVES_PER_SIMD)
    per_block = threads // WAVE_SIZE
    return per_block * min(waves // per_block, _LDS_BYTES // max(1, lds_bytes))


def prefetch_distance(loop: Sequence[Instruction], product: str = DOT_PRODUCT) -> float:
    """The least share of an iteration's products that runs between a wide global
    load and the wait for it. Loads return in order, and a wait counts those left."""
    distances = []
    for index, load in enumerate(loop):
        if not load.opcode.startswith("global_load") or _words(load.opcode) == 1:
            continue
        distance = later_loads = 0
        for later in [*loop[index + 1 :], *loop[:index]]:
            wait = re.search(r"vmcnt\((\d+)\)", later.operands)
            if wait and int(wait[1]) <= later_loads:
                break
            later_loads += later.opcode.startswith("global_")
            distance += later.opcode.startswith(product)
        distances.append(distance)
    return min(distances) / sum(each.opcode.startswith(product) for each in loop)


def dot_products(loop: Iterable[Instruction]) -> int:
    return sum(each.opcode.startswith(DOT_PRODUCT) for each in loop)


def _words(opcode: str) -> int:
    found = _LOAD_WORDS.search(opcode)
    return int(found[1]) if found else 1


def _lds_bytes(opcode: str) -> int:
    """For each lane. ds_read2_b64 moves two of its size."""
    found = re.search(r"_b(\d+)", opcode)
    size = max(4, int(found[1]) // 8 if found else 4)
    return size * (2 if re.match(r"ds_(read|write)2", opcode) else 1)
