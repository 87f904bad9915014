"""Which requests attend to the latent cache as it is, and which expand it first.

Upstream calls the first kind decodes, whatever their length. Their queries absorb
`kv_b_proj`, and attend to one wide KV head. The others pay for expanding their context
into each head's keys and values, and then need under half the products for each pair.
"""

from dataclasses import dataclass
from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.longtail.attention.impl import FLOAT8_CACHES
from vllm.longtail.attention.latent.prefill import LatentPrefill
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
    align_mla_chunked_context_workspace_size,
)
from vllm.v1.attention.backend import AttentionCGSupport

# Counted in products, the two ways cost the same at 170 to 230 tokens. The wide kernel
# reaches less of the card's rate.
MOST_ABSORBED_TOKENS = 128
# Upstream's memory profile counts one expanded chunk. The keys are then copied, and the
# next chunk is expanded before either is freed.
_CHUNKS_IN_PROFILED_MEMORY = 3


def absorbs_every_request(config: VllmConfig) -> bool:
    """Upstream's expansion reads an 8-bit cache in a format that depends on the toolkit
    that built it, so it never gets ours."""
    return config.cache_config.cache_dtype in FLOAT8_CACHES


@dataclass
class LatentDecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: torch.Tensor
    max_query_len: int


class LatentMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MOST_ABSORBED_TOKENS
    supports_non_causal_multi_token_decode = True
    # The kernel reads every length from the runner's own buffers.
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, prefill = self.vllm_config, self._prefill_backend
        has_no_kernel = isinstance(prefill, LatentPrefill) and not prefill.has_kernel
        if absorbs_every_request(config) or has_no_kernel:
            batch_tokens = config.scheduler_config.max_num_batched_tokens
            self.reorder_batch_threshold = max(
                batch_tokens, self.reorder_batch_threshold
            )

    @staticmethod
    def determine_chunked_prefill_workspace_size(vllm_config: VllmConfig) -> int:
        profiled = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(
            vllm_config
        )
        return align_mla_chunked_context_workspace_size(
            vllm_config, profiled // _CHUNKS_IN_PROFILED_MEMORY
        )

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        max_query_len: int,
        **_: object,
    ) -> LatentDecodeMetadata:
        return LatentDecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=None,
            query_start_loc=query_start_loc_device,
            max_query_len=max_query_len,
        )

    def update_draft_decode_metadata(self, metadata: object) -> None:
        pass
