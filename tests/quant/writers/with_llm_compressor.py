from compressed_tensors.compressors import decompress_module
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

from tests.quant.writers import common

_ATTENTION, _REST = r"re:.*self_attn\.._proj", r"re:.*(gate|up|down)_proj"


def _mixed(attention, rest):
    presets = {_ATTENTION: attention, _REST: rest}
    groups = {
        name: preset_name_to_scheme(name, [target]) for target, name in presets.items()
    }
    return {"config_groups": groups}


def _uniform(preset):
    return {"scheme": preset, "targets": "Linear"}


CASES = {
    "nvfp4": _uniform("NVFP4"),
    "nvfp4-and-fp8": _mixed("FP8_DYNAMIC", "NVFP4A16"),
    "mxfp4": _uniform("MXFP4"),
    "w8a8": _uniform("W8A8"),
    "w8a8-and-w4a8": _mixed("W8A8", "W4A8"),
    "w4a16": _mixed("W4A16", "W4A16_ASYM"),
    "w8a16-and-w4afp8": _mixed("W8A16", "W4AFP8"),
    "fp8": _mixed("FP8_BLOCK", "FP8"),
}


def write(source, folder, case):
    model, tokenizer = common.load(source)
    rows = common.calibration()
    data = {"input_ids": rows.tolist(), "attention_mask": rows.clamp(max=1).tolist()}
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=QuantizationModifier(**case, ignore=["lm_head", "re:.*mlp.gate$"]),
        dataset=Dataset.from_dict(data),
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)
    weights = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            decompress_module(layer)
            weights[name] = layer.weight
    return weights


if __name__ == "__main__":
    common.main(write, CASES)
