"""The check of each attention variant, and of the writes to the KV cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from vllm.longtail.kernels import attention
from vllm.longtail.kernels.testing.attention import (
    Batch,
    Shape,
    as_latent,
    covering_shapes,
)
from vllm.longtail.tuning.check.case import TOLERANCE, Case, Kernel

Tensor = torch.Tensor

_FLOAT8_CACHES = (torch.float8_e4m3fn, torch.float8_e5m2)
_MOST_DECODE_TOKENS = 16
_WINDOWED = Shape(((21, 90), (1, 130)), window=40, sinks=torch.float32)
_IMAGES = Shape(((70, 70), (25, 25)), kv_heads=2, group=1, causal=False)
# The cached context of latent prefill. The last sequences split their keys.
_CONTEXT = Shape(((21, 40), (18, 450), (1, 170)), kv_heads=2, group=1, causal=False)


def kernels() -> Iterator[Kernel]:
    for is_float8 in (False, True):
        name = attention.cache_write_name(is_float8)
        yield Kernel(name, "cache write", partial(_cache_writes, is_float8))
    head_sizes = torch.ops.longtail.attention_head_sizes()
    for kind in product(head_sizes, (False, True), (False, True)):
        for variant in attention.variants(*kind):
            yield Kernel(variant, "attention", partial(_attention, variant, *kind))
    for is_float8 in (False, True):
        for variant in attention.latent_variants(is_float8):
            yield Kernel(variant, "latent", partial(_latent, variant, is_float8))


def _attention(
    variant: str,
    head_size: int,
    is_float8: bool,
    adjusts_scores: bool,
    multiprocessors: int,
) -> Iterator[Case]:
    ops = torch.ops.longtail
    # A head that is narrower than the kernel's leaves lanes to be masked.
    narrow = head_size - 8
    windowed = replace(_WINDOWED, head_size=narrow)
    for index, shape in enumerate(
        [*covering_shapes(head_size, multiprocessors), windowed]
    ):
        if is_float8:
            shape = replace(shape, cache_dtype=_FLOAT8_CACHES[index % 2])
        if adjusts_scores:
            shape = replace(shape, soft_cap=2.0, alibi=bool(shape.window))
        batch = Batch(shape)
        call = partial(ops.paged_attention, variant=variant)
        _, *arguments = batch.arguments(new_output(batch))
        group = "prefill" if shape.max_query_len > _MOST_DECODE_TOKENS else "decode"
        yield Case(group, call, new_output(batch), tuple(arguments), reference(batch))
    if not (is_float8 or adjusts_scores):
        batch = Batch(replace(_IMAGES, head_size=narrow))
        call = partial(ops.varlen_attention, variant=variant)
        _, *arguments = batch.unpaged_arguments(new_output(batch))
        yield Case(
            "vision", call, new_output(batch), tuple(arguments), reference(batch)
        )
        context = replace(_CONTEXT, head_size=narrow, value_size=head_size // 16 * 8)
        yield from unpaged_cases("prefill", call, Batch(context))


def _latent(variant: str, is_float8: bool, multiprocessors: int) -> Iterator[Case]:
    shapes = [as_latent(shape) for shape in covering_shapes(64, multiprocessors)]
    for shape in (*shapes, as_latent(_IMAGES, 256, 32)):
        if is_float8:
            shape = replace(shape, cache_dtype=torch.float8_e4m3fn)
        batch = Batch(shape)
        call = partial(torch.ops.longtail.latent_attention, variant=variant)
        _, *arguments = batch.arguments(new_output(batch))
        yield Case(
            "decode", call, new_output(batch), tuple(arguments), reference(batch)
        )


def unpaged_cases(
    group: str,
    op: Callable[..., object],
    batch: Batch,
    dtype: torch.dtype = torch.half,
    tolerance: float = TOLERANCE,
) -> Iterator[Case]:
    """One for each of the two results that latent prefill asks of `op`."""

    def call(output: Tensor, sums: Tensor, key_starts: Tensor, *rest: object) -> None:
        op(output, *rest, key_start_loc=key_starts, log_sum_exp=sums)

    def call_for_sums(sums: Tensor, output: Tensor, *rest: Any) -> None:
        call(output, sums, *rest)

    output, expected_sums = new_output(batch).to(dtype), batch.log_sum_exp()
    sums = torch.full_like(expected_sums, torch.nan)
    shape, inputs = batch.shape, batch.unpaged_arguments(output)[1:4]
    rest = (
        *(batch.key_start_loc, *(each.to(dtype) for each in inputs)),
        *(batch.query_start_loc, shape.max_query_len, shape.scale, shape.causal),
    )
    yield Case(group, call, output, (sums, *rest), reference(batch), tolerance)
    yield Case(group, call_for_sums, sums, (output, *rest), expected_sums, tolerance)


def _cache_writes(is_float8: bool, multiprocessors: int) -> Iterator[Case]:
    for dtype in _FLOAT8_CACHES if is_float8 else [torch.half]:
        tokens = 4 * multiprocessors + 21
        batch = Batch(Shape(((1, tokens),), 128, kv_heads=2, cache_dtype=dtype))
        arguments = *tokens_to_cache(batch), batch.k_scale, batch.v_scale
        call = torch.ops.longtail.write_kv_cache
        empty = torch.full_like(batch.kv_cache, torch.nan)
        yield Case("cache write", call, empty, arguments, batch.kv_cache, tolerance=0)
        # A latent cache is written as two parts of unequal size.
        batch = Batch(as_latent(Shape(((1, 21),), cache_dtype=dtype)))
        keys, values, slots = tokens_to_cache(batch)
        parts = values, keys[..., values.size(2) :]
        arguments = *parts, slots, batch.k_scale, batch.k_scale
        empty = torch.full_like(batch.kv_cache, torch.nan)
        yield Case("cache write", call, empty, arguments, batch.kv_cache, tolerance=0)


def tokens_to_cache(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The keys, values and slots that fill the cache with the first sequence."""
    at, size = torch.arange(len(batch.keys[0])), batch.shape.block_size
    slots = batch.block_table[0, at // size].long() * size + at % size
    return batch.keys[0], batch.values[0], slots


def new_output(batch: Batch) -> Tensor:
    return batch.query.new_full(batch.output_shape, torch.nan)


def reference(batch: Batch) -> Tensor:
    sequences = range(len(batch.shape.lengths))
    return torch.cat([batch.reference(index, torch.float32) for index in sequences])
