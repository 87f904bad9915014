"""Quantized checkpoints on the GPU engine and a mocked V100, with no flag to choose
our kernels. Every answer is held to transformers on the dequantized weights."""

import dataclasses
from functools import partial

import pytest

from tests.quant import rehearsed
from tests.quant.checkpoints import edit_config, write_quantized
from tests.quant.recipes import AWQ, FP8, GPTQ, Mixed, ModelOpt, compressed_fp8, packed
from tests.quant.sources import DENSE_THEN_EXPERTS
from tools.rehearsal import families, features
from tools.rehearsal.checkpoints import write_checkpoint
from tools.rehearsal.machine import Cards

SMALL = {
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "num_gpu_blocks_override": 32,
}
EXHAUSTIVE = pytest.mark.exhaustive
DENSE = {"WeightOnlyKernel": 8}
SPARSE = {"WeightOnlyKernel": 4, "GroupedExperts": 2}
# As in Qwen3-30B-A3B on four cards, a rank's part ends in the middle of a group.
CUT_GROUPS = dataclasses.replace(
    families.QWEN3_MOE,
    config={**families.QWEN3_MOE.config, "moe_intermediate_size": 384},
)


@pytest.fixture
def rehearse(v100, tmp_path):
    def run(
        family, recipe, feature=features.text, edit=None, environment=None, **arguments
    ):
        write_checkpoint(family, tmp_path / "source")
        pair = write_quantized(tmp_path / "source", recipe, tmp_path)
        if edit:
            edit_config(pair.quantized, quantization_config=recipe.config() | edit)
        call = partial(rehearsed.answer, family, pair, SMALL | arguments, feature)
        cards = Cards(arguments.get("tensor_parallel_size", 1))
        record = v100.run(call, cards=cards, environment=environment)
        return record

    return run


def assert_served(record, *kernels):
    assert record.problems == []
    assert record.result == list(kernels)
    ops = {
        "WeightOnlyKernel": "longtail::weight_only_matmul",
        "GroupedExperts": "longtail::expert_matmul",
    }
    assert record.names("op") & {*ops.values()} == {
        op for name, op in ops.items() if name in kernels[0]
    }


# CI reaches AWQ, GPTQ, compressed-tensors and FP8 through the tests further down.
@pytest.mark.parametrize(
    ("family", "recipe", "kernels"),
    [
        pytest.param(
            families.QWEN2_5, AWQ(128), DENSE, id="awq-was-refused", marks=EXHAUSTIVE
        ),
        pytest.param(
            families.LLAMA,
            GPTQ(8, 128),
            DENSE,
            id="gptq-8-had-no-kernel",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            families.QWEN3_MOE,
            GPTQ(4, 128),
            SPARSE,
            id="gptq-4-printed-!",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            families.QWEN3,
            compressed_fp8("tensor", "static"),
            DENSE,
            id="compressed-fp8",
            marks=EXHAUSTIVE,
        ),
        pytest.param(families.QWEN3_MOE, None, {"GroupedExperts": 2}, id="fp16"),
    ],
)
def test_each_format_reaches_our_kernels(rehearse, family, recipe, kernels):
    assert_served(rehearse(family, recipe), kernels)


def test_4_bit_experts_start_on_two_cards(rehearse):
    """Qwen3-30B-A3B in compressed-tensors did not start."""
    record = rehearse(CUT_GROUPS, packed(4, 128), tensor_parallel_size=2)
    assert_served(record, SPARSE, SPARSE)


def test_compiled_and_in_cuda_graphs(rehearse):
    """In FP8 blocks, for which upstream also turns on its fusions with quantization."""
    record = rehearse(families.QWEN3_MOE, FP8("block"), enforce_eager=False)
    assert_served(record, SPARSE)
    assert "Graph capturing finished" in record.log


def test_gemma_3_with_float32_activations(rehearse):
    record = rehearse(
        families.GEMMA3,
        packed(4, 32),
        dtype="float32",
        kv_cache_dtype="float16",
        limit_mm_per_prompt={"image": 0},
    )
    assert_served(record, DENSE)


def test_lora_on_quantized_layers_and_experts(rehearse):
    lora = {"enable_lora": True, "max_lora_rank": 8}
    record = rehearse(DENSE_THEN_EXPERTS, AWQ(128), features.lora, **lora)
    assert_served(record, {"WeightOnlyKernel": 6, "GroupedExperts": 1})


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_reloaded_weights_are_packed_again(rehearse, mode):
    """In activation order, and with qkv_proj in three parts."""
    record = rehearse(
        families.QWEN3_MOE,
        Mixed(GPTQ(8, 32), GPTQ(4, 64, desc_act=True), "v_proj"),
        rehearsed.text_after_reload,
        environment={"VLLM_RELOAD_MODE": mode},
    )
    assert_served(record, SPARSE | {"WeightOnlyKernel": 8})


@pytest.mark.exhaustive
def test_qwen3_5_with_its_partly_fused_projections(rehearse):
    record = rehearse(
        families.QWEN3_5,
        AWQ(128),
        edit={"modules_to_not_convert": ["visual", "in_proj_a", "in_proj_b"]},
        language_model_only=True,
    )
    layers = families.QWEN3_5.config["text_config"]["layer_types"]
    assert_served(record, {"WeightOnlyKernel": 4 * len(layers)})


def test_another_algorithm_is_refused_before_the_weights_load(rehearse):
    record = rehearse(families.LLAMA, ModelOpt("FP8"), edit={"quant_algo": "MXFP8"})
    assert "quant_algo MXFP8" in record.error
    assert "Loading safetensors" not in record.log
