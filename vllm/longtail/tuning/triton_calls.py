"""Upstream's Triton attention, called as its backend calls it.

Importing upstream's kernels needs the engine on a card, so that is done late.
"""

from typing import Any

import torch

from vllm.longtail.kernels.testing.attention import Batch

Tensor = torch.Tensor

_LATENT_SPLITS = 2


def inputs_of(batch: Batch, dtype: torch.dtype = torch.half) -> tuple[Any, ...]:
    """For `attend`. Its kernel reads past a sequence's end, so no slot may be NaN."""
    query, cache = batch.query.contiguous(), batch.kv_cache.nan_to_num()
    tables = batch.block_table, batch.query_start_loc, batch.seq_lens
    sizes = batch.shape.max_query_len, batch.shape.scale
    return query.to(dtype), cache.to(dtype), *tables, *sizes


def attend(
    output: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_query_len: int,
    scale: float,
) -> None:
    """Takes the first arguments of `paged_attention`."""
    from vllm.longtail.attention.triton_tiles import register_tiles
    from vllm.v1.attention.backends import triton_attn as backend
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    register_tiles()
    _, heads, head_size = query.shape
    keys, values = _keys_and_values(kv_cache)
    threshold = backend.MIN_LAUNCH_GRID_SIZE_2D // kv_cache.size(1)
    segments = (threshold, heads, backend.NUM_PAR_SOFTMAX_SEGMENTS)
    padded_head = 1 << (head_size - 1).bit_length()
    unified_attention(
        q=query,
        k=keys,
        v=values,
        out=output,
        cu_seqlens_q=query_start_loc,
        max_seqlen_q=max_query_len,
        seqused_k=seq_lens,
        max_seqlen_k=block_table.size(1) * kv_cache.size(2),
        softmax_scale=scale,
        causal=True,
        window_size=(-1, -1),
        block_table=block_table,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=segments[-1],
        softmax_segm_output=query.new_empty(*segments, padded_head, dtype=torch.float),
        softmax_segm_max=query.new_empty(segments, dtype=torch.float),
        softmax_segm_expsum=query.new_empty(segments, dtype=torch.float),
    )


def attend_latent(
    output: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_query_len: int,
    scale: float,
) -> None:
    """Takes the first arguments of `latent_attention`, with one token a sequence."""
    from vllm.longtail.attention.triton_tiles import register_tiles
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    register_tiles()
    tokens, heads, latent_size = output.shape
    keys = kv_cache.transpose(1, 2)
    sums = query.new_empty(tokens, heads, dtype=torch.float)
    partials = sums.new_empty(tokens, heads, _LATENT_SPLITS, latent_size + 1)
    decode_attention_fwd(
        *(query, keys, keys[..., :latent_size], output, sums, block_table, seq_lens),
        *(partials, _LATENT_SPLITS, scale, keys.size(1)),
        is_mla=True,
    )


def write_cache(kv_cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (
        triton_reshape_and_cache_flash,
    )

    scale = key.new_ones((), dtype=torch.float)
    caches = _keys_and_values(kv_cache)
    triton_reshape_and_cache_flash(key, value, *caches, slots, "auto", scale, scale)


def _keys_and_values(kv_cache: Tensor) -> tuple[Tensor, ...]:
    return kv_cache.transpose(1, 2).chunk(2, dim=-1)
