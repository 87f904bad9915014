"""What an older card cannot run, each with the nearest thing that it can."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from vllm.longtail.common.models import has_gated_delta
from vllm.longtail.kernels import attention

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_KV_CACHE_DTYPES = ("auto", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")
NEWER_NVIDIA_BACKENDS = (
    *("b12x", "cutedsl", "cutlass", "deep_gemm", "fbgemm", "flash", "humming"),
    *("machete", "marlin", "tokenspeed", "triton_flash", "trtllm"),
)


@dataclass(frozen=True, kw_only=True)
class Card:
    kind: str
    has_bfloat16: bool
    # How the names of the backends that it cannot run begin.
    other_backends: tuple[str, ...]


def check(config: "VllmConfig", card: Card, device_name: Callable[[], str]) -> None:
    """Raise, with every reason, if the card cannot run this."""
    if config.model_config is None:
        return
    rules = (
        *(_bfloat16, _kv_cache_dtype, _backends, _latent_attention, _gated_delta),
        _audio_tower,
    )
    if reasons := [reason for rule in rules for reason in rule(config, card)]:
        title = f"The {device_name()} cannot run this:"
        raise ValueError("\n  ".join([title, *reasons]))


def _bfloat16(config: "VllmConfig", card: Card) -> Iterator[str]:
    if card.has_bfloat16:
        return
    lack = f"{card.kind} has no bfloat16"
    model, cache, lora = config.model_config, config.cache_config, config.lora_config
    if model.dtype == torch.bfloat16:
        yield (
            f"--dtype bfloat16: {lack}. Remove the flag, and the model runs in float16."
        )
        return  # the settings below follow this one
    settings = {
        "--lora-dtype": lora and lora.lora_dtype,
        "--mamba-cache-dtype": cache.mamba_cache_dtype,
        "--mamba-ssm-cache-dtype": cache.mamba_ssm_cache_dtype,
    }
    for flag, dtype in settings.items():
        if dtype in ("bfloat16", torch.bfloat16):
            yield f"{flag} bfloat16: {lack}. Pass {flag} float16."


def _kv_cache_dtype(config: "VllmConfig", card: Card) -> Iterator[str]:
    dtype = config.cache_config.cache_dtype
    if dtype not in _KV_CACHE_DTYPES + ("bfloat16",) * card.has_bfloat16:
        # To a quantized checkpoint, "auto" may mean this very format.
        model = config.model_config
        is_bfloat16 = model.dtype == torch.bfloat16
        wide = ("float16", "bfloat16")[is_bfloat16] if model.quantization else "auto"
        yield (
            f"--kv-cache-dtype {dtype}: {card.kind}'s attention kernels do not read "
            "this format. Pass --kv-cache-dtype fp8 for a cache of half the size, or "
            f"{wide}."
        )


def _backends(config: "VllmConfig", card: Card) -> Iterator[str]:
    multimodal, others = config.model_config.multimodal_config, config.additional_config
    chosen = {
        "--attention-backend": config.attention_config.backend,
        "--mm-encoder-attn-backend": multimodal and multimodal.mm_encoder_attn_backend,
        "--moe-backend": config.kernel_config.moe_backend,
        "--linear-backend": config.kernel_config.linear_backend,
        "--mamba-backend": config.mamba_config.backend,
        "--gdn-prefill-backend": isinstance(others, dict)
        and others.get("gdn_prefill_backend"),
    }
    for flag, backend in chosen.items():
        name = str(getattr(backend, "name", backend))
        if name.lower().startswith(card.other_backends):
            yield (
                f"{flag} {name}: it needs a newer card. Remove the flag, and a backend "
                f"for {card.kind} is chosen."
            )


def _latent_attention(config: "VllmConfig", card: Card) -> Iterator[str]:
    model = config.model_config
    if not model.is_deepseek_mla:
        return
    if getattr(model.hf_text_config, "index_topk", None):
        yield (
            "sparse latent attention, which this model uses, needs an H100, an MI300 "
            "or newer. Serve a release of it with dense attention."
        )
    elif model.use_mla:
        from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend

        remedy = "VLLM_MLA_DISABLE=1 runs it as ordinary attention, with a larger cache"
        sizes = MLACommonBackend.get_supported_head_sizes()
        rotary = getattr(model.hf_text_config, "qk_rope_head_dim", 0)
        size = model.get_head_size()
        if size not in sizes or not attention.takes_latent(size - rotary, rotary):
            yield (
                f"latent attention (MLA) with {size - rotary} + {rotary} dims, which "
                f"this model uses, has no kernel. {remedy}."
            )
        elif model.dtype == torch.float32:
            yield (
                "--dtype float32: the kernels of this model's latent attention (MLA) "
                f"take only 16-bit types. Remove the flag. Or {remedy}."
            )


def _gated_delta(config: "VllmConfig", card: Card) -> Iterator[str]:
    model = config.model_config
    if has_gated_delta(config) and model.dtype == torch.float32:
        narrow = "16 bits" if card.has_bfloat16 else "float16"
        yield (
            "--dtype float32: the kernels of this model's gated-delta layers take only "
            f"16-bit types. Remove the flag, and it runs in {narrow}."
        )


def _audio_tower(config: "VllmConfig", card: Card) -> Iterator[str]:
    """Start-up tries only the costliest kind of input, so a request would meet this."""
    model = config.model_config
    if (
        model.architecture == "MiMoV2OmniForCausalLM"
        and getattr(model.hf_config, "audio_config", None) is not None
        and model.multimodal_config.get_limit_per_prompt("audio")
    ):
        yield (
            f"this model's audio tower calls flash-attn, which {card.kind} lacks. Pass "
            "--limit-mm-per-prompt.audio 0 to serve it without sound."
        )
