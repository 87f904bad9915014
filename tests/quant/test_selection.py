"""Which kernels a layer gets, and what is refused before any weight is read."""

from types import SimpleNamespace

import pytest
import torch

from tests.quant.layers import (
    as_rank,
    build_experts,
    finish,
    load,
    random_matrix,
    read_config,
)
from tests.quant.recipes import AWQ, FP8, GPTQ, Compressed, packed
from vllm.config import KernelConfig, LoRAConfig, VllmConfig
from vllm.longtail.quant import backends, selection
from vllm.longtail.quant.experts import GroupedExperts
from vllm.longtail.quant.linear import WeightOnlyLinearMethod
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config

NAME = "model.layers.0.mlp.down_proj"
INT8_INPUTS = {"num_bits": 8, "strategy": "token", "dynamic": True}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
HADAMARD = {"config_groups": {"u": {"type": "hadamard", "apply": []}}}


@pytest.fixture
def sm70_wheel(monkeypatch):
    monkeypatch.setattr(backends, "wheel_kernel_families", lambda: ("volta",))


def linear(fields, inputs=256, outputs=64):
    config = read_config(fields)
    return RowParallelLinear(inputs, outputs, False, quant_config=config, prefix=NAME)


def unquantized_linear():
    return RowParallelLinear(256, 64, False)


def experts(fields, width=128):
    return build_experts(fields, 4, 2, 128, width)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (GPTQ(4, 128).config() | {"desc_act": True}, "desc_act=True"),
        (GPTQ(3, 128).config(), "bits=3"),
        (GPTQ(4, 128, version="marlin").config(), "checkpoint_format 'marlin'"),
        (GPTQ(4, 128).config() | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ(4, 16).config(), f"{NAME}: its groups of 16"),
        (AWQ(128).config() | {"version": "GEMV"}, "version 'GEMV'"),
        (packed(3, 128).config(), "int3 per-group weights"),
        (Compressed(packed(8).weights, INT8_INPUTS).config(), "int8 per-token inputs"),
        (Compressed(NVFP4).config(), "float4 per-tensor_group weights"),
        (packed(4, 128).config() | {"transform_config": HADAMARD}, "has transforms"),
    ],
)
def test_formats_that_are_refused(fields, reason):
    with as_rank(), pytest.raises(ValueError, match=reason):
        linear(fields)


def test_grouped_act_order_is_refused_in_compressed_tensors_too():
    fields = packed(4, 128).config()
    fields["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    with as_rank(), pytest.raises(ValueError, match="actorder='group'"):
        linear(fields)


def test_act_order_with_one_group_changes_nothing_and_runs():
    with as_rank():
        layer = linear(GPTQ(4, -1).config() | {"desc_act": True})
    assert isinstance(layer.quant_method, WeightOnlyLinearMethod)


@pytest.mark.parametrize(
    ("rank", "shape", "reason"),
    [
        ({"ranks": 4}, {"inputs": 192}, "each rank has 48 .*--tensor-parallel-size"),
        ({}, {"outputs": 60}, "a side of 60"),
        ({"dtype": torch.bfloat16}, {}, "bfloat16. Pass --dtype float16"),
    ],
)
def test_layers_that_are_refused(rank, shape, reason):
    with as_rank(**rank), pytest.raises(ValueError, match=reason):
        linear(GPTQ(4, 64).config(), **shape)


def test_batch_invariance_is_refused(monkeypatch):
    with as_rank(), pytest.raises(ValueError, match="Unset VLLM_BATCH_INVARIANT"):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        linear(AWQ(64).config())


@pytest.mark.parametrize(
    "fields",
    [
        AWQ(64).config() | {"modules_to_not_convert": ["mlp"]},
        GPTQ(4, 64).config() | {"dynamic": {"-:.*mlp": {}}},
        packed(4, 64).config(["re:.*mlp.*"]),
        FP8("block").config([NAME, "mlp.experts"]),
    ],
)
def test_layers_that_the_checkpoint_skips_stay_unquantized(fields):
    with as_rank():
        assert isinstance(linear(fields).quant_method, UnquantizedLinearMethod)
        assert experts(fields).quant_method.experts_cls is GroupedExperts


@pytest.mark.parametrize("stored", [["gate_up_proj"], ["gate_proj", "up_proj"]])
def test_a_fused_gptq_layer_may_be_stored_whole_or_in_parts(stored):
    listed = {"modules_in_block_to_quantize": [f"mlp.{name}" for name in stored]}
    config = read_config(GPTQ(4, 64).config() | listed)
    config.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}
    with as_rank():
        layer = unquantized_linear()
        assert config.scheme_of(layer, "model.layers.0.mlp.gate_up_proj")
        assert not config.scheme_of(layer, NAME)


def test_a_wrong_group_size_in_the_config_is_an_error():
    """Upstream's loader would take the first half of the scales."""
    stored, _ = GPTQ(4, 64).quantize(random_matrix(64, 256))
    with as_rank(), pytest.raises(ValueError, match=f"{NAME} .* means 2 groups"):
        load(linear(GPTQ(4, 128).config()), stored)


