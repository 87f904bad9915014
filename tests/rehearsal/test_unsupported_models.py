"""What a V100 cannot run stops start-up, and not a request."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tools.rehearsal import plan
from tools.rehearsal.sweep import outcomes, registry
from tools.rehearsal.sweep.outcomes import Outcome, Status


def start_with_broken_attention():
    from tools.rehearsal.mock.tensors import op_handlers
    from tools.rehearsal.sweep import trial

    def fail(*args, **kwargs):
        raise RuntimeError("the kernel does not fit")

    op_handlers["longtail::paged_attention"] = fail
    trial.run("Qwen3ForCausalLM", {"enforce_eager": True}, {})


def test_attention_runs_before_the_first_request_in_eager_mode_too(v100):
    record = v100.run(start_with_broken_attention, environment=plan.ONE_PROCESS)
    assert "the kernel does not fit" in record.error
    assert outcomes.judge(record) == Outcome(Status.FAILS, "at start-up")


@pytest.mark.exhaustive
def test_hybrid_layers_are_refused_on_transformers_code(v100):
    record = outcomes.rehearse(v100, "ZayaForCausalLM", {"model_impl": "transformers"})
    assert "Remove --model-impl transformers" in record.error
    assert "Loading safetensors" not in record.log


def start_ernie_as_transformers_saves_it(folder):
    from transformers import Ernie4_5_VLMoeConfig

    from vllm.config import ModelConfig

    architectures = ["Ernie4_5_VLMoeForConditionalGeneration"]
    Ernie4_5_VLMoeConfig(architectures=architectures).save_pretrained(folder)
    ModelConfig(str(folder))


@pytest.mark.exhaustive
def test_ernie_vl_is_refused_in_the_layout_of_transformers(v100, tmp_path):
    record = v100.run(start_ernie_as_transformers_saves_it, tmp_path)
    assert "only in the publisher's" in record.error


def import_those_that_are_not_refused():
    from vllm import ModelRegistry
    from vllm.longtail.models.support import unmet_need

    for name in registry.generating()[1]:
        lacks_timm = name == "KananaVForConditionalGeneration" and not find_spec("timm")
        if not (unmet_need(name) or lacks_timm):
            ModelRegistry.models[name].load_model_cls()


@pytest.mark.exhaustive
def test_the_code_of_the_untried_imports_without_flashinfer(v100):
    assert v100.run(import_those_that_are_not_refused).problems == []


def reasons_against_mimos_audio(limit):
    from vllm.config import MultiModalConfig
    from vllm.longtail.platform import limits

    model = SimpleNamespace(
        architecture="MiMoV2OmniForCausalLM",
        hf_config=SimpleNamespace(audio_config={}),
        multimodal_config=MultiModalConfig(limit_per_prompt=limit),
    )
    card = limits.Card(kind="Volta", has_bfloat16=False, other_backends=())
    return list(limits._audio_tower(SimpleNamespace(model_config=model), card))


def test_mimo_starts_only_without_its_audio_tower(v100):
    (reason,) = v100.call(reasons_against_mimos_audio, {})
    assert "--limit-mm-per-prompt.audio 0" in reason
    assert v100.call(reasons_against_mimos_audio, {"audio": 0}) == []


def encode_as_short_and_as_long_audio():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.models.funaudiochat import FunAudioChatAudioEncoder
    from vllm.transformers_utils.configs.funaudiochat import (
        FunAudioChatAudioEncoderConfig,
    )
    from vllm.utils.network_utils import get_distributed_init_method, get_open_port

    config = FunAudioChatAudioEncoderConfig(
        d_model=128,
        encoder_attention_heads=2,
        encoder_layers=1,
        encoder_ffn_dim=64,
        output_dim=8,
        n_window=8,
    )
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float16)
    with set_current_vllm_config(VllmConfig()), torch.no_grad(), torch.device("cuda"):
        address = get_distributed_init_method("127.0.0.1", get_open_port())
        init_distributed_environment(1, 0, address, 0, "gloo")
        initialize_model_parallel()
        tower = FunAudioChatAudioEncoder(config)
        for weight in tower.parameters():
            weight.normal_(std=0.1)
        inputs = torch.randn(128, 40), torch.tensor([40]), torch.tensor([20])
        return [tower(*inputs, most)[0][0, :10].tolist() for most in (10, 7500)]


def test_funaudiochat_encodes_its_longest_audio_with_our_attention(v100):
    record = v100.run(encode_as_short_and_as_long_audio)
    assert record.problems == []
    short, long = map(torch.tensor, record.result)
    assert short.std() > 0 and torch.equal(short, long)
    assert plan.attention_kernels(record) == {"longtail::varlen_attention"}
