"""The check and the timer in the GPU engine, on mocked cards with planted faults and a
scripted clock. Every answer is held to transformers."""

import json
from functools import partial

import pytest
import torch

from tests.quant.checkpoints import write_quantized
from tests.quant.recipes import AWQ
from tests.tuning import rehearsed
from tests.tuning.rehearsed import Script
from tools.rehearsal import families
from tools.rehearsal.checkpoints import write_checkpoint
from tools.rehearsal.machine import Cards

EXHAUSTIVE = pytest.mark.exhaustive
SMALL = {
    "max_model_len": 64,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 2,
    "num_gpu_blocks_override": 32,
}
GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
EAGER = {"enforce_eager": True}
FASTEST = "int4_rows32"


@pytest.fixture
def machine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cache(tmp_path):
    return {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}


@pytest.fixture
def start(tmp_path, cache):
    def run(machine, script, family=families.QWEN3, environment=None, **arguments):
        if not (tmp_path / "source").exists():
            write_checkpoint(family, tmp_path / "source")
            run.pair = write_quantized(tmp_path / "source", AWQ(128), tmp_path)
        call = partial(rehearsed.answer, script, family, run.pair, SMALL | arguments)
        cards = Cards(arguments.get("tensor_parallel_size", 1))
        return machine.run(call, cards=cards, environment=cache | (environment or {}))

    return run


def matmuls(record, phase="serving"):
    return {name for name in record.names(phase) if name.startswith("int4")}


def survive_faults(start, machine, faults, cards):
    """The built-in choices are all wrong, abort or hang, on the last card alone."""
    script = Script(faults, faulty_card=cards - 1, times=False)
    record = start(machine, script, tensor_parallel_size=cards, **GRAPHS)
    assert record.problems == []
    assert "replayed" in record.names("graph")
    assert matmuls(record) and not record.names("serving") & set(faults)
    (warning,) = (line for line in record.log.splitlines() if "failed their" in line)
    assert all(name in warning for name in [*faults, "vllm doctor --json"])
    assert all(word in warning for word in ("wrong results", "crashed", "hung"))


def test_a_v100_survives_the_faults_of_one_rank(start, v100):
    faults = {"int4_rows8": "wrong", "int4_rows16": "abort", "int4_rows32": "hang"}
    survive_faults(start, v100, faults, cards=2)


@EXHAUSTIVE
def test_an_mi50_survives_the_faults_of_one_rank(start, mi50):
    faults = {"int4_rows1": "wrong", "int4_rows2": "abort", "int4_rows16": "hang"}
    survive_faults(start, mi50, faults | {"fp16_few_rows1": "wrong"}, cards=2)


def choose_and_remember(start, machine, **arguments):
    script = Script(seconds={FASTEST: 1e-4}, checked=(FASTEST,))
    first = start(machine, script, **arguments)
    assert first.problems == []
    assert len(matmuls(first, "timing")) > 3
    assert matmuls(first) == {FASTEST}

    # The clock now says otherwise, and nobody asks it.
    script = Script(seconds={"int4_rows16": 1e-4}, checked=(FASTEST,))
    second = start(machine, script, **arguments)
    assert second.problems == []
    assert not any(map(second.names, ("checking", "comparing", "timing")))
    assert (matmuls(second), second.result) == ({FASTEST}, first.result)
    return script


def test_on_a_v100_the_fastest_is_launched_and_remembered(start, v100):
    choose_and_remember(start, v100, **GRAPHS)


@EXHAUSTIVE
def test_on_an_mi50_the_fastest_is_launched_and_remembered(start, mi50):
    choose_and_remember(start, mi50, tensor_parallel_size=2, **GRAPHS)


@EXHAUSTIVE
def test_a_warm_compile_cache_does_not_freeze_a_choice(start, v100, tmp_path):
    script = choose_and_remember(start, v100)
    next(tmp_path.glob("cache/longtail/kernels/*/timings.json")).unlink()
    record = start(v100, script)
    assert record.problems == []
    assert "Directly load" in record.log
    assert matmuls(record) == {"int4_rows16"}


def every_tiling(machine):
    return machine.run(rehearsed.variant_names).result


