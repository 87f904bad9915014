import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file

from tests.quant.writers import common


def _with(preset, *rules):
    return preset | {"quant_cfg": [*preset["quant_cfg"], *rules]}


_FP8 = {"num_bits": (4, 3), "axis": None}
_FP8_ATTENTION = [
    {"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": _FP8}
    for kind in ("weight", "input")
]
CASES = {
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "nvfp4-and-fp8": _with(mtq.W4A16_NVFP4_CFG, *_FP8_ATTENTION),
    "mxfp4": mtq.MXFP4_DEFAULT_CFG,
    "fp8-and-its-cache": _with(mtq.FP8_DEFAULT_CFG, *mtq.FP8_KV_CFG["quant_cfg"]),
    "fp8-channels": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "fp8-blocks": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
}


def write(source, folder, case):
    model, tokenizer = common.load(source)
    mtq.quantize(model, case, lambda model: model(common.calibration()))
    export_hf_checkpoint(model, export_dir=folder)
    tokenizer.save_pretrained(folder)
    stored = load_file(f"{folder}/model.safetensors")
    layers = [n.rpartition(".")[0] for n in stored if n.endswith(".weight_scale")]
    return {layer: _dequantized(stored, layer) for layer in layers}


def _dequantized(stored, layer):
    data, scale = stored[f"{layer}.weight"], stored[f"{layer}.weight_scale"]
    if data.dtype == torch.uint8:
        shape = torch.Size([len(data), 2 * data.size(1)])
        if scale.dtype == torch.uint8:
            tensor = MXFP4QTensor(shape, torch.float32, data)
            return tensor.dequantize(scale=scale, block_sizes={-1: 32})
        return NVFP4QTensor(shape, torch.float32, data).dequantize(
            scale=scale,
            double_scale=stored[f"{layer}.weight_scale_2"],
            block_sizes={-1: 16},
        )
    tensor = FP8QTensor(data.shape, torch.float32, data)
    if scale.dim() == 4:
        return tensor.dequantize(
            scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    return tensor.dequantize(scale=scale.reshape(-1, 1))


if __name__ == "__main__":
    common.main(write, CASES)
