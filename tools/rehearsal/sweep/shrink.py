"""Shrink the default config of an architecture of transformers.

Head sizes stay, since they choose the kernels. Everything else is made as small as it
can be, and alike across architectures, so that they share compiled Triton kernels.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from tools.rehearsal.tokenizer import TOKEN_IDS, VOCABULARY_SIZE

Fields = dict[str, Any]

_HEADS, _WIDTH, _LAYERS, _PATCHES_PER_SIDE = 2, 256, 2, 8
_HEAD_COUNTS = (
    *("num_attention_heads", "num_heads", "n_head"),
    *("encoder_attention_heads", "decoder_attention_heads"),
)
_KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "swa_num_key_value_heads")
# Qwen2-VL's tower has the first two, of which the second is the width of its output.
_WIDTHS = ("embed_dim", "hidden_size", "d_model", "n_embd")
_DEPTHS = (
    *("num_hidden_layers", "n_layer", "num_layers", "depth"),
    *("encoder_layers", "decoder_layers"),
)
# In a tower's config: the width of the language model.
_OUTPUT_WIDTHS = ("out_hidden_size", "text_hidden_size", "output_dim")
_LIMITS = {
    name: limit
    for limit, names in {
        VOCABULARY_SIZE: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
        256: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp "
        "dense_intermediate_size encoder_ffn_dim decoder_ffn_dim projection_dim "
        "first_dense_intermediate_size projector_hidden_size projection_hidden_dim "
        "alignment_intermediate_size projection_intermediate_size moe_hidden_size",
        128: "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size "
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size "
        "shared_experts_intermediate_size share_expert_dim q_lora_rank o_lora_rank",
        64: "num_position_embeddings hidden_size_per_layer_input",
        # Shorter than the prompt, and longer than an image, as the real ones are.
        18: "sliding_window sliding_window_size",
        16: "attention_chunk_size",
        8: "num_experts num_local_experts n_routed_experts moe_num_experts",
        2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
        "n_group linear_num_value_heads linear_num_heads index_n_heads "
        "swa_num_attention_heads num_sliding_attention_heads sliding_window_pattern "
        "_sliding_window_pattern global_attn_every_n_layers no_rope_layer_interval "
        "global_attention_every_n_layers",
        1: "topk_group first_k_dense_replace num_dense_layers linear_num_key_heads",
        0: "num_nextn_predict_layers",
    }.items()
    for name in names.split()
}
_COMMON_TOKENS = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos")}
_EXCEPTIONS = tomllib.loads(Path(__file__).with_name("configs.toml").read_text())


def small_config(
    architecture: str, token_ids: Mapping[str, int] | None = None, **changes: Any
) -> Any:
    """`token_ids` are by a tokenizer's names, such as image_token."""
    config_class = getattr(transformers, architecture).config_class
    common = {name: TOKEN_IDS[token] for name, token in _COMMON_TOKENS.items()}
    fields = _shrink(config_class().to_dict(), common | dict(token_ids or {}))
    return config_class.from_dict(_merged(fields, changes))


def exceptions(model_type: str) -> Fields:
    """The type's entry in configs.toml."""
    own = _EXCEPTIONS.get(model_type, {})
    return _merged(exceptions(own["like"]), own) if "like" in own else own


def _shrink(fields: Fields, token_ids: Mapping[str, int]) -> Fields:
    own = exceptions(fields.get("model_type", ""))
    fields = _merged(fields, own.get("published", {}))
    # It is by the numbers of the full model's layers, and is derived again.
    fields.pop("per_layer_config", None)
    small = fields | _fewer_layers(fields) | _fewer_heads(fields)
    for name, value in small.items():
        token = name.removesuffix("_id").removesuffix("_index")
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = _shrink(value, token_ids)
        elif name in _LIMITS and isinstance(value, int):
            small[name] = min(value, _LIMITS[name])
        elif name in _LIMITS and isinstance(value, list):
            small[name] = [min(each, _LIMITS[name]) for each in value]
        elif token in token_ids:
            small[name] = token_ids[token]
        elif token.endswith("_token") and token != name and isinstance(value, int):
            small[name] = VOCABULARY_SIZE - 1 - value % 16  # one that is unused
    small |= _smaller_image(small)
    _fit_towers(small)
    for name in own.get("dropped", ()):
        del small[name]
    return _merged(small, own.get("shrunk", {}))


def _merged(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> Fields:
    merged = dict(fields)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _merged(fields[name], value) if is_nested else value
    return merged


def _present(names: tuple[str, ...], fields: Fields) -> list[str]:
    return [name for name in names if fields.get(name)]


def _fewer_layers(fields: Fields) -> Fields:
    """A list with an entry for each layer keeps one of each kind."""
    if not (depths := _present(_DEPTHS, fields)):
        return {}
    kinds = {
        name: list(dict.fromkeys(value))
        for name, value in fields.items()
        if isinstance(value, list) and len(value) == fields[depths[0]] > 4
    }
    # Those that differ in every entry are the layers' own numbers.
    counts = (len(each) for name, each in kinds.items() if each != fields[name])
    depth = max([_LAYERS, *counts])
    lists = {name: (each + depth * each[-1:])[:depth] for name, each in kinds.items()}
    return lists | dict.fromkeys(depths, depth)


def _fewer_heads(fields: Fields) -> Fields:
    counts, widths = _present(_HEAD_COUNTS, fields), _present(_WIDTHS, fields)
    if not (counts and widths):
        return {}
    heads, width = fields[counts[0]], fields[widths[0]]
    head_size = fields.get("head_dim") or width // heads
    is_latent = "kv_lora_rank" in fields
    is_split_among_heads = width == heads * head_size and not is_latent
    small = dict.fromkeys(counts, _HEADS)
    small[widths[0]] = _HEADS * head_size if is_split_among_heads else _WIDTH
    for name in _present(_KV_HEAD_COUNTS, fields):
        small[name] = _HEADS if fields[name] == heads else 1
    return small


def _smaller_image(fields: Fields) -> Fields:
    if "image_size" not in fields or "patch_size" not in fields:
        return {}
    patch, size = fields["patch_size"], fields["image_size"]
    side = _PATCHES_PER_SIDE * (patch if isinstance(patch, int) else patch[0])
    return {"image_size": side if isinstance(size, int) else [side, side]}


def _fit_towers(fields: Fields) -> None:
    if not (text := fields.get("text_config")):
        return
    for name, tower in fields.items():
        if name.endswith("_config") and isinstance(tower, dict):
            outputs = _present(_OUTPUT_WIDTHS, tower)
            tower |= dict.fromkeys(outputs, text["hidden_size"])
