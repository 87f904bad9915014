"""Checkpoints with the configs and tensors of published models, and no values.

Their weight files are sparse, so the largest takes a few megabytes of disk.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

Shapes = dict[str, tuple[str, tuple[int, ...]]]

_SHARD_BYTES = 5 * 10**9
_ITEM_BYTES = {"BF16": 2, "F16": 2, "I32": 4}
_AWQ_GROUP = 128
AWQ = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": _AWQ_GROUP,
    "version": "gemm",
    "zero_point": True,
}


def _dense(
    model_type: str,
    layers: int,
    hidden: int,
    inner: int,
    heads: tuple[int, int],
    **rest: Any,
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
    } | rest


_LLAMA = {"vocab_size": 128256, "max_position_embeddings": 8192}
MODELS = {
    "Qwen2.5-1.5B": _dense("qwen2", 28, 1536, 8960, (12, 2), tie_word_embeddings=True),
    "Qwen2.5-7B": _dense("qwen2", 28, 3584, 18944, (28, 4), vocab_size=152064),
    "Qwen2.5-72B": _dense("qwen2", 80, 8192, 29568, (64, 8), vocab_size=152064),
    "Qwen3-4B": _dense("qwen3", 36, 2560, 9728, (32, 8), tie_word_embeddings=True),
    "Qwen3-8B": _dense("qwen3", 36, 4096, 12288, (32, 8)),
    "Qwen3-14B": _dense("qwen3", 40, 5120, 17408, (40, 8)),
    "Qwen3-32B": _dense("qwen3", 64, 5120, 25600, (64, 8)),
    "Qwen3-30B-A3B": _dense(
        *("qwen3_moe", 48, 2048, 6144, (32, 4)),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "Llama-3-8B": _dense("llama", 32, 4096, 14336, (32, 8), **_LLAMA),
    "Llama-3-70B": _dense("llama", 80, 8192, 28672, (64, 8), **_LLAMA),
}


def describe(name: str) -> tuple[dict[str, Any], Shapes]:
    """Its config.json and its tensors, as transformers saves them."""
    config = transformers.AutoConfig.for_model(**MODELS[name], dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    shapes = {
        part: ("BF16", shape)
        for tensor, value in model.named_parameters()
        for part, shape in _as_saved(tensor, tuple(value.shape))
    }
    return json.loads(config.to_json_string()), shapes


def _as_saved(
    name: str, shape: tuple[int, ...]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Experts are fused in memory, and saved one by one."""
    module, _, matrix = name.rpartition(".")
    if not module.endswith(".experts"):
        yield name, shape
        return
    parts = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
    for expert in range(shape[0]):
        for part in parts:
            yield f"{module}.{expert}.{part}.weight", (shape[1] // len(parts), shape[2])


def in_awq(shapes: Shapes) -> Shapes:
    packed: Shapes = {}
    for name, (_, shape) in shapes.items():
        if not re.search(r"_proj\.weight$", name):
            packed[name] = "F16", shape
            continue
        layer, (outputs, inputs) = name.removesuffix("weight"), shape
        packed[f"{layer}qweight"] = "I32", (inputs, outputs // 8)
        packed[f"{layer}qzeros"] = "I32", (inputs // _AWQ_GROUP, outputs // 8)
        packed[f"{layer}scales"] = "F16", (inputs // _AWQ_GROUP, outputs)
    return packed


def write(folder: Path, config: Mapping[str, Any], shapes: Shapes) -> list[Path]:
    """Returns the shards."""
    headers: list[dict[str, Any]] = [{}]
    ends = [0]
    for name, (dtype, shape) in shapes.items():
        if ends[-1] > _SHARD_BYTES:
            headers.append({})
            ends.append(0)
        start = ends[-1]
        ends[-1] += math.prod(shape) * _ITEM_BYTES[dtype]
        entry = {"dtype": dtype, "shape": shape, "data_offsets": (start, ends[-1])}
        headers[-1][name] = entry
    folder.mkdir(parents=True, exist_ok=True)
    shards: list[Path] = []
    homes: dict[str, str] = {}
    for number, (header, end) in enumerate(zip(headers, ends, strict=True), 1):
        shards.append(folder / f"model-{number:05}-of-{len(headers):05}.safetensors")
        homes |= dict.fromkeys(header, shards[-1].name)
        text = json.dumps(header).encode()
        with shards[-1].open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    index = {"metadata": {"total_size": sum(ends)}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return shards
