"""The modelled targets hold. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

from benchmarks import shapes, volta_ceilings
from benchmarks.ceiling_plot import plot
from benchmarks.ceiling_rows import Row, report
from benchmarks.volta_kernels import VoltaKernels

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ours():
    return VoltaKernels()


@pytest.fixture(scope="module")
def prefill(ours, v100):
    return list(volta_ceilings.prefill_rows(ours, v100))


def test_prefill_meets_its_targets_at_over_five_times_triton(prefill):
    assert [row.misses for row in prefill] == [[]] * 8
    assert all(row.ours.rate > 5 * row.upstream.rate for row in prefill)


@pytest.mark.parametrize("model", shapes.MODELS, ids=lambda model: model.name)
@pytest.mark.parametrize("dtype", [torch.half, torch.float8_e4m3fn])
def test_decode_meets_its_targets(ours, model, dtype):
    row = Row("", "", "", "GB/s", 900, ours.decode(model, 1, 4096, dtype), None)
    assert row.misses == []


@pytest.mark.parametrize("few", [True, False])
def test_4_bit_gemm_meets_its_targets(ours, few):
    assert [row.misses for row in volta_ceilings.matmul_rows(ours, few)] == [[]] * 16


def test_the_other_formats_meet_their_targets(ours):
    assert [row.misses for row in volta_ceilings.format_rows(ours)] == [[]] * 24


def test_a_miss_is_reported(prefill):
    assert "200: MISSED (shared pipe)" in report([replace(prefill[0], target=200)])


def test_the_plot_has_each_kinds_lowest_ceiling(ours, prefill, tmp_path):
    rows = [prefill[0], *volta_ceilings.matmul_rows(ours, few=True)]
    rows.append(replace(prefill[0], ours=replace(prefill[0].ours, rate=47e12)))
    for name in ("first.svg", "second.svg"):
        plot({volta_ceilings.CARD: rows}, tmp_path / name)
    drawing = (tmp_path / "first.svg").read_text()
    assert drawing == (tmp_path / "second.svg").read_text()
    assert ">47</text>" in drawing
    assert f">{prefill[0].ours.rate / 1e12:.0f}</text>" not in drawing
