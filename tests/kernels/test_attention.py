"""Our attention kernels against PyTorch. Unused cache slots are NaN throughout."""

import random
from dataclasses import replace
from itertools import permutations, product

import pytest
import torch

from tests.kernels.checks import assert_accurate, check, run_guarded
from tests.support.parameters import tiered
from vllm.longtail.kernels.testing.attention import Batch, Shape

HEAD_SIZES = [64, 80, 96, 128, 256, 512]
CACHE_DTYPES = [torch.half, torch.float8_e4m3fn, torch.float8_e5m2]
# A whole prompt, a later chunk, a decode that splits, draft tokens, a first token.
MIXED = ((70, 70), (40, 150), (1, 300), (3, 131), (1, 1))
IMAGES = ((3, 45), (46, 60), (115, 140), (290, 400))
FEATURES = {
    "window": {"window": 37},
    "window of one": {"window": 1},
    "window past the start": {"window": 10**12},
    "soft cap": {"soft_cap": 1.5},
    "alibi": {"alibi": True},
    "fp32 sinks": {"sinks": torch.float32},
    "fp16 sinks": {"sinks": torch.float16},
    "non-causal": {"causal": False},
    "non-causal window": {"causal": False, "window": 20},
    "non-causal alibi": {"causal": False, "alibi": True},
    "spans": {"spans": IMAGES},
    "spans past the window": {"spans": IMAGES, "window": 9},
    "clipped spans": {"spans": IMAGES, "window": 9, "window_clips_spans": True},
    "e4m3 cache": {"cache_dtype": torch.float8_e4m3fn},
    "e5m2 cache": {"cache_dtype": torch.float8_e5m2},
    "8-bit cache and cap": {"cache_dtype": torch.float8_e4m3fn, "soft_cap": 1.5},
    "all": {"window": 100, "soft_cap": 30.0, "alibi": True, "sinks": torch.float32},
}
FEATURES_WITH_KERNELS = ("e4m3 cache", "8-bit cache and cap", "all")


def either_side(*edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


@pytest.mark.parametrize(
    "head_size", tiered([*HEAD_SIZES, 8, 32, 72, 112, 192, 328], [*HEAD_SIZES, 8, 72])
)
def test_mixed_batch(device, head_size):
    check(Batch(Shape(MIXED, head_size, kv_heads=2), device))


@pytest.mark.parametrize(
    "sizes", tiered([(72, 8), (192, 128), (128, 64), (512, 264)], [(72, 8)])
)
def test_values_narrower_than_keys(device, sizes):
    lengths = (*MIXED, (19, 700))
    check(Batch(Shape(lengths, sizes[0], kv_heads=2, value_size=sizes[1]), device))


def feature_cases():
    """Each feature at one head size, and those with kernels of their own at all."""
    for feature, head_size in product(FEATURES, HEAD_SIZES):
        has_kernel = feature in FEATURES_WITH_KERNELS
        # Heads of 512 have one kernel for scores that are and are not adjusted.
        is_repeat = (feature, head_size) == ("e4m3 cache", 512)
        is_a_path = head_size == 64 or (has_kernel and not is_repeat)
        marks = () if is_a_path else pytest.mark.exhaustive
        yield pytest.param(feature, head_size, marks=marks)


@pytest.mark.parametrize(("feature", "head_size"), list(feature_cases()))
def test_feature(device, feature, head_size):
    check(Batch(Shape(MIXED, head_size, **FEATURES[feature]), device))


@pytest.mark.parametrize("group", tiered([1, 2, 3, 7, 8, 9, 16, 17, 71], [1, 7, 9, 71]))
def test_any_group_size(device, group):
    lengths = ((19, 40), (1, 200), (2, 77))
    check(Batch(Shape(lengths, kv_heads=2, group=group, alibi=True), device))


@pytest.mark.parametrize("block_size", tiered([16, 32, 48, 80, 128, 528], [16, 48]))
@pytest.mark.parametrize("head_size", [64, 256])
def test_keys_either_side_of_a_page_edge(device, block_size, head_size):
    counts = either_side(block_size, 2 * block_size)
    lengths = tuple((min(tokens, keys), keys) for keys in counts for tokens in (1, 17))
    check(Batch(Shape(lengths, head_size, block_size=block_size), device))


@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, [64, 128]))
def test_keys_either_side_of_every_tile_and_split_edge(device, head_size):
    counts = [1, *either_side(8, 16, 32, 64, 128, 192)]
    check(Batch(Shape(tuple((1, keys) for keys in counts), head_size), device))
    check(Batch(Shape(tuple((17, 17 + n) for n in range(50)), head_size), device))


