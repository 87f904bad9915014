"""Tiles for upstream's Triton kernels on Volta.

Triton does not use Volta's tensor cores: it unrolls a product into FMAs, with both
operands in registers. Upstream's tiles then spill 3 to 17 KB a thread. These were
chosen from the compiler's resource usage, to spill little; they were not timed.
"""

from vllm.longtail.platform.volta import is_volta
from vllm.triton_utils import triton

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
    "chunk_delta_h": ({"BV": 16}, 8),
    "chunk_o": ({"BK": 32, "BV": 32}, 8),
    "chunk_scaled_dot_kkt": ({"BK": 32}, 8),
    "wy_fast": ({}, 16),
}
_LORA_TILES = {
    "shrink": {"block_k": 32},
    "expand": {"block_m": 32, "block_n": 64, "block_k": 16},
}


def expert_tile(tokens: int, dtype: str | None) -> dict[str, int]:
    """What to change in upstream's default for unquantized experts."""
    if dtype not in (None, "float32") or not is_volta():
        return {}
    tile = next(tile for most, tile in _EXPERT_TILES if tokens <= most)
    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps")
    return dict(zip(names, tile, strict=True))


def gated_delta_configs(kernel: str) -> list["triton.Config"]:
    """The candidates for autotuning, or none where upstream's should stand."""
    if not is_volta():
        return []
    tile, warps = _GATED_DELTA_TILES[kernel]
    return [triton.Config(tile, num_warps=warps, num_stages=2)]


def lora_tile(op: str) -> dict[str, int]:
    """What to change in upstream's default for an adapter on a linear layer."""
    return _LORA_TILES.get(op, {}) if is_volta() else {}


def expert_lora_tile(op: str) -> dict[str, int]:
    """The same for an adapter on experts, in a step of few tokens."""
    if not is_volta():
        return {}
    if op.endswith("shrink"):
        return {"BLOCK_SIZE_K": 32}
    return {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 16}


def fused_lora_tile() -> tuple[int, int, int] | None:
    """Columns, depth and warps of the kernel that takes over at many tokens."""
    return (32, 16, 8) if is_volta() else None
