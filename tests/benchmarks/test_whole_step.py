"""The model of whole steps: its sampling, its bounds, and a small recorded engine."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks import shapes
from benchmarks.whole_step import loads
from benchmarks.whole_step.bounds import MEMORY_BANDWIDTH, PEAK_FLOPS, bound
from benchmarks.whole_step.launches import (
    FLOPS_PER_MMA,
    Launch,
    Load,
    Part,
    Recording,
    Source,
)
from benchmarks.whole_step.needed import needed_seconds
from benchmarks.whole_step.plot import plot
from benchmarks.whole_step.sampling import count_ours
from benchmarks.whole_step.steps import Step, launch_table, summary_table
from tools.kernels.executor import Executor
from vllm.longtail import kernels
from vllm.longtail.kernels.testing.attention import Batch, Shape

SMALL = replace(
    shapes.QWEN_27B,
    hidden_size=256,
    mlp_size=512,
    heads=4,
    layers=4,
    vocabulary=1280,
    delta_key_heads=2,
    delta_value_heads=4,
)
SMALL_MIXTURE = replace(SMALL, experts=16, top_k=2, shared_expert_size=256)
PRODUCT = Launch(Source.OURS, "weight_only_matmul", "a", "", flops=10**12)


def no_pipes(launch):
    return {}


@pytest.mark.parametrize("tokens", [1, 200])
def test_sampled_blocks_give_the_counts_of_the_whole_grid(tokens):
    kernels.load()
    batch = Batch(Shape(((tokens, 200),), head_size=64, kv_heads=2, group=4))
    output, executor = batch.query.new_empty(batch.query.shape), Executor()
    executor.reset(count_traffic=True)
    with executor.recording():
        batch.attend(output)
    sampled = {
        name.partition(":")[0]: count_ours(executor, index, shape.grid[:])
        for index, (name, shape) in enumerate(executor.recorded())
    }
    executor.replay()
    name = "decode_attention" if tokens == 1 else "prefill_attention"
    whole, counts = executor.traffic(name), sampled[name]
    executor.reset()
    assert counts.busy_blocks == whole.busy_blocks > 1
    assert counts.flops == pytest.approx(whole.mma_instructions * FLOPS_PER_MMA, 0.1)
    assert counts.loaded_bytes == pytest.approx(whole.loaded_sectors * 32, 0.1)


@pytest.mark.parametrize(("busy", "slowdown"), [(1, 80), (80, 1), (81, 160 / 81)])
def test_a_launch_lasts_as_long_as_its_busiest_multiprocessor(busy, slowdown):
    result = bound(replace(PRODUCT, blocks=500, busy_blocks=busy), 1, {})
    assert result.seconds == pytest.approx(slowdown * PRODUCT.flops / PEAK_FLOPS)
    assert result.limit == "tensor"


def test_a_busier_pipe_than_the_tensor_cores_sets_the_bound():
    launch = replace(PRODUCT, busy_blocks=80)
    result = bound(launch, 1, {"tensor": 8, "issue": 16})
    assert result.seconds == pytest.approx(2 * PRODUCT.flops / PEAK_FLOPS)
    assert result.limit == "issue"


@pytest.mark.parametrize(
    ("times_loaded", "busy", "limit"),
    [(2, 80, "memory"), (5, 80, "L2"), (1, 4, "few blocks")],
)
def test_bytes_are_bound_by_the_narrowest_path(times_loaded, busy, limit):
    size = 10**9
    launch = replace(PRODUCT, flops=0, busy_blocks=busy, input_bytes=size)
    result = bound(replace(launch, loaded_bytes=times_loaded * size), 1, {})
    assert result.limit == limit
    assert result.seconds >= size / MEMORY_BANDWIDTH


def test_a_decode_step_needs_the_weights_once():
    """The 27B has 24.4 billion weights in its layers, and 1.27 in its head."""
    needed = needed_seconds(shapes.QWEN_27B, Load("", 1, 1))
    moved = {part: seconds * MEMORY_BANDWIDTH for part, seconds in needed.items()}
    assert moved[Part.INT4_GEMM] == pytest.approx(24.35e9 * shapes.INT4_BYTES, 0.01)
    assert moved[Part.FP16_GEMM] == pytest.approx(2 * 1.27e9, 0.03)


def test_the_tables_and_the_plot_show_the_sums(tmp_path):
    launch = replace(PRODUCT, blocks=90, busy_blocks=80)
    recording = Recording(Load("a load", 1, 1), Counter({launch: 3}), 1)
    step = Step.model(SMALL, recording, no_pipes)
    assert "80 of 90" in launch_table(step)
    assert "4-bit GEMM: 23.9" in summary_table([step])
    plot([step], path := tmp_path / "plot.svg")
    assert " 23.9</text>" in path.read_text()
    assert "not timings" in path.read_text()


def record(v100, model, cards, load):
    [recording] = loads.record(v100, model, cards, [load])
    step = Step.model(model.on_cards(cards), recording, no_pipes)
    # The two are made apart, so a launch that the recording misses shows here. The
    # routes are random, and may reach fewer experts than the average.
    for part, seconds in step.needed.items():
        assert step.launched.get(part, 0) >= 0.8 * seconds, part
    return step


def times(step, name, shape=""):
    launches = step.recording.launches.items()
    return sum(n for e, n in launches if name in e.name and shape in e.shape)


def test_a_round_of_drafts_is_recorded_from_its_graphs(v100):
    step = record(v100, SMALL, 2, Load("round", 3, 100, drafts=2))
    # The target's head once, and the 4-bit copy for each draft.
    assert times(step, "aten::mm", "3 x 640, inner 256") == 1
    assert times(step, "weight_only_matmul:int4", "1 x 640, inner 256") == 2
    # Two for each layer and one for the embedding, in the target and in each draft.
    assert times(step, "all_reduce") == (2 * 4 + 1) + 2 * 3


@pytest.mark.exhaustive
def test_a_short_turn_computes_little_of_its_prefix(v100):
    step = record(v100, SMALL_MIXTURE, 1, Load("turn", 16, 1024))
    assert step.recording.computed_tokens == 64
    assert times(step, "expert_matmul") == 2 * 4
    assert times(step, "gated_delta_scan") == 3
