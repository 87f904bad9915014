"""The families that overflow float16, at their real magnitudes, on the cpu engine."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.quant.checkpoints import write_quantized
from tests.quant.engines import assert_agrees, generate
from tests.quant.recipes import AWQ
from tools.rehearsal.checkpoints import write_checkpoint
from tools.rehearsal.families import GEMMA3, GLM4, Family

_GEMMA_TEXT = GEMMA3.config["text_config"]
FAMILIES = [
    pytest.param(
        Family("Gemma 2", "gemma2", _GEMMA_TEXT), marks=pytest.mark.exhaustive
    ),
    Family("Gemma 3", "gemma3_text", _GEMMA_TEXT),
    replace(GLM4, config={**GLM4.config, "tie_word_embeddings": True}),
]
PROMPT = [5, 81, 17, 200, 3, 64, 129, 42]
# As on a V100.
BACKENDS = {"attention_backend": "VOLTA", "linear_backend": "auto"}


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family.model_type)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(request.param, folder)
    return folder


def test_the_activations_are_as_large_as_the_real_ones(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    peaks = {}

    def note(name):
        return lambda _, __, output: peaks.update({name: output.abs().max().item()})

    last = model.model.layers[-1]
    last.register_forward_hook(note("residual"))
    last.self_attn.o_proj.register_forward_hook(note("attention"))
    last.mlp.down_proj.register_forward_hook(note("mlp"))
    model(torch.tensor([PROMPT]))
    if model.config.model_type == "glm4":
        assert min(peaks["attention"], peaks["mlp"]) > 68_700
    else:
        assert peaks["residual"] > 293_000


@pytest.mark.engine
def test_plain_float16_gives_nan(checkpoint):
    off = {"longtail": {"keep_fp16_in_range": False}}
    answer = generate(checkpoint, PROMPT, **BACKENDS, additional_config=off)
    # The guard against non-finite logits has failed the request.
    assert answer.tokens == []


@pytest.mark.engine
def test_ours_matches_float32(checkpoint):
    answer = generate(checkpoint, PROMPT, **BACKENDS)
    assert_agrees(checkpoint, PROMPT, answer.tokens, answer.logprobs, 0.02)


@pytest.mark.exhaustive
def test_4_bit_glm_4_through_our_kernels(tmp_path):
    write_checkpoint(GLM4, tmp_path / "source")
    pair = write_quantized(tmp_path / "source", AWQ(128), tmp_path)
    answer = generate(pair.quantized, PROMPT)
    assert answer.launches[0] > 0
    assert_agrees(pair.dequantized, PROMPT, answer.tokens, answer.logprobs, 0.02)
