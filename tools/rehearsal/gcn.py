"""An MI50 and a Hygon K100-AI, each in a machine like those of its owners."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from tools.extensions.language import HIP
from tools.hip.toolkit import DTK, Toolkit
from tools.rehearsal.machine import Card, Machine, Wheel
from tools.rehearsal.wheels import CUDA_13_PACKAGES, read_wheel

_FLOAT8 = ("f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ")

MI50 = Card(
    name="AMD Instinct MI50/MI60",
    chip="gfx906",
    capability=(9, 0),
    memory_bytes=32 << 30,
    multiprocessors=60,
    shared_memory_bytes=64 << 10,
    warp_size=64,
    triton_target=("hip", "gfx906"),
    missing_float8_types=_FLOAT8,
)
K100_AI = Card(
    name="K100_AI",
    chip="gfx928",
    capability=(9, 2),
    memory_bytes=64 << 30,
    multiprocessors=120,
    shared_memory_bytes=64 << 10,
    warp_size=64,
    # Only Hygon's Triton knows gfx928. This is the nearest with matrix cores and bf16.
    triton_target=("hip", "gfx90a"),
    missing_float8_types=_FLOAT8,
)

# What the vendors' images hold.
_ADD_ONS = (
    *("aiter", "deep_ep", "deep_gemm", "flash_attn", "flash_mla", "lightop"),
    *("lmslim", "mori", "tilelang", "triton_kernels", "vllm_hcu"),
)
# DTK's limit for a kernel with no launch bounds, unless a flag raises it.
_DTK_THREADS = 256
# The largest blocks of the ops that rehearsals reach, in upstream's launchers.
THREADS_BY_OP = {
    "_C::fused_add_rms_norm": 1024,
    "_C::rms_norm": 1024,
    "_C::rotary_embedding": 512,
    "_C::silu_and_mul": 1024,
    "_moe_C::moe_align_block_size": 1024,
    "_moe_C::moe_sum": 1024,
}


def mi50() -> Machine:
    return Machine(MI50, hip_wheel(MI50), True, amdsmi_target="gfx9006")


def k100_ai() -> Machine:
    """It has no amdsmi."""
    folder = Path("/opt/dtk")
    flags = Toolkit(DTK, (26, 10), folder, folder, folder, folder).flags([K100_AI.chip])
    return Machine(K100_AI, as_built_by_dtk(hip_wheel(K100_AI), flags), True)


def hip_wheel(card: Card) -> Wheel:
    return read_wheel(
        HIP,
        card.row.target,
        cuda_version=None,
        hip_version="7.2.0",
        foreign_packages=_ADD_ONS,
        dropped_packages=(*CUDA_13_PACKAGES, "flashinfer"),
    )


def as_built_by_dtk(wheel: Wheel, flags: Sequence[str]) -> Wheel:
    """An op that launches more threads than these compiler flags allow is unusable."""
    raised = re.search(r"--gpu-max-threads-per-block=(\d+)", " ".join(flags))
    limit = int(raised[1]) if raised else _DTK_THREADS
    too_large = {
        op: {"*": f"{op} launches {threads} threads, and was compiled for {limit}"}
        for op, threads in THREADS_BY_OP.items()
        if threads > limit
    }
    return dataclasses.replace(wheel, unusable_ops={**wheel.unusable_ops, **too_large})
