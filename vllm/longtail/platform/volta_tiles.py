"""Tiles for upstream's Triton kernels on Volta.

Triton does not use Volta's tensor cores: it unrolls a product into FMAs, with both
operands in registers. Upstream's tiles then spill 3 to 17 KB a thread. These were
chosen from the compiler's resource usage, to spill little; they were not timed.
"""

from vllm.longtail.common.device import chip_kernel_family

# Up to so many tokens: rows, columns, depth and warps.
_EXPERT_TILES = (
    (32, (16, 64, 32, 4)),
    (96, (32, 64, 32, 4)),
    (512, (64, 64, 32, 8)),
    (float("inf"), (64, 128, 16, 8)),
)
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
