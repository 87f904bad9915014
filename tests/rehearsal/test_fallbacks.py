"""The remedies and fallbacks that the docs name must answer too."""

from dataclasses import replace

import pytest

from tests.attention.families import DEEPSEEK_V2_LITE
from tools.rehearsal import families, plan

EAGER = plan.SMALL | {"enforce_eager": True}


def answer(family, feature="text", **arguments):
    from tools.rehearsal import engine, features

    getattr(features, feature)(engine.start(family, EAGER | arguments))


def test_float32_throughout_takes_upstreams_triton_attention_and_lora(v100):
    record = v100.run(answer, families.GEMMA3, "lora", dtype="float32", **plan.LORA)
    assert record.problems == []
    assert "kernel_unified_attention" in record.names("launch")
    assert not any(op.startswith("longtail::") for op in record.names("op"))


@pytest.mark.exhaustive
def test_latent_attention_runs_as_ordinary_attention(v100):
    record = v100.run(answer, DEEPSEEK_V2_LITE, environment={"VLLM_MLA_DISABLE": "1"})
    assert record.problems == []
    assert "longtail::paged_attention" in record.names("op")


def test_an_fp8_cache_goes_through_our_kernel(v100):
    # Keys and values keep three bits of mantissa.
    family = replace(families.QWEN3, tolerance=0.2)
    record = v100.run(answer, family, kv_cache_dtype="fp8")
    assert record.problems == []
    (attention,) = (op for op in record.events["op"] if "paged_attention" in op["name"])
    assert "torch.float8_e4m3fn" in attention["dtypes"]
