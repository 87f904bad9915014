"""Mend a model that was just built, before its weights load."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from vllm.longtail.common.device import chip_kernel_family
from vllm.longtail.models import names


def _use_the_models_dtype(activation: nn.Module, dtype: torch.dtype) -> None:
    """Upstream keeps xIELU's constants in bf16, which times fp16 gives fp32, and the
    next layer rejects that."""
    if dtype == torch.float16:
        activation.to(dtype)


def _load_the_routers_bias(stack: Any, dtype: torch.dtype) -> None:
    """Checkpoints keep Laguna's under the experts, whose loader drops it unread."""
    from vllm.model_executor.models.utils import WeightsMapper

    name = "e_score_correction_bias"
    for layer in stack.layers:
        if experts := getattr(getattr(layer, "mlp", None), "experts", None):
            setattr(layer.mlp.gate, name, getattr(experts.routed_experts, name))
    moved = WeightsMapper(orig_to_new_substr={f".experts.{name}": f".gate.{name}"})
    stack.hf_to_vllm_mapper = stack.hf_to_vllm_mapper | moved


def _rename(
    published: Callable[[str], str | None], model: Any, dtype: torch.dtype
) -> None:
    """A tensor with no published name is left out."""
    load = model.load_weights

    @wraps(load)
    def load_renamed(weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        return load((new, each) for name, each in weights if (new := published(name)))

    model.load_weights = load_renamed


def _load_cosmos_as_saved(model: Any, dtype: torch.dtype) -> None:
    """Upstream looks for its weights only in the subfolders of the published model."""
    model.allow_patterns_overrides = [*model.allow_patterns_overrides, "*.safetensors"]
    _rename(names.cosmos3_edge, model, dtype)


def _load_voxtral_as_saved(model: Any, dtype: torch.dtype) -> None:
    """Upstream's loader also fails at the tower's tensors if it serves only text."""
    from vllm.model_executor.models.utils import StageMissingLayer

    is_deaf = isinstance(model.whisper_encoder, StageMissingLayer)
    _rename(names.voxtral_text if is_deaf else names.voxtral, model, dtype)


def _tie_canarys_head(model: Any, dtype: torch.dtype) -> None:
    """Upstream ignores the tie, and transformers does not save a tied head."""
    if model.config.tie_word_embeddings:
        model.proj_out.weight = model.model.decoder.embed_tokens.weight


def _run_ergo_without_bfloat16(layer: Any, dtype: torch.dtype) -> None:
    if chip_kernel_family() == "volta":
        from vllm.longtail.models.ergo import mend_layer

        mend_layer(layer)


def _route_zaya_in_torch(router: Any, dtype: torch.dtype) -> None:
    """On Volta its fused router asks for 256 KB of shared memory."""
    if chip_kernel_family() == "volta":
        router._fused_top1 = partial(_zayas_expert, router)


def _zayas_expert(
    router: Any, states: torch.Tensor, previous: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weight and the bits of its expert, by columns; and the states."""
    if router.use_eda and previous is not None:
        states = torch.addcmul(states, previous, router.router_states_scale)
    chances = router.router_mlp(states).float().softmax(-1)
    expert = (chances + router.balancing_biases).argmax(-1)
    is_routed = expert != router.skip_id
    weight = chances.gather(1, expert[:, None])[:, 0] * is_routed
    bits = (expert * is_routed).int().view(torch.float32)
    return torch.stack([weight, bits]).T, states


def _refuse_hybrid_layers(model: Any) -> None:
    """The transformers back end keeps only keys and values. It refuses a layer with
    no attention, but would run a hybrid one from an empty state at every step."""
    kinds = getattr(model.text_config, "layer_types", None) or ()
    if any(str(kind).startswith("hybrid") for kind in kinds):
        raise ValueError(
            f"{type(model.model).__name__} would answer wrongly on transformers' code, "
            "since vLLM does not keep the state of its hybrid layers there. Remove "
            "--model-impl transformers. docs/models.md lists the models that run here."
        )


_MODELS = "vllm.model_executor.models"
# By name, so that another model imports none of them.
_MENDS: dict[str, Callable[[Any, torch.dtype], None]] = {
    "vllm.model_executor.layers.activation.XIELU": _use_the_models_dtype,
    f"{_MODELS}.canary.CanaryForConditionalGeneration": _tie_canarys_head,
    f"{_MODELS}.cohere_asr.CohereAsrForConditionalGeneration": partial(
        _rename, names.cohere_asr
    ),
    f"{_MODELS}.cosmos3_edge.Cosmos3EdgeForConditionalGeneration": (
        _load_cosmos_as_saved
    ),
    f"{_MODELS}.dory.DoryForCausalLM": partial(_rename, names.dory),
    f"{_MODELS}.laguna.LagunaModel": _load_the_routers_bias,
    f"{_MODELS}.qianfan_ocr.QianfanOCRForConditionalGeneration": partial(
        _rename, names.qianfan_ocr
    ),
    f"{_MODELS}.voxtral.VoxtralForConditionalGeneration": _load_voxtral_as_saved,
    "vllm.models.ergo.nvidia.model.ErgoDecoderLayer": _run_ergo_without_bfloat16,
    "vllm.models.zaya.nvidia.router.ZayaRouter": _route_zaya_in_torch,
}


def mend(model: nn.Module, dtype: torch.dtype) -> None:
    """Raises if the model would answer wrongly, and nothing here mends it."""
    if type(model).__module__ == f"{_MODELS}.transformers":
        _refuse_hybrid_layers(model)
    for module in model.modules():
        kind = type(module)
        if change := _MENDS.get(f"{kind.__module__}.{kind.__name__}"):
            change(module, dtype)
