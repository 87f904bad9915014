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
from tests.quant.recipes import (
    AWQ,
    FP8,
    GPTQ,
    AutoRound,
    ModelOpt,
    OrderedCompressed,
    packed,
    preset,
)
from vllm.config import KernelConfig, LoRAConfig, VllmConfig
from vllm.longtail.quant import backends, selection
from vllm.longtail.quant.experts import GroupedExperts
from vllm.longtail.quant.linear import WeightOnlyLinearMethod
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config

NAME = "model.layers.0.mlp.down_proj"
AUTO_ROUND = AutoRound("auto_round:auto_gptq").config()
MIXED = ModelOpt("MIXED_PRECISION").config()
HADAMARD = {"config_groups": {"u": {"type": "hadamard", "apply": []}}}


@pytest.fixture
def sm70_wheel(monkeypatch):
    monkeypatch.setattr(backends, "wheel_kernel_families", lambda: ("volta",))


def model_config(method, stated):
    architecture = SimpleNamespace(quantization_config=stated)
    return SimpleNamespace(quantization=method, model_arch_config=architecture)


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
        (GPTQ(3, 128).config(), "bits=3"),
        (GPTQ(4, 128, version="marlin").config(), "checkpoint_format 'marlin'"),
        (GPTQ(4, 128).config() | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ(4, 16).config(), f"{NAME}: its groups of 16"),
        (AWQ(128).config() | {"version": "GEMV"}, "version 'GEMV'"),
        (packed(3, 128).config(), "int3 per-group weights"),
        (preset("MXFP8").config(), "float8 per-group weights"),
        (ModelOpt("NVFP4_AWQ").config(), "quant_algo NVFP4_AWQ"),
        (MIXED | {"quantized_layers": {NAME: {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        (AUTO_ROUND | {"bits": 2}, "auto-round gives it data_type int, bits 2"),
        (AUTO_ROUND | {"extra_config": {NAME: {"data_type": "mx_fp"}}}, "mx_fp"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (packed(4, 128).config() | {"transform_config": HADAMARD}, "has transforms"),
    ],
)
def test_formats_that_are_refused(fields, reason):
    with as_rank(), pytest.raises(ValueError, match=reason):
        linear(fields)


@pytest.mark.parametrize(
    ("stated", "method", "name"),
    [
        (
            {"quant_method": "modelopt", "quant_algo": "MXFP8"},
            "modelopt_mxfp8",
            "MXFP8",
        ),
        ({"quant_method": "quark"}, "quark", "method quark"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes", "method bitsandbytes"),
        ({"quant_method": "awq"}, "moe_wna16", "moe_wna16: .*no --quantization flag"),
    ],
)
def test_other_methods_are_refused_under_their_writers_names(
    sm70_wheel, stated, method, name
):
    with pytest.raises(ValueError, match=name):
        selection.register_config_class(model_config(method, stated))


@pytest.mark.parametrize("changes", [{"group_size": -1}, {"static_groups": True}])
def test_activation_order_that_scatters_no_group_costs_nothing(changes):
    with as_rank():
        layer = linear(GPTQ(4, 64, desc_act=True).config() | changes)
    assert not layer.quant_method.scheme.is_ordered


def test_group_ids_that_contradict_the_group_size_are_an_error():
    recipe = GPTQ(4, 64, desc_act=True)
    stored, _ = recipe.quantize(random_matrix(64, 256))
    with as_rank(), pytest.raises(ValueError, match="does not put 64 inputs in each"):
        layer = linear(recipe.config())
        load(layer, stored | {"g_idx": stored["g_idx"] // 2})
        finish(layer)


@pytest.mark.parametrize(
    ("recipe", "stored_by", "reason"),
    [
        (preset("W4A8"), preset("W8A8"), "has weights of 8 bits"),
        (ModelOpt("NVFP4"), ModelOpt("FP8"), "is stored as torch.float8_e4m3fn"),
        (ModelOpt("NVFP4"), ModelOpt("MXFP4"), "means 16 groups"),
    ],
)
def test_tensors_of_another_format_are_an_error(recipe, stored_by, reason):
    stored, _ = stored_by.quantize(random_matrix(64, 256))
    with as_rank(), pytest.raises(ValueError, match=reason):
        load(linear(recipe.config()), dict(sorted(stored.items())))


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
        ModelOpt("NVFP4").config(["*mlp*"]),
        AUTO_ROUND | {"extra_config": {".*mlp.*": {"bits": 16}}},
        AUTO_ROUND | {"block_name_to_quantize": "model.visual"},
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
    with as_rank():
        layer = unquantized_linear()
        assert all(config.linear_schemes(layer, "layers.0.mlp.gate_up_proj").values())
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
        for misread in (
            *(GPTQ(4, 64, symmetric=False), GPTQ(4, 64, desc_act=True)),
            *(OrderedCompressed(packed(4, 64)), AutoRound("auto_round")),
            ModelOpt("MXFP4"),
        ):
            with pytest.raises(ValueError, match="needs --linear-backend volta"):
                linear(misread.config())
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


def test_a_plugins_method_is_left_alone(sm70_wheel):
    class PluginConfig(Fp8Config):
        pass

    assert selection.config_class("plugin", PluginConfig) is PluginConfig


def test_asking_for_our_kernels_with_another_method_is_an_error():
    config = SimpleNamespace(
        kernel_config=KernelConfig(linear_backend="volta"),
        quant_config=ModelOptMxFp8Config.__new__(ModelOptMxFp8Config),
        model_config=model_config("mxfp8", {"quant_method": "mxfp8"}),
    )
    with pytest.raises(ValueError, match="cannot run the quantization method mxfp8"):
        selection.check_backends(config)


def test_a_wheel_without_our_kernels(monkeypatch):
    monkeypatch.setattr(backends, "wheel_kernel_families", lambda: ())
    assert type(read_config(FP8("block").config())) is Fp8Config
    with pytest.raises(ValueError, match="only the sm70 and cpu wheels"):
        VllmConfig(kernel_config=KernelConfig(moe_backend="volta"))
