"""The patched engine on a mocked V100, with and without FlashInfer and flash-attn."""

import importlib

import pytest

pytestmark = pytest.mark.engine

# Each of these imports flash-attn or FlashInfer when it can, or names ops as it loads.
ENGINE_MODULES = [
    "vllm.distributed.device_communicators.flashinfer_all_reduce",
    "vllm.distributed.device_communicators.flashinfer_pcie_ipc_all_reduce",
    "vllm._custom_ops",
    "vllm.compilation.passes.pass_manager",
    "vllm.model_executor.models.qwen2_5_omni_thinker",
    "vllm.model_executor.models.qwen2_vl",
    "vllm.model_executor.models.qwen3",
    "vllm.multimodal.image",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.attention.backends.mla.prefill.flash_attn",
    "vllm.v1.worker.gpu_worker",
]


@pytest.fixture(
    params=[pytest.param("bare_v100", marks=pytest.mark.exhaustive), "v100"],
    ids=["absent", "installed"],
)
def machine(request, v100):
    return request.getfixturevalue(request.param)


def import_the_engine():
    for name in ENGINE_MODULES:
        importlib.import_module(name)


def test_the_engine_imports_quietly_and_without_either_package(machine):
    record = machine.run(import_the_engine)
    assert record.problems == []
    assert "Traceback" not in record.log
    assert "circular import" not in record.log


def import_as_a_trainer_would(*packages):
    import_the_engine()
    for package in packages:
        importlib.import_module(package)


def test_a_trainer_in_the_same_process_can_import_both(v100):
    record = v100.run(import_as_a_trainer_would, "flash_attn", "flashinfer")
    assert record.problems == ["flash_attn was imported", "flashinfer was imported"]


def call_flash_attn():
    from vllm.v1.attention.backends import fa_utils

    assert not fa_utils.is_flash_attn_varlen_func_available()
    assert fa_utils.get_flash_attn_version() is None
    fa_utils.flash_attn_varlen_func()


def test_flash_attn_is_unavailable_and_says_why_when_called(machine):
    assert "needs compute capability 8.0" in machine.run(call_flash_attn).error


def samples_with_flashinfer():
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    return flashinfer_sampler_supported()


def test_sampling_does_without_flashinfer_unless_forced(machine):
    assert machine.run(samples_with_flashinfer).result is False
    forced = {"VLLM_USE_FLASHINFER_SAMPLER": "1"}
    record = machine.run(samples_with_flashinfer, environment=forced)
    assert "7.5 or newer. Unset it" in record.error


def rotate():
    import torch

    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

    with set_current_vllm_config(VllmConfig()):
        layer = ApplyRotaryEmb(enforce_enable=True)
    # One token and one head: the first pair turns a quarter, the second stays.
    x = torch.tensor([[[1.0, 2.0, 3.0, 4.0]]])
    cos, sin = torch.tensor([[0.0, 1.0]]), torch.tensor([[1.0, 0.0]])
    return layer.forward_cuda(x, cos, sin).flatten().tolist()


def test_rotary_embedding_does_without_flash_attn(machine):
    record = machine.run(rotate)
    assert record.problems == []
    assert record.result == [-3.0, 2.0, 1.0, 4.0]