def test_a_layer_with_no_scales_is_an_error():
    with as_rank(), pytest.raises(ValueError, match=f"{NAME} has missing or NaN"):
        layer = linear(FP8("block").config())
        load(layer, {"weight": random_matrix(64, 256).to(torch.float8_e4m3fn)})
        finish(layer)


def test_zero_points_in_a_symmetric_checkpoint_are_an_error():
    stored, _ = GPTQ(4, 64, symmetric=False).quantize(random_matrix(64, 256))
    with as_rank(), pytest.raises(ValueError, match=f"{NAME} has zero points"):
        layer = linear(GPTQ(4, 64).config())
        load(layer, stored)
        finish(layer)


@pytest.mark.parametrize("fields", [None, AWQ(64).config()])
@pytest.mark.parametrize(
    ("rank", "width", "reason"),
    [
        ({"dtype": torch.float32}, 128, "float32. Pass --dtype float16"),
        ({"lora_config": LoRAConfig()}, 128, "--lora-target-modules qkv_proj"),
        ({"lora_config": LoRAConfig(target_modules=["experts"])}, 128, "LoRA on"),
        ({"ranks": 4}, 80, "a side of 20"),
    ],
)
def test_selected_experts_that_cannot_run_are_an_error(fields, rank, width, reason):
    with as_rank(**rank), pytest.raises(ValueError, match=reason):
        experts(fields, width)


def test_experts_must_be_whole_blocks_wide():
    with as_rank(), pytest.raises(ValueError, match="224 ends inside a block"):
        experts(FP8("block").config(), 224)


def test_lora_may_adapt_the_other_layers():
    with as_rank(lora_config=LoRAConfig(target_modules=["qkv_proj"])):
        assert experts(None).quant_method.experts_cls is GroupedExperts


def test_the_cpu_wheel_keeps_upstreams_kernels_unless_asked():
    model = SimpleNamespace(dtype=torch.half)
    with as_rank(backend="auto", model_config=model):
        assert experts(None).quant_method.experts_cls is not GroupedExperts
        for fields in (AWQ(64).config(), FP8("block").config()):
            method = read_config(fields).get_quant_method(unquantized_linear(), NAME)
            assert type(method).__module__.startswith("vllm.model_executor")
        # Upstream's method would drop the zero points.
        with pytest.raises(ValueError, match="needs --linear-backend volta"):
            linear(GPTQ(4, 64, symmetric=False).config())
        model.dtype = torch.float32
        with pytest.raises(ValueError, match="needs --linear-backend volta"):
            linear(AWQ(64).config())


def test_the_sm70_wheel_needs_no_flag(sm70_wheel):
    with as_rank(backend="auto"):
        assert isinstance(linear(AWQ(64).config()).quant_method, WeightOnlyLinearMethod)
        assert experts(None).quant_method.experts_cls is GroupedExperts


def test_unquantized_experts_fall_back_to_upstreams(sm70_wheel):
    with as_rank(backend="auto"):
        moe = experts(None).moe_config
    with as_rank(backend="auto", lora_config=LoRAConfig()):
        moe.is_lora_enabled = True
        assert selection.unquantized_experts(moe) is None


def test_quantizing_at_load_on_top_of_a_checkpoint_is_refused():
    config = read_config(AWQ(64).config())
    config.online_quantization_config = object()
    with as_rank(), pytest.raises(ValueError, match="run --quantization-config"):
        config.get_quant_method(unquantized_linear(), NAME)


def test_the_sm70_wheel_has_no_other_quantized_kernels(sm70_wheel):
    with as_rank(backend="marlin"):
        with pytest.raises(ValueError, match="--linear-backend marlin cannot run"):
            linear(AWQ(64).config())
        with pytest.raises(ValueError, match="--moe-backend marlin cannot run"):
            experts(AWQ(64).config())
    with pytest.raises(ValueError, match=r"method moe_wna16: .*no --quantization flag"):
        read_config({"quant_method": "moe_wna16"})


def test_a_plugins_method_is_left_alone(sm70_wheel):
    class PluginConfig(Fp8Config):
        pass

    assert selection.config_class("plugin", PluginConfig) is PluginConfig


def test_asking_for_our_kernels_with_another_method_is_an_error():
    config = SimpleNamespace(
        kernel_config=KernelConfig(linear_backend="volta"),
        quant_config=ModelOptFp8Config.__new__(ModelOptFp8Config),
        model_config=SimpleNamespace(quantization="modelopt"),
    )
    with pytest.raises(ValueError, match="cannot run the quantization method modelopt"):
        selection.check_backends(config)


def test_a_wheel_without_our_kernels(monkeypatch):
    monkeypatch.setattr(backends, "wheel_kernel_families", lambda: ())
    assert type(read_config(FP8("block").config())) is Fp8Config
    with pytest.raises(ValueError, match="only the sm70 and cpu wheels"):
        VllmConfig(kernel_config=KernelConfig(moe_backend="volta"))
