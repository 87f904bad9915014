"""Which variant of our gated-delta prefill serves a layer on this card."""

from functools import cache
from typing import NamedTuple

import torch

from vllm.longtail.kernels import choices

HEAD_SIZE = 128
TRITON = "triton_gated_delta"
_NARROW, _NARROW_BLOCKS_PER_HEAD = "gated_delta_values16", HEAD_SIZE // 16


class Shape(NamedTuple):
    key_heads: int
    value_heads: int

    def __str__(self) -> str:
        return f"gated delta {self.value_heads} / {self.key_heads} x {HEAD_SIZE}"


@cache
def variants() -> list[str]:
    return torch.ops.longtail.gated_delta_variants()


def candidates() -> list[str]:
    return [name for name in variants() if not choices.has_failed(name)]


def built_in(shape: Shape, sequences: int, multiprocessors: int) -> str:
    """Every block reads all the keys and queries, so narrow blocks pay only while each
    has a multiprocessor to itself."""
    left = candidates()
    if not left:
        raise RuntimeError(f"No gated-delta kernel is left: {failure()}.")
    blocks = sequences * shape.value_heads * _NARROW_BLOCKS_PER_HEAD
    return _NARROW if blocks <= multiprocessors and _NARROW in left else left[0]


def choose(shape: Shape, tokens: int, sequences: int, multiprocessors: int) -> str:
    """Only single sequences are timed."""
    timed = choices.timed(shape, tokens) if sequences == 1 else None
    if timed and timed in candidates():
        return timed
    return built_in(shape, sequences, multiprocessors)


def failure() -> str | None:
    """Why ours must not serve."""
    return None if candidates() else choices.failure(*variants())
