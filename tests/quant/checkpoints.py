"""Write a quantized checkpoint, and beside it the plain one that it stands for."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.quant.recipes import preset

# As quantizers do, leave out the routers, the vision tower and the narrow gates.
_QUANTIZED = re.compile(
    r"(?!.*vis).*\.layers\.\d+\..*(_proj|_qkv|_z|_mqa|\.w\d)\.weight"
)


@dataclass(frozen=True)
class CheckpointPair:
    quantized: Path
    dequantized: Path


def write_quantized(source, recipe, folder):
    """With no recipe, both are the source."""
    if recipe is None:
        return CheckpointPair(source, source)
    stored, values, skipped = {}, {}, []
    for name, tensor in load_file(source / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if _QUANTIZED.fullmatch(name):
            own = recipe.recipe_for(layer) if hasattr(recipe, "recipe_for") else recipe
            parts, values[name] = own.quantize(tensor.float())
            stored |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
        else:
            stored[name] = values[name] = tensor
            skipped += [layer] * (tensor.dim() == 2)
    return write_pair(source, folder, stored, values, recipe.config(skipped))


def write_gpt_oss(source, folder):
    """With its experts in MXFP4, as OpenAI released them."""
    stored, values = {}, load_file(source / "model.safetensors")
    for name, tensor in values.items():
        if name.endswith("_proj"):
            blocks, scales, values[name] = as_gpt_oss(tensor)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            stored[name] = tensor
    return write_pair(source, folder, stored, values, {"quant_method": "mxfp4"})


def as_gpt_oss(experts):
    """Blocks and scales for [expert, inputs, outputs], and transformers' reading."""
    stored = [preset("MXFP4A16").quantize(each.T.float())[0] for each in experts]
    blocks, scales = (
        torch.stack([each[name] for each in stored])
        for name in ("weight_packed", "weight_scale")
    )
    blocks = blocks.unflatten(-1, (-1, 16))
    return blocks, scales, convert_moe_packed_tensors(blocks, scales).float()


def write_pair(source, folder, stored, values, config):
    pair = CheckpointPair(folder / "quantized", folder / "dequantized")
    copy_with(source, pair.quantized, stored)
    copy_with(source, pair.dequantized, values)
    edit_config(pair.quantized, quantization_config=config)
    return pair


def copy_with(source, folder, tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **fields):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | fields
    if config.get("quantization_config", {}) is None:
        del config["quantization_config"]
    path.write_text(json.dumps(config))
