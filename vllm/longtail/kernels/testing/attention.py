"""Seeded calls of the attention ops, laid out as awkwardly as vLLM may, and their
results in plain PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from vllm.longtail.kernels.testing.seeded import Seeded

Tensor = torch.Tensor


@dataclass(frozen=True)
class Shape:
    lengths: tuple[tuple[int, int], ...]  # (query tokens, keys) of each sequence
    head_size: int = 64
    kv_heads: int = 1
    group: int = 2  # query heads for each KV head
    block_size: int = 16
    # The cache's (block, head, slot) dimensions, from the largest stride down.
    cache_order: tuple[int, int, int] = (0, 1, 2)
    causal: bool = True
    window: int = 0
    soft_cap: float = 0.0
    alibi: bool = False
    sinks: torch.dtype | None = None
    # First and last positions that see each other, in every sequence.
    spans: tuple[tuple[int, int], ...] = ()
    window_clips_spans: bool = False
    cache_dtype: torch.dtype = torch.half
    value_size: int | None = None  # if it is not the head size
    is_latent: bool = False  # the values are the first dims of the keys

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def value_dims(self) -> int:
        return self.value_size or self.head_size

    @property
    def max_query_len(self) -> int:
        return max((tokens for tokens, _ in self.lengths), default=0)

    @property
    def scale(self) -> float:
        return self.head_size**-0.5

    def mask(self, query_at: Tensor, key_at: Tensor) -> Tensor:
        """Whether the query at each position sees the key at each."""
        behind = query_at[:, None] - key_at
        window = self.window or torch.inf
        visible = (behind.abs() < window) & ((behind >= 0) | (not self.causal))
        for first, last in self.spans:
            queries_in, keys_in = (
                (first <= each) & (each <= last) for each in (query_at, key_at)
            )
            unclipped = (behind < window) | (not self.window_clips_spans)
            visible |= queries_in[:, None] & keys_in & unclipped
        return visible


def as_latent(shape: Shape, latent_size: int = 512, rotary_size: int = 64) -> Shape:
    """The same batch and query heads, on one wide KV head. DeepSeek has these sizes."""
    shape = replace(shape, head_size=latent_size + rotary_size, value_size=latent_size)
    return replace(shape, kv_heads=1, group=shape.heads, is_latent=True)


def covering_shapes(head_size: int, multiprocessors: int) -> list[Shape]:
    """Ragged batches that between them reach every kernel and launch path of a
    variant, and that fill a card with so many multiprocessors."""
    prompts = [(17 + 7 * n % 29, 50 + 11 * n % 41) for n in range(multiprocessors // 3)]
    decodes = [(1, 3 + 37 * n % 150) for n in range(multiprocessors // 2)]
    long = 24 * multiprocessors
    return [
        # Prompts, with a decode and a first token among them.
        Shape(((23, 23), (1, 70), *prompts, (1, 1)), head_size, kv_heads=2, group=6),
        # A short turn on a cached prefix.
        Shape(((19, 300 + 2 * long),), head_size, group=6),
        # Drafts to verify: few enough for the smallest tile, and more.
        Shape(((5, 260 + long), (3, 21)), head_size, group=6),
        Shape(((9, 75 + long), (2, 140)), head_size, group=8),
        # Decodes whose keys are split, and too short for that.
        Shape(((2, 150 + long), *decodes), head_size, kv_heads=2, group=8),
        Shape(((1, 37), (2, 18)), head_size, group=4),
        # Too few keys for a plan of splits.
        Shape(((7, 40), (12, 12)), head_size, group=4),
    ]


class Batch(Seeded):
    """A paged cache with shuffled blocks, in which every unused slot is NaN."""

    def __init__(self, shape: Shape, device: str = "cpu", seed: int = 0) -> None:
        super().__init__(device, seed)
        self.shape = shape
        starts = [0, *accumulate(tokens for tokens, _ in shape.lengths)]
        self.token_spans = [slice(*ends) for ends in pairwise(starts)]
        self.query_start_loc = self._ints(starts)
        self.seq_lens = self._ints([keys for _, keys in shape.lengths])
        # A view into a wider row, like the query of a fused projection.
        fused = self.normal(starts[-1], shape.heads + 1, shape.head_size)
        self.query = fused[:, : shape.heads]
        self.keys, self.values = (
            [self.normal(n, shape.kv_heads, dims) for _, n in shape.lengths]
            for dims in (shape.head_size, shape.value_dims)
        )
        self.alibi_slopes = self.sinks = None
        if shape.alibi:
            exponents = torch.arange(1, shape.heads + 1, device=device) / shape.heads
            self.alibi_slopes = 2.0 ** (-8 * exponents)
        if shape.sinks:
            self.sinks = (2 * self.normal(shape.heads)).to(shape.sinks)
        self.spans = self._span_of_each_token() if shape.spans else None
        self.k_scale = self.v_scale = None
        if shape.cache_dtype != torch.half:
            # Powers of two, so that `keys` and `values` can be just what is cached.
            self.k_scale, self.v_scale = torch.tensor([2**-5, 2**-3], device=device)
            self.keys = [self._representable(k, self.k_scale) for k in self.keys]
            self.values = [self._representable(v, self.v_scale) for v in self.values]
        if shape.is_latent:
            self.values = [keys[..., : shape.value_dims] for keys in self.keys]
        self._allocate_cache()
        self.fill_cache()

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:2], self.shape.value_dims)

    @property
    def op(self) -> str:
        return "latent_attention" if self.shape.is_latent else "paged_attention"

    @property
    def key_start_loc(self) -> Tensor:
        return self._ints([0, *accumulate(keys for _, keys in self.shape.lengths)])

    def fill_cache(self) -> None:
        """Write `keys` and `values` to the blocks that `block_table` names."""
        shape = self.shape
        for blocks, keys, values, (tokens, count) in zip(
            self.block_table, self.keys, self.values, shape.lengths, strict=True
        ):
            # vLLM reuses what has left the sliding window.
            reuses = shape.window and not shape.spans
            first = max(0, count - tokens - shape.window + 1) if reuses else 0
            at = torch.arange(min(first, count), count, device=self.device)
            pages, slots = blocks[at // shape.block_size].long(), at % shape.block_size
            if self.k_scale is not None and self.v_scale is not None:
                keys, values = keys / self.k_scale, values / self.v_scale
            rows = (keys if shape.is_latent else torch.cat([keys, values], dim=-1))[at]
            self.kv_cache[pages, :, slots] = rows.to(shape.cache_dtype)

    def attend(
        self,
        output: Tensor,
        max_query_len: int | None = None,
        variant: str | None = None,
    ) -> Tensor:
        arguments = self.arguments(output, max_query_len)
        getattr(torch.ops.longtail, self.op)(*arguments, variant)
        return output

    def arguments(
        self, output: Tensor, max_query_len: int | None = None
    ) -> tuple[object, ...]:
        if max_query_len is None:
            max_query_len = self.shape.max_query_len
        cache = (self.kv_cache, self.block_table, self.query_start_loc, self.seq_lens)
        spans = (self.spans, self.shape.window_clips_spans)
        options = (*self.scoring(), *spans, self.k_scale, self.v_scale)
        if self.shape.is_latent:
            options = (self.shape.scale, self.shape.causal, self.k_scale)
        return (output, self.query, *cache, max_query_len, *options)

    def unpaged_arguments(self, output: Tensor) -> tuple[Any, ...]:
        """For `varlen_attention`. With other counts of keys than of query tokens, it
        needs `key_start_loc` too."""
        key = torch.cat(self.keys)
        # A view, so that the values have other strides than the keys.
        value = torch.cat([key, torch.cat(self.values)], dim=2)[..., key.size(2) :]
        lengths = self.query_start_loc, self.shape.max_query_len
        return (output, self.query, key, value, *lengths, *self.scoring())

    def scoring(self) -> tuple[object, ...]:
        shape = self.shape
        options = (shape.scale, shape.causal, shape.window, shape.soft_cap)
        return (*options, self.alibi_slopes, self.sinks)

    def reference(self, index: int, dtype: torch.dtype) -> Tensor:
        """One sequence's attention, with every step in `dtype`."""
        scores = self._scores(index, dtype)
        values = self.values[index].to(dtype).repeat_interleave(self.shape.group, dim=1)
        if self.sinks is not None:
            sinks = self.sinks.to(dtype)[:, None, None].expand(*scores.shape[:2], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        sees_nothing = (scores == -torch.inf).all(dim=-1, keepdim=True)
        weights = scores.softmax(dim=-1).masked_fill(sees_nothing, 0)
        return torch.einsum("hqk,khd->qhd", weights[..., : len(values)], values)

    def log_sum_exp(self) -> Tensor:
        """[heads, tokens], over the keys that each query sees."""
        scores = (self._scores(n, torch.float32) for n in range(len(self.keys)))
        return torch.cat([each.logsumexp(dim=-1) for each in scores], dim=1)

    def _scores(self, index: int, dtype: torch.dtype) -> Tensor:
        shape = self.shape
        query = self.query[self.token_spans[index]].to(dtype)
        keys = self.keys[index].to(dtype).repeat_interleave(shape.group, dim=1)
        scores = torch.einsum("qhd,khd->hqk", query * shape.scale, keys)
        if shape.soft_cap:
            scores = shape.soft_cap * torch.tanh(scores / shape.soft_cap)
        key_at = torch.arange(len(keys), device=self.device)
        query_at = torch.arange(len(keys) - len(query), len(keys), device=self.device)
        if self.alibi_slopes is not None:
            distances = (query_at[:, None] - key_at).abs()
            scores = scores - (self.alibi_slopes[:, None, None] * distances).to(dtype)
        return scores.masked_fill(~shape.mask(query_at, key_at), -torch.inf)

    def _representable(self, tensor: Tensor, scale: Tensor) -> Tensor:
        return (tensor / scale).to(self.shape.cache_dtype).half() * scale

    def _span_of_each_token(self) -> Tensor:
        spans = [
            next(([a, b] for a, b in self.shape.spans if a <= position <= b), [-1, -1])
            for tokens, keys in self.shape.lengths
            for position in range(keys - tokens, keys)
        ]
        return self._ints(spans).view(-1, 2)

    def _allocate_cache(self) -> None:
        shape = self.shape
        needed = [-(-keys // shape.block_size) for _, keys in shape.lengths]
        # Block 0 stays unused, as in vLLM, and pads the table.
        free = [1 + block for block in self.permutation(sum(needed) + 2)]
        sizes = (len(free) + 1, shape.kv_heads, shape.block_size)
        width = max([1, *needed])
        table = [[free.pop() for _ in range(n)] + [0] * (width - n) for n in needed]
        self.block_table = self._ints(table).view(len(needed), width)
        self.kv_cache = torch.empty_permuted(
            (*sizes, shape.head_size + (0 if shape.is_latent else shape.value_dims)),
            (*shape.cache_order, 3),
            dtype=shape.cache_dtype,
            device=self.device,
        ).fill_(torch.nan)

    def _ints(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class CacheWrite:
    """One call of `write_kv_cache`, over a batch's fp16 cache, which it fills first."""

    def __init__(
        self, batch: Batch, slots: Sequence[int], padding_tokens: int = 0
    ) -> None:
        shape, cache = batch.shape, batch.kv_cache
        cache.copy_(batch.normal(*cache.shape))
        tokens = len(slots) + padding_tokens
        fused = batch.normal(tokens, 3, shape.kv_heads, shape.head_size)
        key, value = fused[:, 1], fused[:, 2, :, : shape.value_dims].contiguous()
        mapping = torch.tensor(slots, dtype=torch.long, device=batch.device)
        self.arguments = cache, key, value, mapping
        self.expected = cache.clone()
        for token, slot in enumerate(slots):
            if slot >= 0:
                block, offset = divmod(slot, shape.block_size)
                row = torch.cat([key[token], value[token]], dim=-1)
                self.expected[block, :, offset] = row
