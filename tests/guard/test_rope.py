"""No position that the engine accepts lies past the model's RoPE table."""

import pytest
from transformers import LlamaConfig, Qwen3Config

from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope

TRAINED = 64
ORIGINAL = {"original_max_position_embeddings": 16}
LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, **ORIGINAL}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}


def configure(folder, rope, limit=None, family=Qwen3Config, **fields):
    family(
        architectures=[family.__name__.replace("Config", "ForCausalLM")],
        max_position_embeddings=TRAINED,
        rope_parameters={"rope_theta": 1e4, **rope},
        **fields,
    ).save_pretrained(folder)
    return ModelConfig(str(folder), skip_tokenizer_init=True, max_model_len=limit)


@pytest.mark.parametrize(
    ("kind", "settings", "limit"),
    [
        ("default", {}, 64),
        ("dynamic", {}, 64),
        ("dynamic", {"alpha": 1000.0}, 64),
        ("ntk", {}, 64),
        ("linear", {}, 128),
        ("llama3", LLAMA3, 64),
        ("proportional", {}, 64),
        ("yarn", ORIGINAL, 32),
        ("yarn", {"original_max_position_embeddings": 64}, 64),
        ("deepseek_yarn", ORIGINAL, 32),
    ],
)
def test_each_kind_has_a_row_for_every_position(tmp_path, kind, settings, limit):
    model = configure(tmp_path, {"rope_type": kind, "factor": 2.0, **settings})
    assert model.max_model_len == limit
    with set_current_vllm_config(VllmConfig()):
        rope = get_rope(8, TRAINED, rope_parameters=model.hf_config.rope_parameters)
    assert len(rope.cos_sin_cache) >= limit


def test_longrope_keeps_the_factors_for_short_texts_unless_asked(tmp_path):
    rope = {"rope_type": "longrope", "factor": 4.0, **LONGROPE}
    assert configure(tmp_path, rope).max_model_len == 16
    assert configure(tmp_path, rope, TRAINED).max_model_len == TRAINED


def test_a_trainers_model_max_length_adds_no_positions(tmp_path):
    model = configure(tmp_path, {"rope_type": "default"}, model_max_length=4096)
    assert model.max_model_len == TRAINED


@pytest.mark.parametrize("family", [Qwen3Config, LlamaConfig])
def test_a_limit_past_the_table_is_refused(tmp_path, family):
    with pytest.raises(ValueError, match="Pass --max-model-len 64 or less"):
        configure(tmp_path, {"rope_type": "dynamic", "factor": 2.0}, 128, family)
