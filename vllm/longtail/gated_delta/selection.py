"""Which kernel takes the prefill of a model's gated-delta layers.

Layers call it inside upstream's opaque op, so torch.compile's cache holds no choice.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm.logger import init_logger
from vllm.longtail import kernels
from vllm.longtail.common.device import chip_kernel_family
from vllm.longtail.gated_delta.prefill import chunk_gated_delta_rule
from vllm.longtail.kernels import choices, gated_delta

if TYPE_CHECKING:
    from vllm.config import ModelConfig

logger = init_logger(__name__)


def reason_to_decline(model: "ModelConfig", requested: str) -> str | None:
    sizes = {
        getattr(model.hf_text_config, f"linear_{kind}_head_dim", None)
        for kind in ("key", "value")
    }
    if requested != "auto":
        return f"--gdn-prefill-backend is {requested}"
    if sizes != {gated_delta.HEAD_SIZE}:
        return f"it takes only key and value heads of {gated_delta.HEAD_SIZE}"
    if model.dtype != torch.float16:
        return "it takes only float16"
    return None


def our_prefill(model: "ModelConfig", requested: str) -> Callable[..., object] | None:
    """What stands in for Triton's `chunk_gated_delta_rule`, if anything."""
    if chip_kernel_family() != "volta":
        return None
    kernels.load("volta")
    if reason := reason_to_decline(model, requested) or gated_delta.failure():
        if failure := choices.failure(gated_delta.TRITON):
            raise ValueError(
                f"No kernel can serve the gated-delta layers. Ours cannot: {reason}. "
                f"Nor can Triton's: {failure}."
            )
        logger.info_once("Not using the Volta GDN prefill kernel: %s.", reason)
        return None
    logger.info_once("Using the Volta GDN prefill kernel.")
    return chunk_gated_delta_rule
