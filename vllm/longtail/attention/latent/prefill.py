"""Attention over keys and values that were expanded from the latent cache. All of
upstream's backends for this need flash-attn or a newer card."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from vllm import envs
from vllm.longtail import kernels
from vllm.longtail.common.device import current_chip
from vllm.longtail.kernels import attention, choices
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention.mla_attention import (
        MLACommonPrefillMetadata,
    )

Tensor = torch.Tensor


class LatentPrefill(MLAPrefillBackend):
    """On our kernel, or on its Triton twin."""

    @staticmethod
    def get_name() -> str:
        return "VARLEN"

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        head_size = self.qk_nope_head_dim + self.qk_rope_head_dim
        self._shape = attention.Shape(head_size, self.num_heads, self.num_heads)
        chip = current_chip()
        assert chip, "only the platforms of our chips choose this backend"
        kernels.load(chip.kernel_family)
        has_twin = not choices.failure_in(choices.TRITON_LATENT)
        self._takes_ours = (
            self.vllm_config.model_config.dtype == torch.half
            and attention.takes_sizes(head_size, self.v_head_dim)
            and bool(attention.candidates(self._shape))
            and not (has_twin and chip.triton_uses_matrix_cores)
            and not envs.VLLM_BATCH_INVARIANT
        )
        self.has_kernel = self._takes_ours or has_twin

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise NotImplementedError("this backend does not quantize its output")
        output, sums = self._attend(q, k, v, out, self._prefill_metadata, None)
        return (output, sums) if return_softmax_lse else output

    def run_prefill_context_chunk(
        self,
        chunk: "MLACommonPrefillMetadata.ContextChunk",
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._attend(q, k, v, out, chunk, chunk.cu_seq_lens)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor | None,
        batch: Any,
        context_starts: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Queries see all of a context, and their own tokens causally."""
        from vllm.longtail.attention.latent import twin

        tokens, heads, _ = query.shape
        if output is None:
            output = query.new_empty(tokens, heads, self.v_head_dim)
        sums = query.new_empty(heads, tokens, dtype=torch.float32)
        op: Any = twin.varlen_attention
        if self._takes_ours:
            variant = attention.choose(self._shape, batch.max_query_len)
            op = partial(torch.ops.longtail.varlen_attention.default, variant=variant)
        op(
            *(output, query, key, value, batch.query_start_loc, batch.max_query_len),
            *(self.scale, context_starts is None),
            key_start_loc=context_starts,
            log_sum_exp=sums,
        )
        return output, sums
