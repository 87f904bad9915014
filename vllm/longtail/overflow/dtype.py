"""Which models are exempt from upstream's refusal of float16."""

import torch

from vllm.platforms import current_platform

# The classes that are built from the stacks in `architectures.py`. The transformers
# back end and plugins have layers of their own, so for them the refusal stands.
_MODEL_CLASSES = (
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "Gemma3Model",
    "Glm4ForCausalLM",
    "ShieldGemma2ForImageClassification",
)


def allows_float16(model_class: str, requested_dtype: str | torch.dtype) -> bool:
    """Where there is bfloat16, "auto" keeps choosing it."""
    has_bfloat16 = torch.bfloat16 in current_platform.supported_dtypes
    return model_class in _MODEL_CLASSES and not (
        requested_dtype == "auto" and has_bfloat16
    )
