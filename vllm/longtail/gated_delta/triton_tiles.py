"""Tiles for upstream's gated-delta kernels, where they run on Volta.

Triton does not use Volta's tensor cores: it unrolls a product into FMAs, with both
operands in registers, and upstream's tiles spill kilobytes a thread. These were chosen
from the compiler's resource usage, to spill little; they were not timed.
"""

from functools import cache

from vllm.triton_utils import HAS_TRITON, triton
from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname

# By kernel: its tile and warps. One each, which also saves the first start from
# compiling 84 candidates.
_TILES: dict[str, tuple[dict[str, int], int]] = {
    "chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64": ({"BV": 16}, 8),
    "chunk_o.chunk_fwd_kernel_o": ({"BK": 32, "BV": 32}, 8),
    "chunk_scaled_dot_kkt.chunk_scaled_dot_kkt_fwd_kernel": ({"BK": 32}, 8),
    "wy_fast.recompute_w_u_fwd_kernel": ({}, 16),
}


@cache
def register_tiles() -> None:
    """Replace upstream's kernels with the same ones, tuned over our one tile."""
    if not HAS_TRITON:
        return
    kernels = {}
    for name, (tile, warps) in _TILES.items():
        path = f"vllm.third_party.flash_linear_attention.ops.{name}"
        heuristics = resolve_obj_by_qualname(path)
        autotuner = heuristics.fn
        config = triton.Config(tile, num_warps=warps, num_stages=2)
        tuned = triton.autotune([config], key=autotuner.keys)(autotuner.fn)
        kernels[path] = triton.heuristics(heuristics.values)(tuned)
    register_kernels(kernels)
