"""The timings of `make gpu-check` run, on mocked cards and a small model."""

from dataclasses import replace

import pytest

from benchmarks import shapes, timings
from tools.rehearsal.mock import interpreter
from vllm.longtail.tuning.timing import limits, timer, trial


def small_rows(experts):
    shapes.PREFILL_TOKENS, shapes.DECODE_BATCHES = 20, ((2, 40),)
    shapes.FEW_ROWS, shapes.MIDDLE_ROWS, shapes.MANY_ROWS = (2,), (), ()
    trial._MOST_CALLS = 2
    timer.Timer.measure = interpreter.paused()(timer.Timer.measure)
    model = shapes.Model("small", 4, 1, 64, 128, 128, experts, top_k=2 * bool(experts))
    trials = [*timings.attention_of(model, False), *timings.matmuls_of(model)]
    return [timings.row_of(t, timer.Timer(), limits.Limits(1e9, 1e12)) for t in trials]


def assert_timed(record, formats):
    assert record.problems == []
    assert [row[0].split()[0] for row in record.result] == ["attention"] * 3 + formats
    assert all(float(row[3]) > 0 and float(row[7]) > 0 for row in record.result)
    assert all(float(row[6]) > 0 for row in record.result[3:])


def test_experts_on_a_v100(v100):
    assert_timed(v100.run(small_rows, experts=4), ["int4"] * 2)


@pytest.mark.exhaustive
def test_dense_layers_on_an_mi50(mi50):
    assert_timed(mi50.run(small_rows, experts=0), ["int4", "fp16"] * 2)


def gated_delta_rows():
    shapes.SHORT_TURNS, shapes.AGENT_PREFILL_TOKENS = ((3, 0),), 40
    trial._MOST_CALLS = 1
    model = replace(shapes.QWEN_27B, delta_key_heads=1, delta_value_heads=1)
    trials = timings.gated_delta_of(model, False)
    return [timings.row_of(t, timer.Timer(), limits.Limits(1e9, 1e12)) for t in trials]


@pytest.mark.exhaustive
def test_gated_delta_on_a_v100(v100):
    record = v100.run(gated_delta_rows)
    assert record.problems == []
    assert [row[1:3] for row in record.result] == [
        [tokens, "gated_delta_values16"] for tokens in ("3", "40")
    ]
    assert all(float(row[3]) > 0 and float(row[7]) > 0 for row in record.result)
