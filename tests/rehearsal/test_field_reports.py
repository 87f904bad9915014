"""What V100 owners reported against older releases."""

import asyncio
from dataclasses import replace

import pytest

from tools.rehearsal import families, plan
from tools.rehearsal.machine import Cards

EAGER = {"enforce_eager": True}


def reshaped(family, **changes):
    return replace(family, config={**family.config, **changes})


def ask_async_engine_about_a_picture():
    from tools.rehearsal import features
    from tools.rehearsal.engine import new_checkpoint
    from tools.rehearsal.mock import interpreter
    from tools.rehearsal.reference import Reference
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    family, picture = families.QWEN2_VL, features.picture()
    checkpoint, prompt = new_checkpoint(family), f"{family.image_marker}Read"

    async def ask():
        arguments = AsyncEngineArgs(str(checkpoint), **plan.SMALL, **EAGER)
        with interpreter.starting_up():
            engine = AsyncLLM.from_engine_args(arguments)
        request = {"prompt": prompt, "multi_modal_data": {"image": picture}}
        sampled = features.parameters(temperature=0.8, top_k=5, top_p=0.9)
        return [each async for each in engine.generate(request, sampled, "page")][-1]

    output = asyncio.run(ask())
    output.prompt = prompt
    Reference(family, checkpoint).check(output, picture)


@pytest.mark.parametrize(
    "environment",
    [{}, pytest.param({"VLLM_USE_V1": "0"}, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_qwen2_vl_through_async_llm_with_flashinfer(v100, environment):
    record = v100.run(ask_async_engine_about_a_picture, environment=environment)
    assert record.problems == []
    assert "longtail::varlen_attention" in record.names("op")


def sample_with_default_limits():
    from tools.rehearsal import features
    from tools.rehearsal.engine import start
    from tools.rehearsal.mock import interpreter

    family = reshaped(families.QWEN2_5, vocab_size=152064, hidden_size=16)
    # The sampler is the same in eager mode, and 32 GB of pages take long to list.
    with interpreter.paused():
        engine = start(family, EAGER | {"num_gpu_blocks_override": 300})
    qwen_defaults = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
    (output,) = engine.generate("Hello", features.parameters(**qwen_defaults))
    engine.reference.check(output)


def test_qwen2_5_with_default_limits_gets_through_the_sampler(v100):
    # In one process, so that the pause ends for the worker too.
    record = v100.run(sample_with_default_limits, environment=plan.ONE_PROCESS)
    assert record.problems == []
    # Before Ampere, upstream applies top-k and top-p with torch's sort.
    assert "_gumbel_sample_kernel" in record.names("launch")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "heads", "feature"),
    [
        pytest.param(families.QWEN3, 32, "text", id="qwen3-4b-first-request"),
        pytest.param(families.LLAMA, 56, "chunked_prefill", id="33b-chunked-prefill"),
    ],
)
def test_attention_with_the_real_head_counts(v100, family, heads, feature):
    shape = {"num_attention_heads": heads, "num_key_value_heads": 8}
    family = reshaped(family, **shape, hidden_size=8 * heads)
    scenario = plan.Scenario("report", EAGER, {feature: feature})
    assert plan.failures(plan.rehearse(v100, family, scenario), scenario) == []


@pytest.mark.exhaustive
def test_tensor_parallel_4_on_pcie_uses_nccl(v100):
    scenario = plan.Scenario(
        "report", EAGER | {"tensor_parallel_size": 4}, {"": "text"}
    )
    assert scenario.cards == Cards(4, nvlink=False)
    record = plan.rehearse(v100, families.QWEN3, scenario)
    assert plan.failures(record, scenario) == []
    assert "nccl" in record.names("process_group")
    assert not any(
        "custom_ar::" in op and "meta" not in op for op in record.names("op")
    )
