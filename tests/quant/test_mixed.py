"""Fused layers whose matrices a config names one by one."""

import pytest
import torch

from tests.quant.layers import (
    as_rank,
    assert_close,
    build_experts,
    finish,
    load,
    random_matrix,
    read_config,
)
from tests.quant.recipes import GPTQ, AutoRound, ModelOpt, preset
from vllm.longtail.quant.configs.stored_matrices import StoredMatrix
from vllm.longtail.quant.linear import WeightOnlyLinearMethod
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
)
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
    record_metadata_for_reloading,
)
from vllm.model_executor.models.utils import WeightsMapper

INPUTS, HEAD = 128, 32
ATTENTION = "model.layers.0.self_attn"
ORDERED = GPTQ(4, 64, desc_act=True)
EIGHT_BITS = {"bits": 8, "group_size": 32}
RULES = {r"-:.*k_proj": {}, r"+:.*v_proj": EIGHT_BITS | {"desc_act": False}}
BY_NAME = {f"{ATTENTION}.k_proj": {"bits": 16}, ".*v_proj.*": EIGHT_BITS}
GROUPS = {
    "q": preset("NVFP4").group("re:.*q_proj")[1],
    "v": preset("W8A8").group("re:.*v_proj")[1],
}
LAYERS = {
    f"{ATTENTION}.q_proj": {"quant_algo": "NVFP4", "group_size": 16},
    f"{ATTENTION}.v_proj": {"quant_algo": "FP8"},
}
# The config, and the recipes of q and v. Each leaves k unquantized.
CASES = {
    "gptqmodel": (ORDERED.config() | {"dynamic": RULES}, ORDERED, GPTQ(8, 32)),
    "auto-round": (
        AutoRound("auto_round:auto_gptq").config() | {"extra_config": BY_NAME},
        *(GPTQ(4, 64), GPTQ(8, 32)),
    ),
    "compressed-tensors": (
        preset("W8A8").config() | {"config_groups": GROUPS},
        *(preset("NVFP4"), preset("W8A8")),
    ),
    "modelopt": (
        ModelOpt("MIXED_PRECISION").config() | {"quantized_layers": LAYERS},
        *(ModelOpt("NVFP4"), ModelOpt("FP8")),
    ),
}


def qkv(config):
    prefix = f"{ATTENTION}.qkv_proj"
    return QKVParallelLinear(INPUTS, HEAD, 4, 2, quant_config=config, prefix=prefix)


def load_last_rank(layer, q, v):
    """Of four, where each holds a copy of one of the two KV heads."""
    weights, biases = [], []
    for shard, heads, recipe in (("q", 4, q), ("k", 2, None), ("v", 2, v)):
        matrix, bias = random_matrix(heads * HEAD, INPUTS), torch.randn(heads * HEAD)
        stored, weight = (
            recipe.quantize(matrix) if recipe else ({"weight": matrix}, matrix)
        )
        load(layer, stored | {"bias": bias}, shard)
        weights.append(weight[-HEAD:].float())
        biases.append(bias[-HEAD:].float())
    return torch.cat(weights), torch.cat(biases)


@pytest.mark.parametrize("name", CASES)
def test_each_matrix_keeps_its_own_format_through_a_reload(name):
    fields, *recipes = CASES[name]
    x = torch.randn(2, INPUTS).half()
    with as_rank(3, 4):
        layer = qkv(read_config(fields))
        layer.parts[1].quant_method.process_weights_after_loading = _keep_for_torch
        record_metadata_for_reloading(layer)
        weight, bias = load_last_rank(layer, *recipes)
        for part in layer.parts:
            finish(part)
        assert_close(layer(x)[0], x.float() @ weight.T + bias)

        initialize_layerwise_reload(layer)
        weight, bias = load_last_rank(layer, *recipes)
        finalize_layerwise_reload(layer, None)
        assert_close(layer(x)[0], x.float() @ weight.T + bias)


def _keep_for_torch(part):
    """The cpu wheel would hand an unquantized weight to oneDNN, beyond any reload."""
    part.cpu_linear = torch.nn.functional.linear


def test_a_first_matrix_that_is_itself_fused():
    """Qwen3.5 stores q, k and v of a gated-delta layer together, and z apart."""
    fields = ORDERED.config() | {"dynamic": {".*in_proj_z": EIGHT_BITS}}
    first, first_values = ORDERED.quantize(random_matrix(128, INPUTS))
    z, z_values = GPTQ(8, 32, desc_act=True).quantize(random_matrix(64, INPUTS))
    x = torch.randn(2, INPUTS).half()
    with as_rank(1, 2):
        layer = MergedColumnParallelLinear(
            *(INPUTS, [32, 32, 64, 64], False),
            quant_config=read_config(fields),
            prefix="linear_attn.in_proj_qkvz",
        )
        load(layer, first, (0, 1, 2))
        load(layer, z, 3)
        for part in layer.parts:
            finish(part)
        rows = (
            first_values[16:32],
            first_values[48:64],
            first_values[96:],
            z_values[32:],
        )
        assert_close(layer(x)[0], x.float() @ torch.cat(rows).T)


def test_rules_that_agree_on_every_part_leave_one_product():
    rules = {r"+:.*\.[qkv]_proj": EIGHT_BITS}
    with as_rank():
        method = qkv(
            read_config(GPTQ(4, 64).config() | {"dynamic": rules})
        ).quant_method
    assert isinstance(method, WeightOnlyLinearMethod)
    assert (method.scheme.bits, method.scheme.group_size) == (8, 32)


def test_rules_are_for_the_checkpoints_names_though_the_model_changes_them():
    config = read_config(GPTQ(4, 64).config() | {"dynamic": {r"+:old\.": EIGHT_BITS}})
    names = [f"old.layers.0.self_attn.{each}_proj" for each in "qkv"]
    config.stored = {name: StoredMatrix(name, is_quantized=True) for name in names}
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"old.": "model."}))
    with as_rank():
        assert qkv(config).quant_method.scheme.bits == 8


def test_a_tensor_that_the_config_gives_no_place_is_an_error():
    fields, recipe, _ = CASES["gptqmodel"]
    with as_rank(), pytest.raises(ValueError, match="has a qweight for shard k"):
        load(
            qkv(read_config(fields)), recipe.quantize(random_matrix(64, INPUTS))[0], "k"
        )


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ({r".*\.2\.down_proj": EIGHT_BITS}, r"3.down_proj and .*2.down_proj are quant"),
        ({r".*up_proj": EIGHT_BITS}, r"gate_proj and .*up_proj are quantized diff"),
        ({r"-:.*down_proj": {}}, "only some of their projections"),
        ({r".*down_proj": {"bits": 3}}, "a dynamic rule gives it 3 bits"),
    ],
)
def test_experts_that_one_product_cannot_take_are_refused(rules, reason):
    with as_rank(), pytest.raises(ValueError, match=reason):
        build_experts(GPTQ(4, 64).config() | {"dynamic": rules}, 4, 2, 128, 128)
