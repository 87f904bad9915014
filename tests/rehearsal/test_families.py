"""Each family on the GPU engine and a mocked V100, held to transformers."""

import pytest

from tools.rehearsal import families, plan, table
from tools.rehearsal.v100 import V100

# Between them, these reach each kind of layer and each feature.
DISTINCT = {
    *("qwen3-defaults", "qwen3-cards", "qwen3_moe-adapters"),
    "qwen3_5-mtp",
}


def case(family, scenario):
    name = f"{family.model_type}-{scenario.name}"
    marks = () if name in DISTINCT else pytest.mark.exhaustive
    return pytest.param(family, scenario, id=name, marks=marks)


@pytest.fixture(scope="module")
def record_of(v100):
    records = {}

    def rehearse_once(family, scenario):
        key = family.name, scenario.name
        if key not in records:
            records[key] = plan.rehearse(v100, family, scenario)
        return records[key]

    return rehearse_once


def assert_passes(record, scenario):
    print(record.log)  # it may be from an earlier test
    failures = plan.failures(record, scenario)
    assert not failures, "\n".join(failures)
    assert "Memory after warmup" in record.log, "the cache was not sized after warm-up"
    # Warming up compiles kernels that no launch has held to the limit.
    largest = max(record.events["triton"], key=lambda kernel: kernel["shared_memory"])
    assert largest["shared_memory"] <= V100.shared_memory_bytes, largest


@pytest.mark.parametrize(
    ("family", "scenario"),
    [
        case(family, scenario)
        for family in families.FAMILIES
        for scenario in plan.scenarios(family)
    ],
)
def test_family(record_of, family, scenario):
    record = record_of(family, scenario)
    assert_passes(record, scenario)
    if family is families.QWEN3_5:
        assert "longtail::gated_delta_prefill" in record.names("op")
        assert "chunk_fwd_kernel_o" not in record.names("launch")


@pytest.mark.exhaustive
def test_the_flags_that_the_docs_give_an_agent(record_of):
    arguments = plan.UNCOMPILED | {
        "prefix_match_unit": 64,
        "enable_mamba_shared_prefix_checkpoint": True,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 4},
        "max_num_batched_tokens": 128,
    }
    scenario = plan.Scenario("agent", arguments, {"Short turns": "short_turns"})
    assert_passes(record_of(families.QWEN3_5, scenario), scenario)


@pytest.mark.exhaustive
def test_torch_compile_is_on_where_the_docs_say_so(record_of):
    uncompiled = [
        family
        for family in families.FAMILIES
        if record_of(family, next(plan.scenarios(family))).names("compilation")
        != {"VLLM_COMPILE"}
    ]
    assert uncompiled == [families.QWEN3_5]


@pytest.mark.exhaustive
def test_the_table_in_the_docs_is_current(record_of):
    stale = "run `python -m tools.rehearsal`"
    assert table.PAGE.read_text() == table.page_with_table(record_of), stale


def test_a_bf16_checkpoint_runs_in_fp16_with_one_log_line(record_of):
    record = record_of(families.QWEN3, next(plan.scenarios(families.QWEN3)))
    (line,) = (line for line in record.log.splitlines() if "bfloat16" in line)
    assert "doesn't support torch.bfloat16. Falling back to torch.float16" in line
    assert record.names("dtype") == {"float16"}


def test_without_flashinfer_and_flash_attn(bare_v100):
    features = {name: name for name in ("image", "sampling", "structured_output")}
    scenario = plan.Scenario("absent", {"enforce_eager": True}, features)
    assert_passes(plan.rehearse(bare_v100, families.QWEN2_VL, scenario), scenario)


def test_lora_under_torch_compile(bare_v100):
    scenario = plan.Scenario("compiled", plan.LORA, {"LoRA": "lora"})
    assert_passes(plan.rehearse(bare_v100, families.QWEN3, scenario), scenario)
