"""What several packages ask about the model that is being served."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def has_gated_delta(config: "VllmConfig") -> bool:
    return hasattr(config.model_config.hf_text_config, "linear_key_head_dim")