@EXHAUSTIVE
@pytest.mark.parametrize("machine", ["v100", "mi50"], indirect=True)
def test_with_none_of_ours_left_the_twins_serve_in_graphs(start, machine):
    faults = dict.fromkeys([*every_tiling(machine), "dequantize"], "wrong")
    script = Script(faults, checked=("int4", "experts_int4", "triton_attention"))
    record = start(machine, script, families.QWEN3_MOE, **GRAPHS)
    assert record.problems == []
    assert "replayed" in record.names("graph")
    assert not record.names("serving") & set(faults)
    assert "kernel_unified_attention" in record.names("launch")


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"attention_backend": "VOLTA"}, "head128_fp16_overlapped gave wrong"),
        ({"linear_backend": "volta"}, "Remove --linear-backend"),
        ({"kv_cache_dtype": "fp8"}, "needs --kv-cache-dtype auto"),
    ],
)
def test_a_named_or_last_kernel_that_fails_is_an_error(start, v100, flags, words):
    script = Script(dict.fromkeys(every_tiling(v100), "wrong"))
    record = start(v100, script, **EAGER, **flags)
    assert record.error
    assert words in record.log + record.error
    assert "Loading weights took" not in record.log


@EXHAUSTIVE
@pytest.mark.parametrize("machine", ["v100", "mi50"], indirect=True)
def test_a_timer_that_fails_leaves_the_built_in_choices(start, machine):
    script = Script(seconds={FASTEST: 1e-4}, breaks_timer=True)
    record = start(machine, script, **GRAPHS)
    assert record.problems == []
    assert "Timing the kernels failed" in record.log
    assert FASTEST not in matmuls(record)


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("arguments", "environment"),
    [
        ({"additional_config": {"longtail": {"tune_kernels": False}}}, {}),
        ({}, {"VLLM_CACHE_ROOT": "/proc/nowhere"}),
    ],
    ids=["switched off", "no cache"],
)
def test_without_timing_the_check_still_runs(start, v100, arguments, environment):
    script = Script({"int4_rows8": "wrong"}, seconds={FASTEST: 1e-4})
    record = start(v100, script, environment=environment, **EAGER, **arguments)
    assert record.problems == []
    assert not record.names("timing")
    assert not matmuls(record) & {"int4_rows8", FASTEST}


def test_a_k100_ai_leaves_triton_if_that_fails(k100_ai):
    record = k100_ai.run(rehearsed.choices_without_triton)
    assert record.problems == []
    attention, in_bf16, named, vision, experts, experts_in_bf16 = record.result
    assert (attention, vision, experts) == ("GCN", "TORCH_SDPA", "GroupedExperts")
    assert "--dtype float16" in in_bf16 and "--dtype float16" in experts_in_bf16
    assert "--attention-backend names" in named
    assert all("gave wrong results" in e for e in (in_bf16, named, experts_in_bf16))


def test_tune_fills_the_cache_and_reports(v100, tmp_path, cache):
    write_checkpoint(families.QWEN3, tmp_path / "source")
    model = write_quantized(tmp_path / "source", AWQ(128), tmp_path).quantized
    script = Script(seconds={FASTEST: 1e-4}, checked=(FASTEST,))
    flags = "--max-model-len=32", "--max-num-batched-tokens=2", "--max-num-seqs=2"
    output = tmp_path / "report.json"
    call = partial(rehearsed.tune, script, output, model, *flags, "--json")
    record = v100.run(call, environment=cache)
    assert (record.problems, record.result) == ([], 0)

    report = json.loads(output.read_text())
    (rank,) = report["ranks"]
    assert (report["version"], report["ok"]) == (1, True)
    matrices = [case for case in rank["cases"] if case["shape"].startswith("int4")]
    assert {(case["rows"], case["chosen"]) for case in matrices} == {
        (1, FASTEST),
        (2, FASTEST),
    }
    assert matrices[0]["seconds"][FASTEST] == pytest.approx(1e-4, rel=0.01)
    assert all(case["twin"] in case["seconds"] for case in rank["cases"])
    assert {case["twin"] for case in rank["cases"]} == {
        "int4_dequantize",
        "triton_attention",
    }
    # Triton's kernel takes no time on this clock.
    assert rank["recommended_flag"] == "--attention-backend TRITON_ATTN"
    stored = json.loads((tmp_path / rank["cache"] / "timings.json").read_text())
    assert len(stored["entries"]) == len(rank["cases"])


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("machine", "dtype"),
    [("v100", torch.half), ("mi50", torch.half), ("k100_ai", torch.bfloat16)],
    indirect=["machine"],
)
def test_everything_passes_on_a_healthy_card(machine, dtype, cache):
    record = machine.run(rehearsed.check_everything, dtype, environment=cache)
    assert record.problems == []
    assert {name: what for name, what in record.result.items() if what} == {}
    assert sum(name.startswith("triton") for name in record.result) == 2
