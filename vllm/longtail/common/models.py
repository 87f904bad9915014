"""What several packages ask about the model that is being served."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def has_gated_delta(config: "VllmConfig") -> bool:
    return hasattr(config.model_config.hf_text_config, "linear_key_head_dim")


def needs_tritons_experts() -> bool:
    """Ergo normalizes each expert's output before the sum, and ours have no hook."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    model = config and config.model_config
    return getattr(model, "architecture", None) == "ErgoForCausalLM"
