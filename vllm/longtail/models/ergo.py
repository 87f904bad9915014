"""Ergo on Volta, which lacks bf16 and the kernels of its fused norms and rotation."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from vllm.models.common.ops.sequence_parallel import sp_all_gather, sp_reduce_scatter


def mend_layer(layer: Any) -> None:
    layer.attention.attn.kv_cache_update_bypass = False
    layer.attention.forward = partial(_attend, layer.attention)
    block = layer.feed_forward
    if hasattr(block, "gate"):
        block.gate.float()
        # The cards' shares of the shared expert must be summed before its norm.
        if block.partial_outputs:
            raise ValueError("Remove --enable-expert-parallel: Ergo needs bf16 for it.")
        block.register_forward_hook(_add_shared_expert)


def _attend(
    layer: Any, positions: torch.Tensor, states: torch.Tensor, sequence_parallel: bool
) -> torch.Tensor:
    def prepared(heads: torch.Tensor, norm: Any) -> torch.Tensor:
        wide = heads.float().unflatten(-1, (-1, layer.head_dim))
        wide = functional.rms_norm(wide, [layer.head_dim], norm.weight, layer.eps)
        if layer.rotary_emb is not None:
            cos, sin = layer.rotary_emb.cos_sin_cache[positions, None].chunk(2, -1)
            even, odd = wide[..., 0::2], wide[..., 1::2]
            wide = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        return wide.flatten(1).to(heads.dtype)

    if sequence_parallel:
        states = sp_all_gather(states)[: len(positions)]
    sizes = layer.q_size, layer.kv_size, layer.kv_size
    query, key, value = layer.wqkv(states)[0].split(sizes, dim=-1)
    query, key = prepared(query, layer.q_norm), prepared(key, layer.k_norm)
    output, _ = layer.wo(layer.attn(query, key, value))
    return sp_reduce_scatter(output) if sequence_parallel else output


def _add_shared_expert(
    block: Any, inputs: object, outputs: tuple[torch.Tensor, torch.Tensor]
) -> tuple[torch.Tensor, None]:
    """The next norm's kernel would add it in bf16."""
    routed, shared = outputs
    scale = block.shared_expert_output_norm.scale
    shared = functional.rms_norm(shared.float(), scale.shape, scale, block.eps)
    return (routed + shared).to(routed.dtype), None
