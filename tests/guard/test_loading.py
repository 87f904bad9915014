"""Start-up, on the real loader: what it refuses, and what it must let pass."""

import json
import re
import shutil
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.model_loading import loaded
from tests.checkpoint.test_weight_files import POINTER
from tests.guard import architectures
from tests.guard.loads import editing, refusal
from tests.quant.checkpoints import edit_config, write_quantized
from tests.quant.recipes import AWQ, FP8, GPTQ, packed
from tools.rehearsal.sweep.checkpoints import save_model
from vllm.longtail.guard.weights.watcher import overflowing_peak

LAYER = "model.layers.1"
OFF = {"additional_config": {"longtail": {"check_weights": False}}}
OUR_KERNELS = {"linear_backend": "volta", "moe_backend": "volta"}
RECIPES = {
    "awq": AWQ(32),
    "gptq": GPTQ(4, 32),
    "w4a16": packed(4, 32),
    "fp8": FP8("tensor", "static"),
}
# vLLM's own code for a model, and transformers' code.
IMPLEMENTATIONS = pytest.mark.parametrize("model_impl", ["vllm", "transformers"])


def says(message, *parts):
    assert message, "the model loaded"
    for part in parts:
        assert part in message


def quantized(source, recipe):
    return write_quantized(source, RECIPES[recipe], source / "../pair").quantized


@IMPLEMENTATIONS
def test_a_healthy_model_loads(loader, dense, model_impl):
    assert loader(refusal, dense, model_impl=model_impl) is None


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        (f"{LAYER}.mlp.down_proj.weight", f"{LAYER}.mlp.down_proj.weight\n"),
        ("model.embed_tokens.weight", "model.embed_tokens.weight\n"),
        ("lm_head.weight", 'set "tie_word_embeddings": true'),
        ("model.norm.weight", "model.norm.weight\n"),
        (f"{LAYER}.self_attn.k_proj.weight", "qkv_proj.weight (lacks shard k)"),
        (f"{LAYER}.mlp.up_proj.weight", "gate_up_proj.weight (lacks shard 1)"),
    ],
)
def test_an_unfilled_parameter_is_named(loader, dense, lost, named):
    with editing(dense) as tensors:
        del tensors[lost]
    says(loader(refusal, dense), "nothing filled (1)", named, "Likely cause")


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        (["5.down_proj"], "w2_weight (lacks expert 5)"),
        (["5.up_proj"], "w13_weight (lacks half of expert 5)"),
        (["2.gate_proj", "2.up_proj"], "w13_weight (lacks expert 2)"),
        ([f"{n}.up_proj" for n in range(8)], "(lacks half of expert 0, half of"),
    ],
)
def test_an_unfilled_expert_is_named(loader, experts, lost, named):
    with editing(experts) as tensors:
        for name in lost:
            del tensors[f"{LAYER}.mlp.experts.{name}.weight"]
    says(loader(refusal, experts), "nothing filled (1)", named)


@IMPLEMENTATIONS
@pytest.mark.parametrize("layer", ["self_attn.q_proj", "mlp.down_proj"])
def test_a_dropped_bias_is_named_unless_it_is_zero(loader, dense, layer, model_impl):
    name = f"{LAYER}.{layer}.bias"
    for make, is_refused in ((torch.ones, True), (torch.zeros, False)):
        with editing(dense) as tensors:
            tensors[name] = make(len(tensors[f"{LAYER}.{layer}.weight"]))
        message = loader(refusal, dense, model_impl=model_impl)
        assert (f"nothing consumed (1):\n    {name}" in str(message)) == is_refused


def test_a_bias_of_a_tied_head_is_not_dropped(loader, dense):
    edit_config(dense, tie_word_embeddings=True)
    with editing(dense) as tensors:
        tensors["lm_head.bias"] = tensors.pop("lm_head.weight")[:, 0].clone()
    says(loader(refusal, dense), "lm_head.bias")


def test_scales_that_the_config_does_not_mention_are_not_dropped(loader, experts):
    name = f"{LAYER}.self_attn.o_proj.weight_scale"
    with editing(experts) as tensors:
        tensors[name] = torch.tensor(0.01)
    says(loader(refusal, experts), name, "quantization_config")


