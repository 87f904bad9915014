"""Trials of attention, on a seeded cache, beside Triton's."""

from dataclasses import replace
from functools import partial

import torch

from vllm.longtail.kernels import attention, choices
from vllm.longtail.kernels.testing.attention import Batch, Shape
from vllm.longtail.tuning import triton_calls
from vllm.longtail.tuning.timing.trial import Call, Trial

Tensor = torch.Tensor

# The engine's choice for a number of new tokens is made behind this many in the cache.
USUAL_CONTEXT = 8192
_SHARED_ARGUMENTS = 8  # by `paged_attention` and `triton_calls.attend`


def trial(
    shape: attention.Shape,
    tokens: int,
    context: int,
    sequences: int = 1,
    with_triton: bool = True,
) -> Trial:
    """The engine looks up the name of one sequence with the usual context."""
    batch = Shape(
        ((tokens, context + tokens),) * sequences,
        *(shape.head_size, shape.kv_heads, shape.heads // shape.kv_heads),
        cache_dtype=torch.float8_e4m3fn if shape.float8_cache else torch.half,
    )
    if shape.adjusts_scores:
        batch = replace(batch, soft_cap=30.0)
    name = str(shape)
    if (context, sequences) != (USUAL_CONTEXT, 1):
        name += f", {sequences} x {context} cached"
    has_twin = with_triton and not (
        shape.float8_cache
        or shape.adjusts_scores
        or choices.failure_in(choices.TRITON_ATTENTION)
    )
    dims = sequences * shape.head_size
    cached = 2 * (context + tokens) * shape.kv_heads * dims * batch.cache_dtype.itemsize
    variants = attention.candidates(shape)
    return Trial(
        shape=name,
        rows=tokens,
        flops=4 * tokens * (context + (tokens + 1) / 2) * shape.heads * dims,
        bytes=cached + 4 * tokens * shape.heads * dims,
        rotated_bytes=cached,
        variants=tuple(variants),
        built_in=variants[0],
        twin=choices.TRITON_ATTENTION if has_twin else None,
        prepare=partial(_prepare, batch, variants),
    )


def _prepare(shape: Shape, variants: list[str], calls: int) -> dict[str, Call]:
    batch = Batch(shape, "cuda")
    if shape.cache_dtype == torch.half:
        batch.kv_cache.nan_to_num_()  # Triton's kernel reads past a sequence's end
    query = batch.query.contiguous()
    output = torch.empty_like(query)
    rest = batch.arguments(output)[3:]
    turns = [(output, query, batch.kv_cache.clone(), *rest) for _ in range(calls)]

    def ours(variant: str, turn: int) -> Tensor:
        torch.ops.longtail.paged_attention(*turns[turn], variant=variant)
        return output

    def tritons(turn: int) -> Tensor:
        triton_calls.attend(*turns[turn][:_SHARED_ARGUMENTS])  # type: ignore[arg-type]
        return output

    by_name: dict[str, Call] = {name: partial(ours, name) for name in variants}
    return by_name | {choices.TRITON_ATTENTION: tritons}
