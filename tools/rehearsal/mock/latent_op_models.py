"""What upstream's compiled ops for latent attention compute, as in op_models.py."""

from itertools import pairwise

import torch
from torch import Tensor


def _require_unquantized(kv_cache_dtype: str) -> None:
    if kv_cache_dtype.startswith("fp8"):
        raise RuntimeError("upstream's 8-bit format depends on the toolkit")


def concat_and_cache_mla(
    latent: Tensor,
    rotary: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    _require_unquantized(kv_cache_dtype)
    rows = torch.cat([latent, rotary], dim=-1)[: len(slots)][slots >= 0]
    slots, size = slots[slots >= 0], kv_cache.size(1)
    kv_cache[slots // size, slots % size] = rows


def gather_and_maybe_dequant_cache(
    kv_cache: Tensor,
    result: Tensor,
    block_table: Tensor,
    result_starts: Tensor,
    token_sequences: Tensor,
    tokens: int,
    kv_cache_dtype: str,
    scale: Tensor,
    first_keys: Tensor | None = None,
) -> None:
    _require_unquantized(kv_cache_dtype)
    size = kv_cache.size(1)
    for index, (start, end) in enumerate(pairwise(result_starts.tolist())):
        first = 0 if first_keys is None else int(first_keys[index])
        at = torch.arange(first, first + end - start, device=result.device)
        result[start:end] = kv_cache[block_table[index, at // size].long(), at % size]


def merge_attn_states(
    result: Tensor,
    result_log_sums: Tensor | None,
    first: Tensor,
    first_log_sums: Tensor,
    second: Tensor,
    second_log_sums: Tensor,
    tokens_with_context: None = None,
    output_scale: None = None,
) -> None:
    total = torch.logaddexp(first_log_sums, second_log_sums)
    share = (second_log_sums - total).exp().T[..., None]
    result.copy_(torch.lerp(first.float(), second.float(), share))
    if result_log_sums is not None:
        result_log_sums.copy_(total)


def fused_kimi_k3_mla_kv_concat(plain: Tensor, shared: Tensor, keys: Tensor) -> None:
    shared = shared.reshape(len(plain), 1, -1).expand(-1, plain.size(1), -1)
    keys.copy_(torch.cat([plain, shared], dim=-1))


def fused_kimi_k3_mla_key_concat_kv_cache_insert(
    query: Tensor,
    plain: Tensor,
    shared: Tensor,
    latent: Tensor,
    keys: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    block_size: int,
    positions: None = None,  # Kimi Linear rotates nothing
    cos_sin_cache: None = None,
) -> None:
    fused_kimi_k3_mla_kv_concat(plain, shared, keys)
    concat_and_cache_mla(latent, shared, kv_cache, slots, "auto", torch.ones(()))


def fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(
    latent_query: Tensor,
    shared_query: Tensor,
    latent: Tensor,
    shared: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    block_size: int,
    positions: None = None,
    cos_sin_cache: None = None,
) -> None:
    query.copy_(torch.cat([latent_query, shared_query], dim=-1))
    concat_and_cache_mla(latent, shared, kv_cache, slots, "auto", torch.ones(()))
