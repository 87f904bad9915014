"""Which variant of our attention serves a layer on this card."""

from functools import cache
from typing import NamedTuple

import torch

from vllm.longtail.kernels import choices

HEAD_SIZES = range(8, 512 + 1, 8)


class Shape(NamedTuple):
    """All that a choice depends on, but for the number of query tokens. The length of
    the context is not part of it, since a graph is replayed for any."""

    head_size: int
    heads: int
    kv_heads: int
    float8_cache: bool = False
    adjusts_scores: bool = False  # by a soft cap or ALiBi

    def __str__(self) -> str:
        text = f"attention {self.heads} / {self.kv_heads} x {self.head_size}"
        return text + ", fp8" * self.float8_cache + ", adjusted" * self.adjusts_scores


@cache
def variants(head_size: int, float8_cache: bool, adjusts_scores: bool) -> list[str]:
    """The built-in choice is first."""
    return torch.ops.longtail.attention_variants(
        head_size, float8_cache, adjusts_scores
    )


def latent_variants(float8_cache: bool) -> list[str]:
    return torch.ops.longtail.latent_attention_variants(float8_cache)


def takes_sizes(head_size: int, value_size: int) -> bool:
    return head_size in HEAD_SIZES and value_size in HEAD_SIZES[: head_size // 8]


def takes_latent(latent_size: int, rotary_size: int) -> bool:
    return latent_size in HEAD_SIZES and rotary_size in range(0, 64 + 1, 8)


def cache_write_name(float8_cache: bool) -> str:
    return "cache_write_fp8" if float8_cache else "cache_write_fp16"


def candidates(shape: Shape) -> list[str]:
    """The variants that take this shape, and have not failed."""
    names = variants(shape.head_size, shape.float8_cache, shape.adjusts_scores)
    return [name for name in names if not choices.has_failed(name)]


def choose(shape: Shape, query_tokens: int) -> str | None:
    """None if every variant has failed."""
    left, timed = candidates(shape), choices.timed(shape, query_tokens)
    return timed if timed in left else next(iter(left), None)


def failure(head_size: int, float8_cache: bool) -> str | None:
    """Why ours must not serve. A backend is chosen without regard to soft caps."""
    if not choices.has_failures() or head_size not in HEAD_SIZES:
        return None
    for adjusts_scores in (False, True):
        names = variants(head_size, float8_cache, adjusts_scores)
        if all(map(choices.has_failed, names)):
            return choices.failure(*names)
    return choices.failure(cache_write_name(float8_cache))


def latent_failure(float8_cache: bool) -> str | None:
    """The same for latent attention, whose built-in choice is its only variant."""
    if not choices.has_failures():
        return None
    names = latent_variants(float8_cache)
    return choices.failure(*names, cache_write_name(float8_cache))
