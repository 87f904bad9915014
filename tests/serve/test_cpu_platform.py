"""The cpu wheel has one AVX2 build, whatever the processor has or lacks."""

import os
import sys
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig

from vllm import EngineArgs
from vllm.config import CompilationMode
from vllm.platforms import current_platform

pytestmark = pytest.mark.skipif(not current_platform.is_cpu(), reason="cpu wheel only")


@pytest.fixture
def amx_processor(monkeypatch):
    for feature in ("amx_tile", "amx_fp16", "avx512", "avx512_bf16"):
        monkeypatch.setattr(torch.cpu, f"_is_{feature}_supported", lambda: True)


@pytest.mark.parametrize(
    ("flags", "compiles"),
    [
        ({}, False),
        ({"optimization_level": 3}, True),
        ({"compilation_config": {"mode": 3}}, True),
    ],
)
def test_torch_compile_is_used_only_when_asked_for(
    tmp_path, monkeypatch, flags, compiles
):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the platform sets several
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True, **flags)
    mode = arguments.create_engine_config().compilation_config.mode
    assert (mode != CompilationMode.NONE) is compiles


def test_processor_without_avx2_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"f16c": True})
    with pytest.raises(RuntimeError, match="lacks AVX2, FMA3"):
        current_platform.import_kernels()


def test_kernels_that_do_not_load_are_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm._C", None)
    with pytest.raises(RuntimeError, match="do not load with torch"):
        current_platform.import_kernels()


def test_kernels_are_loaded_without_onednn():
    current_platform.import_kernels()
    assert hasattr(torch.ops._C, "rms_norm")
    assert hasattr(torch.ops._C, "cpu_topk_topp_exact")
    assert not hasattr(torch.ops._C, "onednn_mm")


def test_amx_processor_gets_avx2_attention(amx_processor):
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    layer = mock.Mock(Attention, attn_type="decoder", impl=mock.Mock(num_heads=4))
    config = mock.Mock()
    config.compilation_config.static_forward_context = {"layer": layer}
    config.model_config.dtype, config.cache_config.cache_dtype = torch.bfloat16, "auto"
    spec = mock.Mock(block_size=128, head_size=64)
    backend = AttentionBackendEnum.CPU_ATTN.get_class()

    builder = backend.get_builder_cls()(spec, ["layer"], config, torch.device("cpu"))

    assert (builder.isa, layer.isa) == ("vec", "vec")
    assert not backend.supports_kv_cache_dtype("fp8")


def test_amx_processor_gets_linear_layers_that_run(amx_processor):
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    layer = torch.nn.Linear(64, 32, bias=False, dtype=torch.bfloat16)
    rows = torch.ones(3, 64, dtype=torch.bfloat16)
    dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    torch.testing.assert_close(layer.cpu_linear(rows, layer.weight, None), layer(rows))


def test_avx512_processor_leaves_convolution_weights_unpacked(amx_processor):
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    layer = torch.nn.Conv1d(32, 32, 4, groups=32, dtype=torch.bfloat16)
    before = layer.weight.clone()
    dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    assert torch.equal(layer.weight, before)
