"""`vllm tune` on the cpu wheel, and its table."""

import json
from dataclasses import replace

import pytest

from tests.support import harness
from tests.tuning.test_store import V100
from tools.rehearsal import families
from tools.rehearsal.checkpoints import write_checkpoint
from vllm.longtail.tuning import report
from vllm.longtail.tuning.check.case import Result
from vllm.longtail.tuning.full_search import Case, Findings
from vllm.longtail.tuning.timing.limits import Limits
from vllm.longtail.tuning.timing.search import Timing


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune") / "model"
    write_checkpoint(families.QWEN3, folder)
    return folder


@pytest.mark.exhaustive
def test_the_cpu_wheel_checks_what_the_flags_select_and_times_nothing(warm_cpu, model):
    flags = "--dtype=float16", "--linear-backend=gcn", "--json"
    result = warm_cpu.command(harness.vllm, "tune", model, *flags)
    assert result.returncode == 0, result.stderr
    assert "Checking" in result.stderr
    (rank,) = json.loads(result.stdout)["ranks"]
    names = {check["name"] for check in rank["checks"]}
    assert {"int4_rows1", "fp16_few_rows4", "fp8_dequantize"} <= names
    assert not any(name.startswith(("head", "experts")) for name in names)
    assert (rank["card"], rank["cases"], rank["limits"]) == (None, [], None)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ((), 2, "only when a flag selects them"),
        (("--no-such-flag",), 2, "--no-such-flag"),
        (("--attention-backend=VOLTA", "--linear-backend=gcn"), 1, "only one family"),
    ],
)
def test_bad_flags_get_a_short_error(warm_cpu, model, flags, status, words):
    result = warm_cpu.command(harness.vllm, "tune", model, "--dtype=float16", *flags)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_the_table_sets_ours_beside_the_twin_and_the_limit():
    seconds = {"int4_rows8": 30e-6, "int4_rows16": 20e-6, "int4_dequantize": 90e-6}
    timing = Timing("int4 64 x 256", 8, "int4_rows16", "int4_rows8", seconds)
    cases = (
        Case(replace(timing, rows=4, chosen=None), "int4_dequantize", 11e-6),
        Case(timing, "int4_dequantize", 12e-6),
        Case(Timing("int4 64 x 256", 16), None, None, "raised OutOfMemoryError"),
    )
    checks = [Result("int4_rows8", None), Result("int4_rows32", "hung for 10 s")]
    ranks = [Findings(0, V100, checks, "/cache", Limits(8e11, 9e13), cases=cases)]
    lines = [" ".join(line.split()) for line in report.as_text(ranks).splitlines()]
    assert lines[1:3] == [
        "1 of 2 kernels passed their check.",
        "FAILED: int4_rows32 hung for 10 s",
    ]
    assert lines[-6:-2] == [
        "rows ours twin limit chosen",
        "4 30.0 90.0 11.0 int4_rows8",
        "8 20.0 90.0 12.0 int4_rows16 *",
        "16 - - - not timed: it raised OutOfMemoryError",
    ]
    assert not report.is_ok(ranks)
