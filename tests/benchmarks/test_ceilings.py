"""The modelled targets hold. Nothing here is timed."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import ceilings, shapes, timings
from benchmarks.our_kernels import OurKernels


@pytest.fixture(scope="module")
def ours():
    return OurKernels()


@pytest.fixture(scope="module")
def prefill(ours, v100):
    return list(ceilings.prefill_rows(ours, v100))


def test_prefill_meets_its_targets_at_over_five_times_triton(prefill):
    assert [row.misses for row in prefill] == [[]] * 5
    assert all(row.ours.rate > 5 * row.stock.rate for row in prefill)


@pytest.mark.parametrize("model", shapes.MODELS, ids=lambda model: model.name)
@pytest.mark.parametrize("dtype", [torch.half, torch.float8_e4m3fn])
def test_decode_meets_its_targets(ours, model, dtype):
    row = ceilings.Row("", "", "GB/s", 900, ours.decode(model, 1, 4096, dtype), None)
    assert row.misses == []


@pytest.mark.parametrize("few", [True, False])
def test_4_bit_gemm_meets_its_targets(ours, few):
    assert [row.misses for row in ceilings.matmul_rows(ours, few)] == [[]] * 16


def test_a_miss_is_reported_and_plotted(prefill, tmp_path):
    slow = replace(prefill[0], target=200)
    assert "200: MISSED (shared pipe)" in ceilings.report([slow])
    ceilings.plot([replace(slow, work=name) for name in "abcd"], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def run_small_timing_cases():
    from vllm.longtail import kernels

    kernels.load()
    dense = shapes.Model("dense", 4, 2, 64, 128, 128)
    cases = [
        timings.attention_case(dense, 1, 20, 20),
        timings.attention_case(dense, 2, 1, 40),
        timings.attention_case(dense, 1, 1, 40, torch.float8_e4m3fn),
        timings.matmul_case(dense, "down", 2),
        timings.matmul_case(replace(dense, experts=4, top_k=2), "down", 9),
    ]

    def run_once(call):
        call()
        return 1.0

    return [timings.time_case(case, True, run_once) for case in cases]


def test_the_timing_cases_run_on_a_mocked_card(v100):
    record = v100.run(partial(run_small_timing_cases))
    assert not record.problems, "\n".join(record.problems)
    timed = [sum(cell.endswith(" us") for cell in row) for row in record.result]
    assert timed == [3, 3, 1, 3, 1]
