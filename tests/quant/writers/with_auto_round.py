import shutil
import tempfile
from pathlib import Path

from auto_round import AutoRound
from safetensors.torch import load_file

from tests.quant.writers import common

# One part of a fused layer in 8 bits, a layer left in 16, and the experts' own groups.
_PER_LAYER = {
    "model.layers.0.self_attn.v_proj": {"bits": 8},
    "model.layers.0.mlp.down_proj": {"bits": 16},
    "experts": {"group_size": 32},
}
CASES = {
    "as-gptq": ("auto_round:auto_gptq", {"layer_config": _PER_LAYER}),
    "as-awq": ("auto_round:auto_awq", {"sym": False, "group_size": 64}),
    "with-zero-points": ("auto_round", {"sym": False}),
    "exported-to-gptq": ("auto_gptq", {"layer_config": _PER_LAYER}),
    "exported-to-awq": ("auto_awq", {"sym": False}),
}


def write(source, folder, case):
    format, options = case
    with tempfile.TemporaryDirectory() as scratch:
        _rounder(source, options).quantize_and_save(scratch, format)
        # It saves into a folder of its own naming.
        (config,) = Path(scratch).rglob("config.json")
        shutil.copytree(config.parent, folder)
    stored = load_file(f"{folder}/model.safetensors")
    layers = [n.rpartition(".")[0] for n in stored if n.endswith(".qweight")]
    # Unless it is saving, it leaves each layer with its dequantized weights.
    model, _ = _rounder(source, options).quantize()
    return {layer: model.get_submodule(layer).weight for layer in layers}


def _rounder(source, options):
    model, tokenizer = common.load(source)
    return AutoRound(
        model.half(),
        tokenizer,
        iters=0,
        disable_opt_rtn=True,
        enable_torch_compile=False,
        device_map="cpu",
        **options,
    )


if __name__ == "__main__":
    common.main(write, CASES)
