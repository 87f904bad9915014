"""Each family on the GPU engine and a mocked V100, held to transformers."""

import pytest

from tools.rehearsal import families, plan, table
from tools.rehearsal.v100 import V100


@pytest.fixture(scope="module")
def record_of(v100):
    records = {}

    def rehearse_once(family, scene):
        key = family.name, scene.name
        if key not in records:
            records[key] = plan.rehearse(v100, family, scene)
        return records[key]

    return rehearse_once


def assert_passes(record, scene):
    print(record.log)
    failures = plan.failures(record, scene)
    assert not failures, "\n".join(failures)
    assert "Memory after warmup" in record.log, "the cache was not sized after warm-up"
    # Warming up compiles kernels that no launch has held to the limit.
    largest = max(record.events["triton"], key=lambda kernel: kernel["shared_memory"])
    assert largest["shared_memory"] <= V100.shared_memory_bytes, largest


@pytest.mark.parametrize(
    ("family", "scene"),
    [
        pytest.param(family, scene, id=f"{family.model_type}-{scene.name}")
        for family in families.FAMILIES
        for scene in plan.scenes(family)
    ],
)
def test_family(record_of, family, scene):
    assert_passes(record_of(family, scene), scene)


def test_torch_compile_is_on_where_the_docs_say_so(record_of):
    uncompiled = [
        family
        for family in families.FAMILIES
        if record_of(family, next(plan.scenes(family))).names("compilation")
        != {"VLLM_COMPILE"}
    ]
    assert uncompiled == [families.QWEN3_5]


def test_the_table_in_the_docs_is_current(record_of):
    stale = "run `python -m tools.rehearsal`"
    assert table.PAGE.read_text() == table.page_with_table(record_of), stale


def test_a_bf16_checkpoint_runs_in_fp16_with_one_log_line(record_of):
    record = record_of(families.QWEN3, next(plan.scenes(families.QWEN3)))
    (line,) = (line for line in record.log.splitlines() if "bfloat16" in line)
    assert "doesn't support torch.bfloat16. Falling back to torch.float16" in line
    assert record.names("dtype") == {"float16"}


def test_without_flashinfer_and_flash_attn(bare_v100):
    features = {name: name for name in ("image", "sampling", "structured_output")}
    scene = plan.Scene("absent", {"enforce_eager": True}, features)
    assert_passes(plan.rehearse(bare_v100, families.QWEN2_VL, scene), scene)


def test_lora_under_torch_compile(bare_v100):
    scene = plan.Scene("compiled", plan.LORA, {"LoRA": "lora"})
    assert_passes(plan.rehearse(bare_v100, families.QWEN3, scene), scene)
