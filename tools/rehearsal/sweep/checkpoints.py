"""Save a shrunk architecture with seeded random weights, in bf16."""

from pathlib import Path
from typing import Any

import torch
import transformers

from tools.rehearsal.checkpoints import randomize
from tools.rehearsal.sweep.shrink import exceptions, small_config

_MOST_PARAMETERS = 50_000_000
# These do not scale their scores, and leave that to the gain of the keys' norm.
_UNSCALED_ATTENTION = ("gemma3n", "gemma4")
_KEY_GAIN = 1 / 16


def save_model(architecture: str, folder: Path, config: Any = None) -> None:
    config = config or small_config(architecture)
    model_class = getattr(transformers, architecture)
    with torch.device("meta"):
        count = model_class(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"{architecture} keeps {count:,} parameters when shrunk")
    torch.manual_seed(0)
    model = model_class(config)
    parameters = dict(model.named_parameters())
    for name, weight in model.state_dict().items():
        # A router's bias is a buffer.
        if weight.is_floating_point() and (name in parameters or "bias" in name):
            randomize(name, weight)
        if config.model_type.startswith(_UNSCALED_ATTENTION) and "k_norm" in name:
            weight.mul_(_KEY_GAIN)
    stored = exceptions(config.model_type).get("stored", {})
    tensors = model.bfloat16().state_dict()
    if word := stored.get("transposed"):
        tensors |= {k: v.mT.contiguous() for k, v in tensors.items() if word in k}
    is_renamed = stored.get("renamed", True)
    model.save_pretrained(folder, state_dict=tensors, save_original_format=is_renamed)
