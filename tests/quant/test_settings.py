"""A checkpoint's fields and tensors mean what their writer meant, or are refused."""

import json
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.quant.checkpoints import edit_config
from tests.quant.layers import as_rank, assert_close, random_matrix
from tests.quant.recipes import AWQ, FP8, GPTQ, compressed_fp8
from tests.quant.test_linear import INPUTS, replicated
from tests.support.models import save_tiny_qwen3
from vllm.config import KernelConfig, LoadConfig, ModelConfig
from vllm.longtail.quant import formats, settings
from vllm.longtail.verify.dequantize import dequantized
from vllm.longtail.verify.engine import _roundings
from vllm.longtail.verify.verdict import CannotCompare
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
)
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import get_quant_config

GPTQ_4, AWQ_4, FP8_BLOCKS = (
    GPTQ(4, 128).config(),
    AWQ(128).config(),
    FP8("block").config(),
)
UNROUNDED = compressed_fp8("channel").config() | {"quantization_status": "frozen"}
UNROUNDED["config_groups"]["group_0"]["format"] = "dense"
ASYMMETRIC = GPTQ(4, 128, symmetric=False)


def model_with(folder, fields):
    save_tiny_qwen3(folder)
    edit_config(folder, quantization_config=fields)
    # Over plain weights alone, the config would be dropped as stale.
    save_file({"layer.scales": torch.ones(1)}, folder / "model.safetensors")
    return ModelConfig(str(folder), skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (GPTQ_4 | {"rotation": "hadamard"}, "rotation"),
        (AWQ_4 | {"rotation": "random"}, "rotation"),
        (GPTQ_4 | {"format": "gptq_p"}, "format"),
        (GPTQ_4 | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ_4 | {"data_type": "mx_fp"}, "data_type"),
        (GPTQ_4 | {"dynamic": {"+:.*o_proj": {"format": "marlin"}}}, "format"),
        (AWQ_4 | {"dynamic": {"+:.*o_proj": {"group_size": 32}}}, "dynamic"),
        (AWQ_4 | {"backend": "llm-awq"}, "backend"),
        (FP8_BLOCKS | {"fmt": "e5m2"}, "fmt"),
        (FP8_BLOCKS | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (UNROUNDED, "quantization_status"),
    ],
)
def test_neither_the_engine_nor_verify_ignores(tmp_path, fields, name):
    with pytest.raises(ValueError, match=f"quantization_config has .*{name}"):
        get_quant_config(model_with(tmp_path, fields), LoadConfig())
    with pytest.raises(CannotCompare, match=name):
        dequantized({}, fields)


@pytest.mark.parametrize(
    "fields",
    [
        transformers.GPTQConfig(4, dataset="c4", model_seqlen=8).to_dict(),
        transformers.AwqConfig(version="gemm").to_dict(),
        transformers.AwqConfig().to_dict(),
        transformers.FineGrainedFP8Config(scale_fmt="ue8m0").to_dict(),
        compressed_fp8("channel").config() | {"version": "0.13.0"},
        GPTQ_4 | {"rotation": None, "meta": {"rotation": "a note"}, "method": "gptq"},
        GPTQ_4 | {"provider": "auto-round", "data_type": "int", "iters": 1000},
        AWQ_4 | {"version": "GEMM", "dynamic": {"-:.*o_proj": {}}, "do_fuse": True},
    ],
)
def test_a_writers_notes_are_no_obstacle(monkeypatch, fields):
    monkeypatch.setattr(settings.logger, "warning_once", lambda *a: pytest.fail(str(a)))
    settings.check_settings(fields)
    settings.check_settings(json.loads(json.dumps(fields)))


def test_a_strangers_field_is_named(monkeypatch):
    warnings = []
    monkeypatch.setattr(settings.logger, "warning_once", lambda *a: warnings.append(a))
    settings.check_settings(GPTQ_4 | {"quantized_by": "me"})
    assert [arguments[-1] for arguments in warnings] == ["quantized_by"]


def loaded(recipe, stored):
    with as_rank():
        layer = replicated(recipe, stored, 32)
        return get_and_maybe_dequant_weights(layer, torch.half)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_scales_as_exponents(tmp_path, dtype):
    stored, _ = FP8("block").quantize(random_matrix(32, INPUTS))
    scales = stored["weight_scale_inv"].log2().round().exp2()
    weight = stored["weight"].float() * scales.repeat_interleave(128, 1)[:, :INPUTS]
    stored["weight_scale_inv"] = (scales.log2() + 127).byte().view(dtype)
    assert_close(loaded(FP8("block"), stored), weight)

    tensors = {f"layer.{name}": tensor for name, tensor in stored.items()}
    assert_close(dequantized(tensors, FP8_BLOCKS)["layer.weight"] * 1, weight)

    # What upstream's own layers are given, as on an A100.
    model = model_with(tmp_path, FP8_BLOCKS | {"scale_fmt": "ue8m0"})
    save_file(tensors, tmp_path / "model.safetensors")
    given = dict(
        DefaultModelLoader(LoadConfig()).get_all_weights(model, torch.nn.Module())
    )
    assert torch.equal(given["layer.weight_scale_inv"].float(), scales)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.bfloat16])
def test_weights_of_another_type_are_not_converted(dtype):
    stored, _ = FP8("block").quantize(random_matrix(32, INPUTS))
    with pytest.raises(ValueError, match=f"is stored as {dtype}"):
        loaded(FP8("block"), stored | {"weight": stored["weight"].to(dtype)})


def as_autogptq_packs(column):
    """With a zero point of 0 in that column. Its -1 is an unsigned word of ones."""
    matrix = random_matrix(32, INPUTS)
    matrix[column] = matrix[column].abs()
    stored, weight = ASYMMETRIC.quantize(matrix)
    scheme = formats.Scheme(formats.GPTQ_V1, 4, 128)
    zeros = formats.read_zeros(scheme, stored["qzeros"]).T.unflatten(1, (-1, 8))
    shifted = (zeros.numpy().astype("u4") - 1) << numpy.arange(0, 32, 4, dtype="u4")
    words = numpy.bitwise_or.reduce(shifted, -1).view("i4")
    return stored | {"qzeros": torch.from_numpy(words)}, weight


def test_autogptqs_zero_point_of_0_is_read_where_it_has_overwritten_nothing():
    stored, weight = as_autogptq_packs(15)
    assert_close(loaded(ASYMMETRIC, stored), weight)


@pytest.mark.parametrize("column", [8, 14])
def test_and_is_refused_elsewhere(column):
    with pytest.raises(ValueError, match="overwritten its neighbours"):
        loaded(ASYMMETRIC, as_autogptq_packs(column)[0])


@pytest.mark.parametrize(("backend", "excuses"), [("volta", 0), ("auto", 1)])
def test_verify_blames_8_bit_activations_only_on_upstreams_kernels(
    tmp_path, backend, excuses
):
    config = SimpleNamespace(
        model_config=model_with(tmp_path, FP8_BLOCKS),
        cache_config=SimpleNamespace(cache_dtype="auto"),
        kernel_config=KernelConfig(linear_backend=backend),
    )
    assert len(_roundings(config)) == excuses