@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, HEAD_SIZES[:-1]))
def test_rows_either_side_of_every_tile_edge(device, head_size):
    counts = [1, *either_side(8, 16, 32, 64, 128)]
    check(Batch(Shape(tuple((n, n) for n in counts), head_size, group=1), device))


@pytest.mark.parametrize("window", tiered(either_side(8, 16, 32, 64), either_side(32)))
def test_windows_either_side_of_every_tile_edge(device, window):
    lengths = ((70, 128), (1, 128), (1, 129), (4, 200))
    check(Batch(Shape(lengths, window=window), device))


@pytest.mark.parametrize("sinks", [None, torch.float32])
@pytest.mark.parametrize("causal", [True, False])
def test_empty_sequences(device, causal, sinks):
    lengths = ((0, 0), (1, 0), (30, 30), (0, 50), (20, 0), (20, 5), (1, 90), (0, 0))
    batch = Batch(Shape(lengths, causal=causal, sinks=sinks), device)
    assert not check(batch)[batch.token_spans[4]].any()


@pytest.mark.parametrize("lengths", [(), ((0, 0),), ((0, 9), (0, 0))])
def test_empty_batch(device, lengths):
    assert run_guarded(Batch(Shape(lengths), device)).numel() == 0


@pytest.mark.parametrize(
    "order", tiered(permutations(range(3)), [(0, 2, 1), (2, 1, 0)])
)
def test_every_cache_layout(device, order):
    check(Batch(Shape(MIXED, kv_heads=3, block_size=32, cache_order=order), device))


@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, [64]))
def test_long_decode(device, head_size):
    check(Batch(Shape(((1, 9001), (1, 3)), head_size, group=7), device))


@pytest.mark.exhaustive
def test_decode_batch_that_fills_the_card(device):
    lengths = tuple((1, 1 + index) for index in range(170))
    check(Batch(Shape((*lengths, (1, 5000)), kv_heads=8, group=1), device))


@pytest.mark.parametrize("seed", tiered(range(60), range(5)))
def test_random_shape(device, seed):
    pick = random.Random(seed)
    tokens = [
        pick.choice([0, 1, 1, pick.randint(2, 9), pick.randint(10, 60)])
        for _ in range(4)
    ]
    shape = Shape(
        tuple((n, n + pick.choice([0, pick.randint(1, 400)])) for n in tokens),
        head_size=pick.choice(HEAD_SIZES),
        kv_heads=pick.randint(1, 3),
        group=pick.randint(1, 9),
        block_size=16 * pick.randint(1, 5),
        cache_order=tuple(pick.sample(range(3), 3)),
        causal=pick.random() < 0.7,
        window=pick.choice([0, pick.randint(1, 200)]),
        soft_cap=pick.choice([0.0, 0.0, 5.0]),
        alibi=pick.random() < 0.3,
        sinks=pick.choice([None, None, torch.half]),
        cache_dtype=pick.choice([torch.half, *CACHE_DTYPES]),
    )
    check(Batch(shape, device, seed))


def test_sequences_that_share_prefix_blocks(device):
    batch = Batch(Shape(((40, 104), (1, 65), (20, 150))), device)
    for index in (1, 2):
        batch.block_table[index, :4] = batch.block_table[0, :4]
        batch.keys[index][:64] = batch.keys[0][:64]
        batch.values[index][:64] = batch.values[0][:64]
    batch.kv_cache.fill_(torch.nan)
    batch.fill_cache()
    check(batch)


def test_table_entries_that_no_row_sees_are_not_followed(device):
    batch = Batch(Shape(((20, 200), (1, 200), (1, 17)), window=40), device)
    batch.block_table[:2, :8] = 2**30
    batch.block_table[2, 2:] = -(2**30)
    check(batch)


