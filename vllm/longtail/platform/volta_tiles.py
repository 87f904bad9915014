"""Tiles for upstream's Triton kernels on Volta.

Triton does not use Volta's tensor cores: it unrolls a product into FMAs, with both
operands in registers. Upstream's tiles then spill 3 to 17 KB a thread. These were
chosen from the compiler's resource usage, to spill little; they were not timed.
"""

from vllm.longtail.common.device import chip_kernel_family
from vllm.triton_utils import HAS_TRITON, triton
from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname

# Up to so many tokens: rows, columns, depth and warps.
_EXPERT_TILES = (
    (32, (16, 64, 32, 4)),
    (96, (32, 64, 32, 4)),
    (512, (64, 64, 32, 8)),
    (float("inf"), (64, 128, 16, 8)),
)
# By kernel: its tile and warps. One each, which also saves the first start from
# compiling 84 candidates.
_GATED_DELTA_TILES: dict[str, tuple[dict[str, int], int]] = {
    "chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64": ({"BV": 16}, 8),
    "chunk_o.chunk_fwd_kernel_o": ({"BK": 32, "BV": 32}, 8),
    "chunk_scaled_dot_kkt.chunk_scaled_dot_kkt_fwd_kernel": ({"BK": 32}, 8),
    "wy_fast.recompute_w_u_fwd_kernel": ({}, 16),
}
_LORA_TILES = {
    "shrink": {"block_k": 32},
    "expand": {"block_m": 32, "block_n": 64, "block_k": 16},
}


def _applies() -> bool:
    return chip_kernel_family() == "volta"


def expert_tile(tokens: int, dtype: str | None) -> dict[str, int]:
    """What to change in upstream's default for unquantized experts."""
    if dtype not in (None, "float32") or not _applies():
        return {}
    tile = next(tile for most, tile in _EXPERT_TILES if tokens <= most)
    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps")
    return dict(zip(names, tile, strict=True))


def register_gated_delta_tiles() -> None:
    """Replace upstream's kernels with the same ones, tuned over our one tile."""
    if not HAS_TRITON:
        return
    kernels = {}
    for name, (tile, warps) in _GATED_DELTA_TILES.items():
        path = f"vllm.third_party.flash_linear_attention.ops.{name}"
        heuristics = resolve_obj_by_qualname(path)
        autotuner = heuristics.fn
        config = triton.Config(tile, num_warps=warps, num_stages=2)
        tuned = triton.autotune([config], key=autotuner.keys)(autotuner.fn)
        kernels[path] = triton.heuristics(heuristics.values)(tuned)
    register_kernels(kernels)


def lora_tile(op: str) -> dict[str, int]:
    """What to change in upstream's default for an adapter on a linear layer."""
    return _LORA_TILES.get(op, {}) if _applies() else {}


def expert_lora_tile(op: str) -> dict[str, int]:
    """The same for an adapter on experts, in a step of few tokens."""
    if not _applies():
        return {}
    if op.endswith("shrink"):
        return {"BLOCK_SIZE_K": 32}
    return {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 16}


def fused_lora_tile() -> tuple[int, int, int] | None:
    """Columns, depth and warps of the kernel that takes over at many tokens."""
    return (32, 16, 8) if _applies() else None
