"""The reference gives what a plain fp32 load in transformers gives, or says why not."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.quant.checkpoints import edit_config, write_gpt_oss, write_quantized
from tests.quant.recipes import (
    AWQ,
    FP8,
    GPTQ,
    AutoRound,
    Mixed,
    ModelOpt,
    OrderedCompressed,
    SlimQuant,
    compressed_fp8,
    packed,
    preset,
)
from tests.quant.sources import GPT_OSS
from tests.vision import checkpoints
from tools.rehearsal import families
from tools.rehearsal.checkpoints import model_class, write_checkpoint
from vllm.longtail.verify.dequantize import dequantized
from vllm.longtail.verify.lazy import LazyTensor
from vllm.longtail.verify.reference import Reference
from vllm.longtail.verify.transcript import Answer, Checkpoint
from vllm.longtail.verify.verdict import CannotCompare

TOKENS = list(range(20, 60))
ANSWER = Answer("text", None, TOKENS[:-3], TOKENS[-3:], [{}] * (len(TOKENS) - 1))
RECIPES = {
    "awq": AWQ(64),
    "gptq": GPTQ(4, 128),
    "gptq-v1-zero-points": Mixed(GPTQ(8, -1, False), GPTQ(4, 128, False)),
    "gptq-v2": GPTQ(8, 64, False, "gptq_v2"),
    "packed": Mixed(packed(8), packed(4, 32, symmetric=False)),
    "compressed-fp8": Mixed(
        compressed_fp8("block"), compressed_fp8("channel", "static")
    ),
    "fp8-per-tensor": FP8("tensor", "static"),
    "fp8-blocks": FP8("block"),
}


def logprobs(folder, **flags):
    return Reference(Checkpoint(str(folder), **flags)).logprobs(ANSWER)


@torch.no_grad()
def assert_same_as_plain(folder, plain, auto=AutoModelForCausalLM):
    model = auto.from_pretrained(
        plain, dtype=torch.float32, attn_implementation="eager"
    )
    expected = model(input_ids=torch.tensor([TOKENS[:-1]])).logits[0].log_softmax(-1)
    torch.testing.assert_close(logprobs(folder), expected, atol=1e-4, rtol=0)


@pytest.fixture
def model(tmp_path):
    # 320 inputs end in the middle of a group of 128.
    family = replace(
        families.QWEN3, config=families.QWEN3.config | {"hidden_size": 320}
    )
    write_checkpoint(family, tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("family", families.FAMILIES, ids=lambda family: family.name)
def test_each_family(family, tmp_path):
    write_checkpoint(family, tmp_path)
    assert_same_as_plain(tmp_path, tmp_path, model_class(family))


@pytest.mark.parametrize("name", RECIPES)
def test_a_quantized_checkpoint_is_its_dequantized_weights(model, name, tmp_path):
    pair = write_quantized(model, RECIPES[name], tmp_path)
    assert_same_as_plain(pair.quantized, pair.dequantized)


def test_quantized_experts_take_no_memory_until_they_run(tmp_path):
    write_checkpoint(families.QWEN3_MOE, tmp_path / "model")
    pair = write_quantized(tmp_path / "model", AWQ(64), tmp_path)
    assert_same_as_plain(pair.quantized, pair.dequantized)
    weights = Reference(Checkpoint(str(pair.quantized)))._model.parameters()
    assert all(isinstance(each, LazyTensor) for each in weights if each.dim() > 1)


@pytest.mark.parametrize(
    "recipe",
    [
        *(GPTQ(4, 32, desc_act=True), OrderedCompressed(packed(4, 32)), SlimQuant()),
        *map(preset, ("NVFP4", "MXFP4", "W8A8", "W4A8")),
        *map(ModelOpt, ("NVFP4", "MXFP4", "FP8", "FP8_PB_WO")),
        *map(AutoRound, ("auto_round", "auto_round:auto_gptq", "auto_round:auto_awq")),
    ],
)
def test_one_matrix_of_each_further_format(recipe):
    parts, values = recipe.quantize(torch.randn(136, 256))
    layer = "mlp.experts.0.up_proj"
    tensors = {f"{layer}.{name}": part for name, part in parts.items()}
    found = dequantized(tensors, recipe.config())
    assert list(found) == [f"{layer}.weight"]
    torch.testing.assert_close(found[f"{layer}.weight"] * 1, values, rtol=1e-6, atol=0)


@pytest.mark.parametrize("strategy", ["tensor", "channel", "block"])
@pytest.mark.parametrize("suffix", ["_scale_inv", "_scale", ".weight_scale"])
def test_stacked_fp8_experts_are_scaled(strategy, suffix):
    recipe, name = FP8(strategy), "mlp.experts.gate_up_proj"
    experts = [recipe.quantize(torch.randn(256, 384) * size) for size in (1, 9)]
    stored = {k: torch.stack([e[0][k] for e in experts]) for k in experts[0][0]}
    tensors = {name: stored.pop("weight"), name + suffix: stored.popitem()[1]}
    (found,) = dequantized(tensors, recipe.config()).values()
    torch.testing.assert_close(found * 1, torch.stack([e[1] for e in experts]))
    torch.testing.assert_close(found[1], experts[1][1])


def test_quantized_weights_are_never_taken_without_their_scales():
    tensors = {"experts.w.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}
    with pytest.raises(CannotCompare, match="scales were not found"):
        dequantized(tensors, FP8("block").config())


def test_gpt_oss(tmp_path):
    write_checkpoint(GPT_OSS, tmp_path / "model")
    pair = write_gpt_oss(tmp_path / "model", tmp_path)
    assert_same_as_plain(pair.quantized, pair.dequantized)


@pytest.mark.parametrize("place", ["hf_quant_config.json", "compression_config"])
def test_a_config_where_early_releases_put_it(model, place, tmp_path):
    is_modelopt = place.endswith(".json")
    recipe = ModelOpt("FP8") if is_modelopt else preset("W8A8", observer="minmax")
    pair = write_quantized(model, recipe, tmp_path)
    edit_config(pair.quantized, quantization_config=None)
    if is_modelopt:
        fields = {"quantization": {"quant_algo": "FP8"}}
        (pair.quantized / place).write_text(json.dumps(fields))
    else:
        edit_config(pair.quantized, compression_config=recipe.config())
    assert_same_as_plain(pair.quantized, pair.dequantized)


def test_shards_of_pickles(model, tmp_path):
    expected = logprobs(model)
    files = {}
    for index, (name, weight) in enumerate(
        load_file(model / "model.safetensors").items()
    ):
        files[name] = f"{index}.bin"
        torch.save({name: weight}, model / files[name])
    (model / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    (model / "model.safetensors").unlink()
    assert torch.equal(logprobs(model), expected)


def test_a_real_head_is_kept_though_the_config_says_tied(model):
    expected = logprobs(model)
    edit_config(model, tie_word_embeddings=True)
    assert torch.equal(logprobs(model), expected)


def test_a_missing_weight_is_not_made_up(model):
    weights = load_file(model / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, model / "model.safetensors")
    with pytest.raises(CannotCompare, match=r"finds no 'model\.norm\.weight'"):
        logprobs(model)


def test_a_checkpoint_s_code_runs_only_if_trusted(model):
    expected = logprobs(model)
    ran = model.parent / "ran"
    (model / "own.py").write_text(
        "from transformers import Qwen3Config, Qwen3ForCausalLM\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class Config(Qwen3Config):\n    model_type = 'novel'\n"
        "class Model(Qwen3ForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(model, model_type="novel", auto_map=classes)
    with pytest.raises(ValueError, match="trust_remote_code"):
        logprobs(model)
    assert not ran.exists()
    assert torch.equal(logprobs(model, trust_remote_code=True), expected)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"a": 1}},
            "transform",
        ),
    ],
)
def test_formats_with_no_reference(config, named):
    with pytest.raises(CannotCompare, match=named):
        dequantized({}, config)


def test_internvl_on_a_language_model_that_transformers_lacks(tmp_path):
    source = checkpoints.save_internvl(tmp_path / "hf", tile=112)
    model = checkpoints.save_original_internvl(tmp_path / "original", source)
    edit_config(model, llm_config={"model_type": "internlm2"})
    with pytest.raises(CannotCompare, match="internlm2"):
        logprobs(model)


def test_a_change_to_a_lazy_weight_is_not_lost_in_silence():
    with pytest.raises(RuntimeError, match="changes its weights"):
        LazyTensor([2, 2], lambda: torch.ones(2, 2)).mul_(2)
