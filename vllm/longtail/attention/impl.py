"""One attention layer's calls to our ops."""

from typing import ClassVar

import torch

from vllm.longtail import kernels
from vllm.longtail.attention.metadata import KernelMetadata
from vllm.longtail.kernels import attention
from vllm.v1.attention.backend import AttentionImpl, AttentionType

# vLLM allocates these caches as bytes.
FLOAT8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_UNCACHED_TYPES = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def typed_cache(kv_cache: torch.Tensor, kv_cache_dtype: str) -> torch.Tensor:
    float8 = FLOAT8_CACHES.get(kv_cache_dtype)
    return kv_cache.view(float8) if float8 else kv_cache


class KernelAttentionImpl(AttentionImpl):
    kernel_family: ClassVar[str]  # the ops are the same in each

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        kernels.load(self.kernel_family)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = (
            None
            if alibi_slopes is None
            else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self.window = sliding_window or 0
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap or 0.0
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        # The model's own parameter, which is loaded later and may be updated.
        self.sinks = sinks
        self.shape = attention.Shape(
            *(head_size, num_heads, num_kv_heads),
            kv_cache_dtype in FLOAT8_CACHES and attn_type not in _UNCACHED_TYPES,
            bool(logits_soft_cap) or alibi_slopes is not None,
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: KernelMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("this backend does not quantize its output")
        batch = attn_metadata
        if batch is None:  # the memory profile's run
            return output.zero_()

        # Padding rows need no slicing off: no sequence includes them.
        halves = (
            output
            if output.dtype == torch.half
            else output.new_empty(output.shape, dtype=torch.half)
        )
        scoring = (self.window, self.logits_soft_cap, self.alibi_slopes, self.sinks)
        variant = attention.choose(self.shape, batch.max_query_len)
        if variant is None:
            reason = attention.failure(self.head_size, self.shape.float8_cache)
            raise RuntimeError(f"No attention kernel is left: {reason}.")
        if self.attn_type in _UNCACHED_TYPES:
            torch.ops.longtail.varlen_attention.default(
                halves,
                query.half(),
                key.half(),
                value.half(),
                batch.query_start_loc,
                batch.max_query_len,
                self.scale,
                False,
                *scoring,
                variant=variant,
            )
        else:
            # In Gemma 4, an image's tokens see each other in the sliding layers only.
            has_spans = getattr(layer, "use_mm_prefix", True)
            torch.ops.longtail.paged_attention.default(
                halves,
                query.half(),
                typed_cache(kv_cache, self.kv_cache_dtype),
                batch.block_table,
                batch.query_start_loc,
                batch.seq_lens,
                batch.max_query_len,
                self.scale,
                batch.causal,
                *scoring,
                batch.mm_prefix_query_range_tensor if has_spans else None,
                getattr(layer, "mm_prefix_clamp_sliding_window", False),
                layer._k_scale,
                layer._v_scale,
                variant=variant,
            )
        return output if halves is output else output.copy_(halves)

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.attn_type not in _UNCACHED_TYPES:
            torch.ops.longtail.write_kv_cache.default(
                typed_cache(kv_cache, self.kv_cache_dtype),
                key.half(),
                value.half(),
                slot_mapping,
                layer._k_scale,
                layer._v_scale,
            )


class VoltaAttentionImpl(KernelAttentionImpl):
    kernel_family = "volta"


class GcnAttentionImpl(KernelAttentionImpl):
    kernel_family = "gcn"
