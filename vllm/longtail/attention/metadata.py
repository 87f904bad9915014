"""What every attention layer needs to know of one step's batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges


@dataclass
class KernelMetadata:
    # The fields have upstream's names, since its wrappers read and replace them.
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    causal: bool
    # For each query token, the first and last position of its image, or -1.
    mm_prefix_query_range_tensor: torch.Tensor | None


class KernelMetadataBuilder(AttentionMetadataBuilder):
    # The kernels read every length from the runner's own buffers, so a graph replays
    # for any batch, and a draft step has nothing to refresh.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._spans: torch.Tensor | None = None
        if self.vllm_config.model_config.is_mm_prefix_lm:
            # One buffer for every step, so that CUDA graphs see it too.
            tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
            self._spans = torch.full(
                (tokens, 2), -1, dtype=torch.int32, device=self.device
            )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> KernelMetadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, torch.Tensor):
            raise NotImplementedError(
                "this attention backend cannot mix causal and non-causal requests in a "
                "batch, as this model does. Pass --attention-backend TRITON_ATTN."
            )
        return KernelMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
            mm_prefix_query_range_tensor=self._refresh_spans(batch),
        )

    def update_draft_decode_metadata(self, metadata: KernelMetadata) -> None:
        pass

    def _refresh_spans(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        if self._spans is None:
            if batch.mm_req_doc_ranges and any(batch.mm_req_doc_ranges.values()):
                raise NotImplementedError(
                    "the attention backend was not told that this model has "
                    "bidirectional spans. Pass --attention-backend TRITON_ATTN."
                )
            return None
        self._spans.fill_(-1)  # every step, since sleep mode can discard its contents
        staged = np.empty(self._spans.shape, dtype=np.int32)
        tokens = fill_mm_prefix_query_ranges(
            staged,
            batch.mm_req_doc_ranges,
            batch.query_start_loc_cpu,
            batch.seq_lens_cpu_upper_bound,
        )
        if tokens:
            # From pageable memory, which is read before the call returns.
            self._spans[:tokens].copy_(
                torch.from_numpy(staged[:tokens]), non_blocking=True
            )
        return self._spans
