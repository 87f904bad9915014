"""Write a family's checkpoint, with seeded random weights in bf16, and an adapter."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from tools.rehearsal.families import Family
from tools.rehearsal.magnitudes import outgrow_float16

Weights = dict[str, torch.Tensor]

LORA_RANK = 8
_ADAPTED = ("self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj")


def model_class(family: Family) -> Any:
    if family.image_marker:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def write_checkpoint(family: Family, folder: Path) -> None:
    torch.manual_seed(0)
    fields = copy.deepcopy(dict(family.config))
    config = transformers.AutoConfig.for_model(family.model_type, **fields)
    model = model_class(family).from_config(config)
    for name, weight in model.named_parameters():
        randomize(name, weight.data)
        outgrow_float16(family.model_type, name, weight.data)
    model.to(torch.bfloat16).save_pretrained(folder)
    family.make_processor().save_pretrained(folder)
    if family.has_mtp:
        weights = load_file(path := folder / "model.safetensors")
        weights |= _mtp_layer(weights, config.get_text_config())
        save_file({k: v.clone() for k, v in weights.items()}, path, {"format": "pt"})


def randomize(name: str, weight: torch.Tensor) -> None:
    """Large enough that every layer, bias and norm moves the logits."""
    if weight.dim() <= 1:
        weight.add_(torch.randn_like(weight), alpha=0.1)
    else:
        is_stacked = "experts" in name or "moe" in name
        inputs = weight.size(-1) if is_stacked else weight[0].numel()
        weight.normal_(std=inputs**-0.5)


def _mtp_layer(weights: Weights, config: Any) -> Weights:
    """transformers has no draft layer. A copy of the last layer has its shapes."""
    size, last = config.hidden_size, f".layers.{config.num_hidden_layers - 1}."
    draft = {
        f"layers.0.{name.partition(last)[2]}": weight.clone()
        for name, weight in weights.items()
        if last in name
    }
    draft["fc.weight"] = torch.randn(size, 2 * size) / size**0.5
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"{norm}.weight"] = torch.zeros(size)
    return {f"mtp.{name}": weight.bfloat16() for name, weight in draft.items()}


def _adapted_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, layer in model.named_modules():
        if name.endswith(_ADAPTED) and "vis" not in name:
            yield name, layer.weight.data
        elif name.endswith(".experts"):
            for expert, weight in enumerate(layer.down_proj.data):
                gate, up = layer.gate_up_proj.data[expert].chunk(2)
                yield f"{name}.{expert}.gate_proj", gate
                yield f"{name}.{expert}.up_proj", up
                yield f"{name}.{expert}.down_proj", weight


def write_adapter(model: torch.nn.Module, folder: Path) -> None:
    """Write a LoRA adapter as PEFT would, and merge it into `model`."""
    torch.manual_seed(1)
    weights, targets = {}, set()
    for name, weight in _adapted_weights(model):
        outputs, inputs = weight.shape
        down = torch.randn(LORA_RANK, inputs) / inputs**0.5
        up = torch.randn(outputs, LORA_RANK) / 4
        weights[f"base_model.model.{name}.lora_A.weight"] = down
        weights[f"base_model.model.{name}.lora_B.weight"] = up
        weight.add_(up @ down)
        targets.add(name.rpartition(".")[2])
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": [*targets]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
