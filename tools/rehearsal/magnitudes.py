"""Give random weights the sizes that make the real checkpoints overflow float16.

Gemma 3 4B's residual is reported to peak at 293,000, and an output of GLM-4-32B's
attention projection at -68,700. docs/dev/measurements.md names the sources.
"""

import torch

# The few channels that carry Gemma's massive activations, and what makes them so.
_OUTLIERS = slice(None, None, 64)
_GEMMA_GAIN, _OUTLIER_GAIN, _OUTLIER_ROW_FACTOR = 8192, 24576, 4
_GLM4_FACTORS = {"v_proj": 2048, "o_proj": 16, "down_proj": 16}
_GLM4_GATE_FACTOR, _GLM4_UP_FACTOR = 8, 2048


def outgrow_float16(model_type: str, name: str, weight: torch.Tensor) -> None:
    """Every weight still fits float16. Other families' weights are left alone."""
    layer = name.removesuffix(".weight").rpartition(".")[2]
    if model_type.startswith("gemma"):
        # The very first branch stays small, so that the embedding still counts.
        if layer == "post_feedforward_layernorm" or (
            layer == "post_attention_layernorm" and ".layers.0." not in name
        ):
            gains = torch.full_like(weight, _GEMMA_GAIN)
            gains[_OUTLIERS] = _OUTLIER_GAIN
            weight.add_(1).mul_(gains).sub_(1)  # Gemma stores a gain less 1
        elif layer in ("o_proj", "down_proj"):
            weight[_OUTLIERS] *= _OUTLIER_ROW_FACTOR
    elif model_type == "glm4" and layer == "gate_up_proj":
        gate, up = weight.chunk(2)
        gate.mul_(_GLM4_GATE_FACTOR)
        up.mul_(_GLM4_UP_FACTOR)
    elif model_type == "glm4":
        weight.mul_(_GLM4_FACTORS.get(layer, 1))
