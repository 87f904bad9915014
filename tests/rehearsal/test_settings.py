"""What the engine makes of its flags on a V100. No checkpoint here has weights."""

import tempfile

import pytest

from tools.rehearsal import families
from tools.rehearsal.families import GEMMA3, GLM4, QWEN3, QWEN3_5, QWEN3_MOE, Family
from tools.rehearsal.machine import Cards

DEEPSEEK = Family("DeepSeek", "deepseek_v3", {"num_hidden_layers": 1})
SPARSE_DEEPSEEK = Family("DeepSeek", "deepseek_v3", {"index_topk": 2048})
ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "glm4": "Glm4ForCausalLM",
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def settle(family, **flags):
    import transformers

    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    folder = tempfile.mkdtemp()
    transformers.AutoConfig.for_model(
        family.model_type,
        **family.config,
        dtype="bfloat16",
        architectures=[ARCHITECTURES[family.model_type]],
    ).save_pretrained(folder)
    family.make_processor().save_pretrained(folder)
    config = EngineArgs(folder, **flags).create_engine_config()
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    with set_current_vllm_config(config):
        attention = get_attn_backend(model.get_head_size(), model.dtype, cache_dtype)
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "cache": cache_dtype,
        "attention": attention.get_name(),
        "custom_all_reduce": not config.parallel_config.disable_custom_all_reduce,
    }


BF16_LORA = {"enable_lora": True, "lora_dtype": "bfloat16"}
ODD_LATENT = {"hf_overrides": {"kv_lora_rank": 128}}
FLASH_VISION = {"mm_encoder_attn_backend": "FLASH_ATTN"}


@pytest.mark.parametrize(
    ("family", "flags", "remedy"),
    [
        (
            QWEN3,
            {"dtype": "bfloat16"},
            "Remove the flag, and the model runs in float16",
        ),
        (QWEN3, BF16_LORA, "Pass --lora-dtype float16"),
        (QWEN3, {"kv_cache_dtype": "nvfp4"}, "Pass --kv-cache-dtype fp8"),
        (QWEN3, {"attention_backend": "FLASHINFER"}, "FLASHINFER: it needs a newer"),
        (families.QWEN2_VL, FLASH_VISION, "FLASH_ATTN: it needs a newer"),
        (QWEN3_MOE, {"moe_backend": "deep_gemm"}, "deep_gemm: it needs a newer"),
        (QWEN3_5, {"dtype": "float32"}, "Remove the flag, and it runs in float16"),
        (QWEN3_5, {"mamba_ssm_cache_dtype": "bfloat16"}, "ssm-cache-dtype float16"),
        (DEEPSEEK, {"dtype": "float32"}, "Remove the flag. Or VLLM_MLA_DISABLE=1"),
        (DEEPSEEK, ODD_LATENT, "128 + 64 dims, which this model uses, has no kernel"),
        (SPARSE_DEEPSEEK, {}, "with dense attention"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_what_volta_cannot_do_is_refused_with_a_remedy(v100, family, flags, remedy):
    error = v100.run(settle, family, **flags).error
    assert "The Tesla V100-SXM2-32GB cannot run this:" in error
    assert remedy in error


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        (QWEN3, {}, ["float16", "auto", "VOLTA"]),
        (QWEN3, {"kv_cache_dtype": "fp8"}, ["float16", "fp8", "VOLTA"]),
        (QWEN3, {"dtype": "float32"}, ["float32", "auto", "TRITON_ATTN"]),
        (
            QWEN3,
            {"hf_overrides": {"head_dim": 520}},
            ["float16", "auto", "TRITON_ATTN"],
        ),
        (GEMMA3, {}, ["float16", "auto", "VOLTA"]),
        (GEMMA3, {"dtype": "half"}, ["float16", "auto", "VOLTA"]),
        (GLM4, {}, ["float16", "auto", "VOLTA"]),
        (GLM4, {"dtype": "float32"}, ["float32", "auto", "TRITON_ATTN"]),
        (
            GLM4,
            {"dtype": "float32", "kv_cache_dtype": "float16"},
            ["float32", "float16", "VOLTA"],
        ),
        (GLM4, {"model_impl": "transformers"}, ["float32", "auto", "TRITON_ATTN"]),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_dtypes_and_attention_backend(v100, family, flags, expected):
    record = v100.run(settle, family, **flags)
    assert record.problems == []
    assert [record.result[key] for key in ("dtype", "cache", "attention")] == expected


def test_layers_that_we_do_not_keep_in_range_are_not_run_in_fp16(v100):
    record = v100.run(settle, GLM4, dtype="half", model_impl="transformers")
    assert "does not support float16" in record.error


def choose_pipeline_transport():
    from unittest import mock

    from vllm.distributed import parallel_state, pp_transport
    from vllm.distributed.pp_transport import copy_engine

    settle(QWEN3, pipeline_parallel_size=2)
    parallel_state.get_pp_group = lambda: mock.Mock(world_size=2)
    pp_transport.intermediate_tensor_specs = mock.Mock()
    pp_transport.NcclTransport = lambda *_: mock.Mock(kind="nccl")
    copy_engine.CopyEngineTransport = lambda *_: mock.Mock(kind="ipc", broadcasts={})
    return pp_transport.create_pp_transport(None, None, None).kind


@pytest.mark.parametrize(("mode", "kind"), [("auto", "nccl"), ("copy_engine", "ipc")])
def test_pipeline_stages_use_nccl_even_on_nvlink(v100, mode, kind):
    variables = {"VLLM_PP_TRANSPORT": mode}
    record = v100.run(
        choose_pipeline_transport, cards=Cards(2, nvlink=True), environment=variables
    )
    assert record.result == kind


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("nvlink", [False, True])
def test_custom_all_reduce_needs_nvlink(v100, count, nvlink):
    cards = Cards(count, nvlink)
    record = v100.run(settle, QWEN3, tensor_parallel_size=count, cards=cards)
    assert record.problems == []
    assert record.result["custom_all_reduce"] is nvlink
