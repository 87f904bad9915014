"""Which code runs an architecture, and which architectures an older card refuses.

This is decided before upstream imports the model's code, since on these cards that
import may itself fail, or bring in FlashInfer. docs/models.md shows the outcome.
"""

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.longtail.common import flash_attention
from vllm.longtail.hardware.table import installed_target
from vllm.longtail.models.fields import add_publishers_fields

if TYPE_CHECKING:
    from vllm.config import ModelConfig

logger = init_logger(__name__)

# Transformers' code answers rightly for these. What upstream's does instead:
_WRONG_ANYWHERE = {"Gemma3nForCausalLM": "leaves out the per-layer embeddings"}
_REPLACED_ON_OLDER_CARDS = {"FlintForCausalLM": "needs FlashInfer"}

# By package of vllm.models: what it needs. Only a known need is listed, so the code
# that a package has for AMD's newest cards is given its chance on the older ones.
_NEEDS = {
    "dots3_note": "flash-attn",
    "flint": "FlashInfer",
    "nemotron_shortcut": "FlashInfer",
}
_NEEDS_WITHOUT_BFLOAT16 = {"inkling": "bfloat16", "inkling2": "bfloat16"}
_NEEDS_ON_NVIDIA = {
    "minimax_m3": "the CuTe DSL",
    "muse_spark": "FlashInfer",
    "qwen4_exp": "bfloat16",
}


def choose_code(model: "ModelConfig") -> None:
    """Raises if the card cannot run upstream's code, and no other is known to serve."""
    if model.model_impl not in ("auto", "vllm") or not model.architectures:
        return
    add_publishers_fields(model.hf_config)
    architecture, is_older = model.architectures[0], not flash_attention.IS_SUPPORTED
    faults = _WRONG_ANYWHERE | (_REPLACED_ON_OLDER_CARDS if is_older else {})
    if architecture in faults and model.model_impl == "auto":
        logger.info_once(
            "%s runs on transformers' code, since vLLM's %s.",
            architecture,
            faults[architecture],
        )
        model.model_impl = "transformers"
    elif need := unmet_need(architecture):
        remedy = (
            "Remove --model-impl"
            if architecture in faults
            else "docs/models.md lists the models that run here"
        )
        raise ValueError(
            f"This wheel's cards cannot run this:\n  its code in vLLM needs {need}. "
            f"{architecture} is for newer cards. {remedy}."
        )


def unmet_need(architecture: str) -> str | None:
    from vllm.model_executor.models.registry import ModelRegistry

    target = installed_target()
    if target is None or flash_attention.IS_SUPPORTED:
        return None
    needs = _NEEDS | ({} if target.toolkit.is_hip else _NEEDS_ON_NVIDIA)
    if not any(chip.has_bfloat16 for chip in target.chips):
        needs |= _NEEDS_WITHOUT_BFLOAT16
    # By module, since a plugin may have registered code of its own under the name.
    module = getattr(ModelRegistry.models.get(architecture), "module_name", "")
    return needs.get(module.removeprefix("vllm.models."))