@IMPLEMENTATIONS
def test_a_matrix_larger_than_the_config_says_is_not_cut(loader, dense, model_impl):
    width = json.loads((dense / "config.json").read_text())["intermediate_size"]
    edit_config(dense, intermediate_size=width // 2)
    message = loader(refusal, dense, model_impl=model_impl)
    says(message, "only a part", f"{LAYER}.mlp.down_proj.weight", "intermediate_size")


def test_a_tensor_with_no_place_is_named(loader, dense):
    edit_config(dense, num_hidden_layers=1, layer_types=["full_attention"])
    says(loader(refusal, dense), f"(1):\n    {LAYER}.", "config.json describes another")


@pytest.mark.parametrize("value", [1e5, -1e5, float("inf"), float("nan")])
@pytest.mark.parametrize("part", ["self_attn.v_proj", "input_layernorm"])
def test_a_weight_beyond_fp16_is_named(loader, dense, part, value):
    name = f"{LAYER}.{part}.weight"
    with editing(dense) as tensors:
        tensors[name] = tensors[name].bfloat16()
        tensors[name].view(-1)[-1] = value
    message = loader(refusal, dense)
    says(message, "do not fit fp16", f"{name} (reaches", "--dtype bfloat16")


@pytest.mark.parametrize(("value", "fits"), [(65519.0, True), (65520.0, False)])
def test_the_limit_is_where_fp16_rounds_to_infinity(value, fits):
    values = torch.tensor([[1.0, value]])
    for stored in (values.half(), values.half().to("meta")):
        assert overflowing_peak(stored, values) == (None if fits else value)


def test_a_large_weight_loads_in_a_wider_type(loader, dense):
    with editing(dense) as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"].bfloat16() * 1e5
    assert loader(refusal, dense, dtype="float32") is None


def test_needless_tensors_are_left_over(loader, experts):
    with editing(experts) as tensors:
        for name in ("rotary_emb.inv_freq", "rotary_emb.cos_cached"):
            tensors[f"{LAYER}.self_attn.{name}"] = torch.ones(4)
        tensors[f"{LAYER}.self_attn.o_proj.input_scale"] = torch.ones(1)
    assert loader(refusal, experts) is None


def test_a_draft_layer_is_left_over(loader, tmp_path):
    loader(save_model, "DeepseekV3ForCausalLM", tmp_path)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    with editing(tmp_path) as tensors:
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[name.replace(".1.", ".2.", 1)] = tensors[name].clone()
        tensors["model.layers.2.shared_head.head.weight"] = torch.ones(512, 128)
    assert loader(refusal, tmp_path, dtype="bfloat16") is None


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantized_experts_and_layers_are_held_to_account(loader, experts, recipe):
    folder = quantized(experts, recipe)
    assert loader(refusal, folder, **OUR_KERNELS) is None
    with editing(folder) as tensors:
        for name in list(tensors):
            if re.search(r"1.self_attn.v_proj.*scale|0.mlp.experts.3.up_", name):
                del tensors[name]
    message = loader(refusal, folder, **OUR_KERNELS)
    says(message, "(lacks shard v)", "half of expert 3)", "quantization_config")


def test_gptq_may_leave_its_order_over_only_if_it_is_plain(loader, dense):
    folder, name = quantized(dense, "gptq"), f"{LAYER}.mlp.down_proj.g_idx"
    with editing(folder) as tensors:
        tensors[name] = tensors[name].flip(0)
    says(loader(refusal, folder, **OUR_KERNELS), name, "desc_act")


@contextmanager
def as_stage(rank, config):
    group = SimpleNamespace(
        rank_in_group=rank,
        world_size=2,
        is_first_rank=rank == 0,
        is_last_rank=rank == 1,
    )
    with mock.patch("vllm.distributed.parallel_state._PP", group):
        yield


@IMPLEMENTATIONS
def test_a_pipeline_stage_answers_for_its_own_layers(loader, dense, model_impl):
    with editing(dense) as tensors:
        del tensors[f"{LAYER}.mlp.down_proj.weight"]
    first, second = (
        loader(refusal, dense, pretend=partial(as_stage, rank), model_impl=model_impl)
        for rank in (0, 1)
    )
    assert first is None
    says(second, "nothing filled (1)")


@contextmanager
def as_expert_rank(rank, config):
    group = SimpleNamespace(
        rank_in_group=rank, world_size=2, device_group=mock.Mock(size=lambda: 2)
    )
    config.parallel_config.enable_expert_parallel = True
    config.parallel_config.tensor_parallel_size = 2
    with mock.patch.multiple("vllm.distributed.parallel_state", _TP=group, _EP=group):
        yield


def test_a_rank_answers_for_its_own_experts(loader, experts):
    with editing(experts) as tensors:
        del tensors[f"{LAYER}.mlp.experts.6.down_proj.weight"]
    first, second = (
        loader(refusal, experts, pretend=partial(as_expert_rank, rank))
        for rank in (0, 1)
    )
    assert first is None
    says(second, "w2_weight (lacks expert 6)")


@IMPLEMENTATIONS
def test_an_embedding_model_leaves_the_head_over(loader, dense, model_impl):
    arguments = {"runner": "pooling", "convert": "embed", "model_impl": model_impl}
    assert loader(refusal, dense, **arguments) is None


def test_a_tower_that_is_off_is_left_over(loader, tmp_path):
    loader(save_model, "Qwen2VLForConditionalGeneration", tmp_path)
    with editing(tmp_path) as tensors:
        del tensors["visual.blocks.0.attn.proj.weight"]
    off = {"image": 0, "video": 0}
    assert loader(refusal, tmp_path, limit_mm_per_prompt=off) is None
    says(loader(refusal, tmp_path), "visual.blocks.0.attn.proj.weight")


def _refusal_by_a_streaming_loader(folder):
    """Like upstream's streamers and tensorizer, it has no check of its own."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader("streamed")
    class Streamer(BaseModelLoader):
        download_model = None

        def load_weights(self, model, model_config):
            for item in load_file(folder / "model.safetensors").items():
                model.load_weights([item])

    return refusal(folder, load_format="streamed")


def test_another_loader_is_held_to_account(loader, dense):
    assert loader(_refusal_by_a_streaming_loader, dense) is None
    with editing(dense) as tensors:
        del tensors[f"{LAYER}.self_attn.q_proj.weight"]
    says(loader(_refusal_by_a_streaming_loader, dense), "(lacks shard q)")


def _save_sharded_state(folder):
    with loaded(folder, dtype="float32", pretend=_without_repacking) as (model, _):
        state = model.state_dict()
    state["model.norm.weight"][0] = 1e5
    save_file(state, folder / "model-rank-0-part-0.safetensors")


def _without_repacking(config):
    base_loader = "vllm.model_executor.model_loader.base_loader"
    return mock.patch(f"{base_loader}.process_weights_after_loading")


def test_a_saved_state_must_fit_fp16_too(loader, dense):
    loader(_save_sharded_state, dense)
    message = loader(refusal, dense, load_format="sharded_state")
    says(message, "do not fit fp16", "model.norm.weight")
    assert loader(refusal, dense, load_format="sharded_state", dtype="float32") is None


def _online(folder):
    """The cpu wheel has no kernel for it, so this stops before the quantizing."""
    method = "vllm.model_executor.layers.quantization.online.fp8"
    with (
        mock.patch(f"{method}.init_fp8_linear_kernel"),
        mock.patch(
            f"{method}.Fp8PerTensorOnlineLinearMethod.process_weights_after_loading"
        ),
        mock.patch("vllm.platforms.current_platform.verify_quantization"),
    ):
        return refusal(folder, quantization="fp8_per_tensor")


def test_weights_quantized_as_they_load_are_held_to_account(loader, dense):
    assert loader(_online, dense) is None
    with editing(dense) as tensors:
        del tensors[f"{LAYER}.mlp.up_proj.weight"]
        tensors[f"{LAYER}.mlp.down_proj.weight"][0, 0] = torch.inf
    says(loader(_online, dense), "(lacks shard 1)", "do not fit fp16")


def test_a_pointer_is_named_but_a_dummy_load_needs_no_weights(loader, dense):
    (dense / "model.safetensors").write_text(POINTER)
    says(loader(refusal, dense), "Git LFS pointers", "model.safetensors")
    assert loader(refusal, dense, load_format="dummy") is None


def _refusal_from_the_cache(cache):
    with mock.patch.multiple(
        "huggingface_hub.constants", HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True
    ):
        return refusal("owner/model")


def test_a_truncated_download_is_named(loader, dense, tmp_path):
    repository, commit = tmp_path / "cache/models--owner--model", "a" * 40
    snapshot = shutil.copytree(dense, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    weights = snapshot / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    says(loader(_refusal_from_the_cache, tmp_path / "cache"), "truncated", commit)


def test_the_switch_turns_it_off(loader, dense):
    with editing(dense) as tensors:
        del tensors[f"{LAYER}.mlp.down_proj.weight"]
    says(loader(refusal, dense), json.dumps(OFF["additional_config"]))
    assert loader(refusal, dense, **OFF) is None


# Between them: every style of loader, tied and untied, fused and padded.
@pytest.mark.parametrize(
    "architecture",
    [
        "BertForSequenceClassification",
        "GPT2LMHeadModel",
        "GptOssForCausalLM",
        "Phi3ForCausalLM",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in (
                *("CohereForCausalLM", "FalconH1ForCausalLM", "Gemma2ForCausalLM"),
                *("LlamaForCausalLM", "MixtralForCausalLM"),
                "WhisperForConditionalGeneration",
            )
        ),
    ],
)
def test_other_architectures_load_only_when_whole(loader, architecture):
    whole, lost, damaged = loader(architectures.verdicts, architecture)
    assert whole is None
    assert damaged, lost
