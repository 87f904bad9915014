"""Write a quantized checkpoint, and beside it the plain one that it stands for."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.quant.recipes import Mixed

# As quantizers do, leave out the routers, the vision tower and the narrow gates.
_QUANTIZED = re.compile(r"(?!.*vis).*\.layers\.\d+\..*(_proj|_qkv|_z|\.w\d)\.weight")


@dataclass(frozen=True)
class CheckpointPair:
    quantized: Path
    dequantized: Path


def write_quantized(source, recipe, folder):
    """With no recipe, both are the source."""
    if recipe is None:
        return CheckpointPair(source, source)
    pair = CheckpointPair(folder / "quantized", folder / "dequantized")
    stored, values, skipped = {}, {}, []
    for name, tensor in load_file(source / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if _QUANTIZED.fullmatch(name):
            own = recipe.recipe_for(layer) if isinstance(recipe, Mixed) else recipe
            parts, values[name] = own.quantize(tensor.float())
            stored |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
        else:
            stored[name] = values[name] = tensor
            skipped += [layer] * (tensor.dim() == 2)
    for path, tensors in ((pair.quantized, stored), (pair.dequantized, values)):
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors"))
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, path / "model.safetensors", {"format": "pt"})
    edit_config(pair.quantized, quantization_config=recipe.config(skipped))
    return pair


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
