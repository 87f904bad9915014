"""One latent attention layer's calls to our ops."""

from typing import Any

import torch

from vllm.config import get_current_vllm_config
from vllm.longtail import kernels
from vllm.longtail.attention.impl import typed_cache
from vllm.longtail.attention.latent import metadata
from vllm.longtail.common.device import chip_kernel_family
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
)

Tensor = torch.Tensor


class LatentImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        kernels.load(chip_kernel_family())
        self.supports_quant_query_input = False
        self._config = get_current_vllm_config()

    def reserve_workspace(self) -> None:
        """For the memory profile: what absorbed queries and their outputs need beyond
        the expanded chunk that upstream holds meanwhile."""
        config, scheduler = self._config, self._config.scheduler_config
        tokens = scheduler.max_num_batched_tokens
        if not metadata.absorbs_every_request(config):
            tokens = min(tokens, scheduler.max_num_seqs * metadata.MOST_ABSORBED_TOKENS)
        absorbed = tokens * (self.head_size + 2 * self.kv_lora_rank)
        chunk = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(
            config
        )
        expanded = chunk * (self.qk_nope_head_dim + self.v_head_dim)
        size = self.num_heads, max(0, absorbed - expanded)
        torch.empty(size, dtype=torch.half, device=config.device_config.device)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        query = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        output = query.new_empty(*query.shape[:2], self.kv_lora_rank, dtype=torch.half)
        batch = attn_metadata.decode
        torch.ops.longtail.latent_attention.default(
            output,
            query.half(),
            typed_cache(kv_c_and_k_pe_cache, self.kv_cache_dtype)[:, None],
            batch.block_table,
            batch.query_start_loc,
            batch.seq_lens,
            batch.max_query_len,
            self.scale,
            attn_metadata.causal,
            layer._k_scale,
        )
        return output.to(query.dtype), None

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():  # not in the memory profile's run
            torch.ops.longtail.write_kv_cache.default(
                typed_cache(kv_cache, kv_cache_dtype)[:, None],
                kv_c_normed[:, None].half(),
                k_pe.half(),
                slot_mapping.flatten(),
                k_scale,
                k_scale,
            )