@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, HEAD_SIZES[:-1]))
def test_outliers(device, head_size):
    """Dot products far past fp16's range, and values near its end."""
    batch = Batch(Shape(MIXED, head_size), device)
    batch.query[..., 3] = 300
    for keys, values in zip(batch.keys, batch.values, strict=True):
        keys[::29, :, 3] = 300
        values[::7] *= 10_000
    batch.fill_cache()
    assert check(batch).isfinite().all()


def test_logits_far_below_zero(device):
    batch = Batch(Shape(MIXED), device)
    batch.query[..., 0] = 100
    for keys in batch.keys:
        keys[..., 0] = -100
    batch.fill_cache()
    check(batch)


@pytest.mark.parametrize("operand", ["keys", "values"])
@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
def test_nan_in_a_visible_token_is_not_hidden(device, operand, cache_dtype):
    lengths = ((30, 60), (1, 300), (1, 9), (1, 300))
    batch = Batch(Shape(lengths, cache_dtype=cache_dtype), device)
    for tensor in getattr(batch, operand)[:3]:
        tensor[5] = torch.nan
    batch.fill_cache()
    output = run_guarded(batch)
    assert output[:-1].isnan().all()
    assert output[-1].isfinite().all()


@pytest.mark.parametrize("hint", [0, 1, 5, 10_000])
def test_a_wrong_max_query_len_costs_only_speed(device, hint):
    batch = Batch(Shape(MIXED, group=3), device)
    assert_accurate(batch, run_guarded(batch, lambda out: batch.attend(out, hint)))


@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, [128]))
def test_reruns_are_bit_equal(device, head_size):
    batch = Batch(Shape(MIXED, head_size), device)
    first = check(batch)
    assert all(torch.equal(run_guarded(batch), first) for _ in range(3))


@pytest.mark.parametrize(
    "order", tiered([(0, 1, 2), (1, 0, 2), (2, 0, 1)], [(1, 0, 2)])
)
def test_cache_offsets_past_32_bits(device, order):
    """Over 2^32 bytes, of which only the pages in use are ever touched."""
    batch = Batch(Shape(((20, 40), (1, 150)), kv_heads=2, cache_order=order), device)
    small, skipped = batch.kv_cache, 2**19 + 2**16
    size = (skipped + len(small), *small.shape[1:])
    large = torch.empty_permuted(size, (*order, 3), dtype=torch.half, device=device)
    assert large.numel() > 2**31
    large[skipped:] = torch.nan
    batch.kv_cache = large
    batch.block_table += skipped
    for blocks, keys, values in zip(
        batch.block_table, batch.keys, batch.values, strict=True
    ):
        at = torch.arange(len(keys), device=device)
        torch.ops.longtail.write_kv_cache(
            large, keys, values, blocks[at // 16] * 16 + at % 16
        )
    torch.testing.assert_close(large[skipped:], small, rtol=0, atol=0, equal_nan=True)
    check(batch)


@pytest.mark.parametrize("head_size", [64, 72, 80, 128])
@pytest.mark.parametrize("feature", [{}, {"window": 20}, {"causal": True}])
def test_unpaged_keys(device, head_size, feature):
    lengths = tuple((n, n) for n in (1, 0, 15, 16, 17, 131, 5, 64))
    shape = Shape(lengths, head_size, kv_heads=2, causal=False)
    batch = Batch(replace(shape, **feature), device)

    def attend(output):
        torch.ops.longtail.varlen_attention(*batch.unpaged_arguments(output))

    assert_accurate(batch, run_guarded(batch, attend))


@pytest.mark.parametrize("causal", tiered([False, True], [False]))
@pytest.mark.parametrize(
    "sizes", tiered([(24, 16), (128, 128), (192, 128), (512, 512)], [(24, 16)])
)
def test_unpaged_keys_of_other_counts_and_their_log_sum_exp(device, sizes, causal):
    """Whole and split tiles, whole and split decodes, and a query with no keys."""
    lengths = ((40, 33), (19, 900), (0, 5), (1, 20), (2, 700), (3, 0), (20, 0))
    shape = Shape(lengths, sizes[0], 2, 1, causal=causal, value_size=sizes[1])
    batch = Batch(shape, device)
    expected = batch.log_sum_exp()
    found = torch.full_like(expected, torch.nan)

    def attend(output):
        arguments = (*batch.unpaged_arguments(output), batch.key_start_loc, found)
        torch.ops.longtail.varlen_attention(*arguments)

    assert_accurate(batch, run_guarded(batch, attend))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
