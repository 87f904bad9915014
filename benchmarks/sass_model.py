"""An upper bound on a V100's speed, from the SASS of a kernel's hot loop.

Each instruction occupies pipes of one sub-core for some cycles, and the busiest
pipe limits the loop. Latency is ignored, so this is a ceiling and not a timing.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tools.binaries.sass import Instruction

MULTIPROCESSORS = 80
SUB_CORE_CYCLES_PER_SECOND = MULTIPROCESSORS * 4 * 1.53e9
_REGISTERS_PER_SUB_CORE = 16384
_REGISTER_GRANULE = 8
_SHARED_BYTES_PER_MULTIPROCESSOR = 96 * 1024
_MAX_BLOCKS_PER_MULTIPROCESSOR = 32
_MAX_WARPS_PER_MULTIPROCESSOR = 64

# pipe: (cycles per instruction, mnemonics)
_PIPES = {
    "tensor": (2, "HMMA"),
    "fp32": (2, "FADD FFMA FMUL FMNMX FSEL FSET FSETP FCHK"),
    "fp16": (2, "HADD2 HFMA2 HMUL2 HSET2 HSETP2"),
    "integer": (
        2,
        "IABS IADD3 IMAD IMNMX ISETP LEA LOP3 MOV P2R PLOP3 PRMT R2P SEL SGXT SHF CS2R",
    ),
    "special": (8, "MUFU F2F F2I I2F I2I FRND FLO POPC BREV"),
}
_COST_OF = {
    mnemonic: (pipe, cycles)
    for pipe, (cycles, mnemonics) in _PIPES.items()
    for mnemonic in mnemonics.split()
}
_SHARED_MNEMONICS = ("LDS", "STS", "SHFL")
_CYCLES_PER_WAVEFRONT = 4
_REGISTER = re.compile(r"\bR(\d+)")


@dataclass(frozen=True)
class LoopBound:
    cycles_of_pipe: dict[str, int]  # for one warp's iteration
    # Of all the card's sub-cores together.
    cycles_per_second: float = SUB_CORE_CYCLES_PER_SECOND

    @property
    def limiting_pipe(self) -> str:
        return max(self.cycles_of_pipe, key=self.cycles_of_pipe.__getitem__)

    def per_second(self, work_per_warp_iteration: float) -> float:
        """The whole card's rate of FLOPs or bytes."""
        cycles = self.cycles_of_pipe[self.limiting_pipe]
        return work_per_warp_iteration / cycles * self.cycles_per_second


def bound_loop(loop: Iterable[Instruction]) -> LoopBound:
    """Charges for every instruction, even one that most iterations branch over.

    It assumes no bank conflicts, which the host executor can confirm.
    """
    cycles: Counter[str] = Counter()
    for instruction in loop:
        cycles["issue"] += 1
        if instruction.mnemonic in _SHARED_MNEMONICS:
            cycles["shared"] += _wavefronts(instruction) * _CYCLES_PER_WAVEFRONT
        elif instruction.mnemonic in _COST_OF:
            pipe, cost = _COST_OF[instruction.mnemonic]
            cycles[pipe] += cost
    return LoopBound(dict(cycles))


def resident_warps(registers: int, warps_per_block: int, shared_bytes: int) -> int:
    """How many warps of a kernel fit on one multiprocessor."""
    allocated = -(-registers // _REGISTER_GRANULE) * _REGISTER_GRANULE
    warps = 4 * (_REGISTERS_PER_SUB_CORE // (32 * allocated))
    blocks = min(
        min(warps, _MAX_WARPS_PER_MULTIPROCESSOR) // warps_per_block,
        _SHARED_BYTES_PER_MULTIPROCESSOR // max(1, shared_bytes),
        _MAX_BLOCKS_PER_MULTIPROCESSOR,
    )
    return blocks * warps_per_block


def prefetch_distance(loop: Sequence[Instruction]) -> float:
    """The least share of an iteration's HMMAs that runs between a wide global load
    and the first use of its result: the work that can hide the load's latency."""
    distances = []
    for index, load in enumerate(loop):
        if load.mnemonic != "LDG" or _wavefronts(load) == 1:
            continue
        first = int(_REGISTER.findall(load.operands)[0])
        loaded = {str(first + word) for word in range(_wavefronts(load))}
        distance = 0
        for later in [*loop[index + 1 :], *loop[:index]]:
            if loaded.intersection(_REGISTER.findall(later.operands)):
                break
            distance += later.mnemonic == "HMMA"
        distances.append(distance)
    return min(distances) / sum(each.mnemonic == "HMMA" for each in loop)


def _wavefronts(instruction: Instruction) -> int:
    modifiers = instruction.opcode.split(".")
    return 4 if "128" in modifiers else 2 if "64" in modifiers else 1
