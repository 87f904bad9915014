"""Attention for vision and audio encoders, which have no KV cache."""

import torch

from vllm.config import get_current_vllm_config_or_none
from vllm.longtail import kernels
from vllm.longtail.attention.selection import OUR_BACKENDS, default_backend
from vllm.longtail.kernels import attention
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.ops.vit_attn_wrappers import vit_torch_sdpa_wrapper

# The op takes the longest sequence only as a hint of which kernels to launch. A
# constant launches them all, and needs neither a device sync nor a recompile.
_ANY_LENGTH = 2**30
# Their encoders reject a backend that is not on a list of upstream's.
_ONLY_UPSTREAMS = ("CohereAsrV2ForConditionalGeneration",)


def our_backend(
    head_size: int, dtype: torch.dtype, requested: AttentionBackendEnum | None
) -> AttentionBackendEnum | None:
    """Which of ours an encoder takes, if any. Raises if it is asked to and cannot."""
    choice = requested or default_backend()
    if choice is None or choice not in OUR_BACKENDS:
        return None
    backend = choice.get_class()
    config = get_current_vllm_config_or_none()
    model = config and config.model_config
    if not requested and getattr(model, "architecture", None) in _ONLY_UPSTREAMS:
        return None
    cache_dtype = config.cache_config.cache_dtype if config else None
    if not (backend.supports_dtype(dtype) and backend.supports_head_size(head_size)):
        reason = "it needs --dtype float16 and a head size that is a multiple of 8"
    else:
        reason = backend.supports_combination(head_size, dtype, cache_dtype)
    if reason is None:
        kernels.load(backend.get_impl_cls().kernel_family)
        return choice
    if requested:
        raise ValueError(
            f"--mm-encoder-attn-backend {choice.name} cannot run this encoder "
            f"({dtype}, head size {head_size}): {reason}. Change that, or remove the "
            "flag."
        )
    return None


def encoder_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    cu_seqlens: torch.Tensor | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """Called like upstream's SDPA wrapper: [batch, token, head, dim] in and out."""
    return torch.ops.vllm.kernel_encoder_attention(
        q, k, v, scale, cu_seqlens, enable_gqa
    )


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    cu_seqlens: torch.Tensor | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """An op, so that torch.compile's cache cannot freeze the choice of a variant."""
    batch, tokens, heads, head_size = q.shape
    variant = attention.choose(attention.Shape(head_size, heads, k.size(2)), tokens)
    # A pooling head has a few queries of its own.
    if variant is None or k.size(1) != tokens:
        output = vit_torch_sdpa_wrapper(q, k, v, scale, cu_seqlens, enable_gqa)
        return output.contiguous()
    if cu_seqlens is None:
        cu_seqlens = tokens * torch.arange(batch + 1, device=q.device)
    query, key, value = (_as_rows(each) for each in (q, k, v))
    output = query.new_empty(query.shape)
    starts = cu_seqlens.to(q.device, torch.int32, non_blocking=True).contiguous()
    torch.ops.longtail.varlen_attention.default(
        output, query, key, value, starts, _ANY_LENGTH, scale, False, variant=variant
    )
    return output.view(q.shape).to(q.dtype)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.flatten(0, 1).half()
    return rows if rows.stride(-1) == 1 else rows.contiguous()


direct_register_custom_op(
    "kernel_encoder_attention", _attend, fake_impl=lambda q, *_: q.new_empty(q.shape)
)
