"""Prefill's tiles divide their keys among blocks when they are too few for the card."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.checks import assert_accurate, check, run_guarded
from tests.kernels.test_attention import FEATURES, HEAD_SIZES
from tests.support.parameters import tiered
from vllm.longtail.kernels.testing.attention import Batch, Shape

TURNS = Shape(((19, 700), (1, 200), (45, 500), (20, 20)), group=3)


@pytest.mark.parametrize("head_size", tiered([*HEAD_SIZES, 8, 72, 200], [72, 256]))
def test_short_turns(device, head_size):
    check(Batch(replace(TURNS, head_size=head_size, kv_heads=2), device))


@pytest.mark.parametrize("feature", tiered(FEATURES, ["spans", "8-bit cache and cap"]))
def test_short_turns_with_feature(device, feature):
    check(Batch(replace(TURNS, **FEATURES[feature]), device))


@pytest.mark.parametrize("feature", tiered(FEATURES, ["non-causal window"]))
@pytest.mark.parametrize("head_size", tiered([128, 256], [256]))
def test_drafts_with_feature(device, head_size, feature):
    shape = Shape(((5, 600), (4, 90), (5, 5)), head_size, group=6, **FEATURES[feature])
    check(Batch(shape, device))


@pytest.mark.parametrize("group", tiered([4, 6, 8], [8]))
@pytest.mark.parametrize("tokens", tiered(range(2, 10), [2, 3, 9]))
def test_every_number_of_drafts(device, tokens, group):
    check(Batch(Shape(((tokens, 500), (tokens, 70)), 256, group=group), device))


def test_short_turns_with_a_long_window_and_sinks(device):
    check(Batch(replace(TURNS, window=333, sinks=torch.half, alibi=True), device))


def test_splits_of_two_long_turns(device):
    """Each has more splits than a lane of the merge loads at once."""
    check(Batch(Shape(((17, 3300), (18, 1000)), 8, group=1), device))


def test_splits_of_a_prompts_first_rows_have_no_keys(device):
    check(Batch(Shape(((600, 600),), group=1), device))


def test_more_sequences_than_the_plan_has_lanes(device):
    short = [(n % 3 * 9, 20 + n) for n in range(35)]
    check(Batch(Shape((*short, (18, 900), *short, (17, 1300)), group=1), device))


@pytest.mark.exhaustive
def test_only_the_tiles_past_whole_rounds_split(device):
    check(Batch(Shape(((880, 1900),), kv_heads=3, group=8), device))


def test_nan_in_one_split_is_not_hidden(device):
    batch = Batch(Shape(((20, 600), (20, 600))), device)
    batch.values[0][300] = torch.nan
    batch.fill_cache()
    output = run_guarded(batch)
    assert output[:20].isnan().all()
    assert output[20:].isfinite().all()


@pytest.mark.no_card
@pytest.mark.parametrize(
    ("lengths", "split_tokens"),
    [
        (((19, 700),), 19),
        (((30, 30), (19, 900), (1, 900)), 19),
        (((200, 200),), 0),
        # These fill the card as they are, on either family.
        pytest.param(((17, 250),) * 480, 0, marks=pytest.mark.exhaustive),
    ],
)
def test_which_sequences_split(executor, lengths, split_tokens):
    batch = Batch(Shape(lengths, head_size=8, group=1))
    output = torch.empty_like(batch.query)
    executor.reset(count_traffic=True)
    executor.watch(output)
    assert_accurate(batch, batch.attend(output))
    merged = executor.traffic("prefill_merge_splits").stored_bytes
    assert merged == split_tokens * output[0].nbytes


def record(executor, lengths, kv_heads):
    """The 27B's launches. They are not run, so the tensors need no values."""
    tokens, keys = zip(*lengths, strict=True)
    query = torch.empty(sum(tokens), 6 * kv_heads, 256, dtype=torch.half)
    cache = torch.empty(1, kv_heads, 16, 512, dtype=torch.half)
    table = torch.zeros(len(tokens), 8192, dtype=torch.int32)
    starts, keys = torch.tensor([0, *tokens]).cumsum(0).int(), table.new_tensor(keys)
    arguments = query, query, cache, table, starts, keys
    with executor.recording(), torch.profiler.profile(profile_memory=True) as profile:
        torch.ops.longtail.paged_attention(*arguments, max(tokens), 1.0, True)
    scratch = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    return arguments, scratch


@pytest.mark.no_card
@pytest.mark.parametrize("tokens", [(16,), (100,) * 9, (8192, 5, 1), (1,) * 256])
def test_scratch_is_at_most_32_mib(executor, tokens):
    _, scratch = record(executor, [(each, 131072) for each in tokens], kv_heads=4)
    assert 0 < scratch <= 32 << 20


@pytest.mark.no_card
@pytest.mark.only_on("volta")
@pytest.mark.parametrize(
    ("lengths", "blocks"),
    [
        pytest.param([(1, 9000)] * 7 + [(16, 8192)], 80, id="a turn among decodes"),
        pytest.param([(5, 8192)] * 8, 80, id="eight verifications"),
        pytest.param([(2048, 2048)], 96, id="a prompt stays whole"),
        pytest.param([(2048, 65536)], 80 + 80, id="a chunk's last round splits"),
        pytest.param([(5, 131072), (2048, 2048)], 78 + 96, id="drafts and a prompt"),
    ],
)
def test_busy_blocks_of_a_batch(executor, lengths, blocks):
    # The recording points into these tensors.
    _arguments, _ = record(executor, lengths, kv_heads=1)
    grid = range(executor.last_shape("prefill_attention").grid[0])
    executor.count_block(0, 0)  # the plan
    assert sum(executor.block_multiplies(1, block) for block in grid) == blocks
