"""Hold the length limit to the positions that the model's RoPE table has.

Upstream derives the two apart, and its kernels do not check a position.
"""

from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.transformers_utils.config import iter_rope_parameters

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# These size their tables by the limit, or by model_max_length.
_OWN_TABLES = ("cohere", "hy_v4", "inkling", "nomic_bert", "step5")


def within_rope_table(model: "ModelConfig", limit: int) -> int:
    config = model.hf_text_config
    trained = getattr(config, "max_position_embeddings", None)
    if not isinstance(trained, int) or config.model_type.startswith(_OWN_TABLES):
        return limit
    is_named = model.original_max_model_len not in (None, -1)
    for rope in iter_rope_parameters(config):
        kind = rope["rope_type"]
        if kind == "longrope" and not is_named:
            # Past these, the factors for long texts would apply to short ones too.
            limit = min(limit, rope.get("original_max_position_embeddings") or limit)
        # transformers has no table, but rescales a whole batch for its longest request.
        if kind != "dynamic" and model.using_transformers_backend():
            continue
        if limit <= (rows := _rows(rope, trained)):
            continue
        if not is_named:
            limit = rows
        elif not envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN:
            raise ValueError(
                f"max_model_len is {limit}, but this model's {kind} RoPE has positions "
                f"for {rows} tokens, and longer texts would get wrong answers. Pass "
                f"--max-model-len {rows} or less."
            )
    return limit


def _rows(rope: dict[str, Any], trained: int) -> int:
    factor = rope.get("factor") or 1
    if rope["rope_type"] == "linear":
        return int(trained * factor)
    if "yarn" in rope["rope_type"] or rope["rope_type"] == "deepseek_llama_scaling":
        return int((rope.get("original_max_position_embeddings") or trained) * factor)
    return trained
