"""Mend a model that was just built, before its weights load."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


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


# By name, so that another model imports none of them.
_MENDS: dict[str, Callable[[Any, torch.dtype], None]] = {
    "vllm.model_executor.layers.activation.XIELU": _use_the_models_dtype,
    "vllm.model_executor.models.laguna.LagunaModel": _load_the_routers_bias,
}


def mend(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        kind = type(module)
        if change := _MENDS.get(f"{kind.__module__}.{kind.__name__}"):
            change(module, dtype)
