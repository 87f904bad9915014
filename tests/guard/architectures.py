"""Shrink an architecture of transformers, and save it with random weights.

`python -m tests.guard.architectures [NAME ...]` tries the loading guard on every one
that vLLM serves: as saved, and then without one tensor, chosen at random.
"""

import collections
import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.guard import loads
from tests.support import harness

_MOST_PARAMETERS = 40_000_000
_LAYERS = 4
_SIZES = {
    name: size
    for size, names in {
        128: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim "
        "out_hidden_size projection_dim intermediate_size ffn_dim n_inner "
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size "
        "encoder_ffn_dim decoder_ffn_dim shared_intermediate_size",
        64: "head_dim global_head_dim moe_intermediate_size expert_ffn_hidden_size "
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size",
        2: "num_attention_heads num_key_value_heads n_head n_heads num_heads "
        "encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_k",
        8: "num_experts num_local_experts n_routed_experts moe_num_experts",
        1: "n_group topk_group first_k_dense_replace",
        _LAYERS: "num_hidden_layers n_layer n_layers num_layers depth encoder_layers "
        "decoder_layers",
        512: "vocab_size vocab_size_per_layer_input",
    }.items()
    for name in names.split()
}


# What published configs have, and transformers' defaults lack.
_PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1},
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "deepseek_v32": {"topk_method": "noaux_tc", "q_lora_rank": 64, "index_n_heads": 2},
    "falcon": {"num_kv_heads": 2, "ffn_hidden_size": 512},
    "gemma3n_text": {"num_kv_shared_layers": 1, "layer_types": 4 * ["full_attention"]},
    "gemma4_text": {"num_kv_shared_layers": 1, "layer_types": 4 * ["full_attention"]},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"attention_bias": True},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 64},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "hy_v3": {"first_k_dense_replace": 1},
    "llama4_text": {"moe_layers": [0, 1, 2, 3]},
    "minimax_m2": {"rotary_dim": 32},
    "nemotron": {"num_key_value_heads": 2, "head_dim": 64},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "xlm-roberta": {"position_embedding_type": "absolute"},
}
_OFF = {"additional_config": {"longtail": {"check_weights": False}}}


def _shrink(fields):
    small = {}
    fields.pop("per_layer_config", None)
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = _shrink(value)
        elif name in _SIZES and type(value) is int:
            small[name] = min(value, _SIZES[name]) if value < 64 else _SIZES[name]
        elif name.endswith("_token_id") and type(value) is int:
            small[name] = value % 500
        elif isinstance(value, list) and len(value) == fields.get("num_hidden_layers"):
            small[name] = value[: _LAYERS - 1] + value[-1:]
        else:
            small[name] = value
    return small | _PUBLISHED.get(fields.get("model_type"), {})


def save(architecture, folder):
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    fields = _shrink(model_class.config_class().to_dict())
    config = model_class.config_class.from_dict(fields)
    with torch.device("meta"):
        if model_class(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it does not shrink")
    model = model_class(config)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # a bias of zeros could be dropped unnoticed
            parameter.data.normal_(std=0.1)
    model.bfloat16().save_pretrained(folder)


def verdicts(architecture):
    """The guard's messages on the whole checkpoint, and on one that lacks a tensor."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save(architecture, folder)
        arguments = {"dtype": "bfloat16", "max_num_batched_tokens": 4096}
        if whole := loads.refusal(folder, **arguments):
            loads.refusal(folder, **arguments | _OFF)  # raises if upstream fails too
        with loads.editing(folder) as tensors:
            lost = random.Random(architecture).choice(sorted(tensors))
            del tensors[lost]
        return whole, lost, whole or loads.refusal(folder, **arguments)


def main(names):
    from vllm import ModelRegistry

    served = set(ModelRegistry.get_supported_archs()) & set(dir(transformers))
    counts = collections.Counter()
    for name in names or sorted(served):
        try:
            whole, lost, damaged = verdicts(name)
        except Exception as error:
            outcome, detail = "not tried", repr(error)[:160]
        else:
            outcome = "REFUSED" if whole else "right" if damaged else "UNNOTICED"
            detail = whole or lost
        counts[outcome] += 1
        print(f"* {name}: {outcome}: {detail}", flush=True)
    print("*", dict(counts))


if __name__ == "__main__":
    harness.prepare_cpu()
    main(sys.argv[1:])
