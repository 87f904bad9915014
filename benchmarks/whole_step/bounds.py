"""The least time that a V100 could take over a launch, or over the work that is needed.

Launches are taken to run one after another with no gap. Latency is ignored.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.sass_model import MULTIPROCESSORS, SUB_CORE_CYCLES_PER_SECOND
from benchmarks.whole_step.launches import FLOPS_PER_MMA, Launch, Source

# In bytes per second. NVLink's is what a card can send over all six links.
MEMORY_BANDWIDTH, L2_BANDWIDTH, NVLINK_BANDWIDTH = 900e9, 2150e9, 150e9
_SUB_CORES = 4
_CLOCK = SUB_CORE_CYCLES_PER_SECOND / (MULTIPROCESSORS * _SUB_CORES)
_MULTIPROCESSOR_BYTES_PER_CYCLE = 64
# Of one sub-core. Triton's products are fp32 multiply-adds here.
_TENSOR_FLOPS_PER_CYCLE, _FP32_FLOPS_PER_CYCLE = 256, 32
PEAK_FLOPS = _TENSOR_FLOPS_PER_CYCLE * SUB_CORE_CYCLES_PER_SECOND

# A sub-core's cycles on each pipe for each mma, in the hot loop of one of our kernels.
CyclesPerMma = Mapping[str, float]


@dataclass(frozen=True, order=True)
class Bound:
    seconds: float
    limit: str


def bound(launch: Launch, cards: int, cycles_per_mma: CyclesPerMma) -> Bound:
    if launch.source is Source.NCCL:
        sending = collective_seconds(launch.name, launch.loaded_bytes, cards)
        return Bound(sending, "NVLink")
    # What is loaded again may come from the L2 cache.
    once = min(launch.loaded_bytes, launch.input_bytes) + launch.stored_bytes
    moved = launch.loaded_bytes + launch.stored_bytes
    seconds = {"memory": once / MEMORY_BANDWIDTH, "L2": moved / L2_BANDWIDTH}
    if launch.busy_blocks is None:
        seconds["tensor"] = launch.flops / PEAK_FLOPS
    elif launch.busy_blocks:
        # The launch lasts as long as the multiprocessor that gets the most blocks.
        blocks = math.ceil(launch.busy_blocks / MULTIPROCESSORS)
        share = blocks / launch.busy_blocks
        sub_cores = min(_SUB_CORES, blocks * launch.warps_per_block)
        cycles = {
            pipe: total * share / sub_cores
            for pipe, total in _sub_core_cycles(launch, cycles_per_mma).items()
        }
        cycles["shared"] = max(
            cycles.get("shared", 0), launch.shared_wavefronts * share
        )
        cycles["few blocks"] = moved * share / _MULTIPROCESSOR_BYTES_PER_CYCLE
        seconds |= {pipe: count / _CLOCK for pipe, count in cycles.items()}
    return max(Bound(time, limit) for limit, time in seconds.items())


def _sub_core_cycles(launch: Launch, cycles_per_mma: CyclesPerMma) -> dict[str, float]:
    if launch.source is Source.TRITON:
        return {"fp32": launch.flops / _FP32_FLOPS_PER_CYCLE}
    mmas = launch.flops / FLOPS_PER_MMA
    cycles = {pipe: mmas * cost for pipe, cost in cycles_per_mma.items()}
    return cycles | {"tensor": launch.flops / _TENSOR_FLOPS_PER_CYCLE}


def collective_seconds(name: str, message_bytes: float, cards: int) -> float:
    """In a ring. An all-gather's message is one rank's part."""
    parts = {"all_reduce": 2 * (cards - 1) / cards, "all_gather": cards - 1}[name]
    return parts * message_bytes / NVLINK_BANDWIDTH


def ideal_seconds(moved_bytes: float, flops: float) -> float:
    """On a full card, with each byte moved once and nothing padded."""
    return max(moved_bytes / MEMORY_BANDWIDTH, flops / PEAK_FLOPS)
