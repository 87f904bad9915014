"""Where each family outgrows float16, and the swap of those layers for ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vllm.logger import init_logger
from vllm.longtail.common.switches import is_on
from vllm.longtail.overflow.layers import (
    BranchNorm,
    GatedMLP,
    ResidualNorm,
    RotaryAttention,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

# By a decoder layer's child: what takes its place.
Swaps = Mapping[str, Callable[[nn.Module], nn.Module]]


def _unless_calibrated(
    scaled: Callable[[nn.Module], nn.Module],
) -> Callable[[nn.Module], nn.Module]:
    """A layer that rounds its input by a stored scale must be given it unscaled."""

    def swap(branch: nn.Module) -> nn.Module:
        is_calibrated = any(
            name.rpartition(".")[2].startswith("input_") and parameter.numel()
            for name, parameter in branch.named_parameters()
        )
        return branch if is_calibrated else scaled(branch)

    return swap


# Very large gains in the norms that end each branch make the residual overflow.
_GEMMA: Swaps = {
    "input_layernorm": ResidualNorm,
    "post_attention_layernorm": BranchNorm,
    "pre_feedforward_layernorm": ResidualNorm,
    "post_feedforward_layernorm": BranchNorm,
}
# The projections that end each branch overflow, before their norms.
_GLM4: Swaps = {
    "input_layernorm": ResidualNorm,
    "self_attn": _unless_calibrated(RotaryAttention),
    "post_self_attn_layernorm": BranchNorm,
    "post_attention_layernorm": ResidualNorm,
    "mlp": _unless_calibrated(GatedMLP),
    "post_mlp_layernorm": BranchNorm,
}
# By name, so that a model of another family imports none of them.
_STACKS = {
    "vllm.model_executor.models.gemma2.Gemma2Model": _GEMMA,
    "vllm.model_executor.models.gemma3.Gemma3Model": _GEMMA,
    "vllm.model_executor.models.glm4.Glm4Model": _GLM4,
}


def keep_in_range(model: Any, config: VllmConfig) -> None:
    """Call it on a model that was just built. A multimodal model builds its language
    model the same way, so a stack may have been seen already."""
    for stack in list(model.modules()):
        swaps = _swaps_for(stack)
        if swaps is None or not any(map(_is_plain_float16, _own_layers(stack))):
            continue
        name = type(stack).__name__
        if is_on(config, "keep_fp16_in_range"):
            _swap_layers(stack, swaps)
            _widen_pipeline_buffers(model, stack)
            logger.info_once("%s is kept within float16's range.", name)
        else:
            logger.warning_once("%s runs in plain float16, and may overflow.", name)


def _own_layers(stack: Any) -> list[nn.Module]:
    """Those of this pipeline stage."""
    return list(stack.layers)[stack.start_layer : stack.end_layer]


def _swaps_for(module: nn.Module) -> Swaps | None:
    # A pooling model may be a subclass.
    names = (f"{each.__module__}.{each.__name__}" for each in type(module).__mro__)
    return next((_STACKS[name] for name in names if name in _STACKS), None)


def _is_plain_float16(layer: Any) -> bool:
    norm = layer.input_layernorm
    return norm.weight.dtype == torch.float16 and not isinstance(norm, ResidualNorm)


def _swap_layers(stack: Any, swaps: Swaps) -> None:
    for layer in _own_layers(stack):
        for name, swap in swaps.items():
            setattr(layer, name, swap(getattr(layer, name)))
    # Only the last pipeline stage has a final norm.
    if hasattr(stack.norm, "weight"):
        stack.norm = ResidualNorm(stack.norm)


def _widen_pipeline_buffers(model: Any, stack: Any) -> None:
    """The residual and the last branch pass from stage to stage in float32."""
    narrow = stack.make_empty_intermediate_tensors

    def wide(batch_size: int, dtype: torch.dtype, device: torch.device) -> Any:
        return narrow(batch_size, torch.float32, device)

    for module in model.modules():
        if vars(module).get("make_empty_intermediate_tensors") is narrow:
            module.make_empty_intermediate_tensors = wide
