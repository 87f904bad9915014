import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear import BaseQuantLinear

from tests.quant.writers import common

_PARTS_OF_FUSED_LAYERS = {
    r"+:.*\.0\.self_attn\.v_proj": {"bits": 8, "group_size": 32},
    r"-:.*\.1\.self_attn\.k_proj": {},
    r"+:.*\.0\.mlp\.experts\.\d+\.(gate|up)_proj": {"group_size": 32},
    r"+:.*\.experts\.\d+\.down_proj": {"bits": 8, "group_size": 64},
}
CASES = {
    "activation-order": {"desc_act": True, "act_group_aware": False, "sym": False},
    "dynamic": {"dynamic": _PARTS_OF_FUSED_LAYERS},
    "v2-8-bits": {"bits": 8, "format": "gptq_v2", "sym": False},
}


def write(source, folder, case):
    fields = {"bits": 4, "group_size": 128, "offload_to_disk": False} | case
    model = GPTQModel.load(source, QuantizeConfig(device="cpu", **fields))
    rows = [
        {"input_ids": row, "attention_mask": torch.ones_like(row)}
        for row in common.calibration()
    ]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(folder)
    saved = GPTQModel.load(
        folder, device="cpu", backend=BACKEND.TORCH, dtype=torch.half
    )
    return {
        name: layer.dequantize_weight().T
        for name, layer in saved.model.named_modules()
        if isinstance(layer, BaseQuantLinear)
    }


if __name__ == "__main__":
    common.main(write, CASES)
