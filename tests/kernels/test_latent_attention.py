"""Latent attention: one wide KV head, whose values are the first dims of its keys."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.checks import assert_accurate, check, run_guarded
from tests.kernels.test_attention import CACHE_DTYPES, either_side
from tests.support.parameters import tiered
from tools.kernels.executor import Order
from vllm.longtail.kernels.testing.attention import (
    Batch,
    Shape,
    as_latent,
    covering_shapes,
)

# A decode that splits, drafts, an empty place in a graph, a prompt and a first token.
MIXED = Shape(((1, 330), (3, 70), (0, 0), (9, 9), (1, 1)), group=5)
# Latent and rotary dims: DeepSeek's and GLM's, Mistral Small 4's, and with no rotation.
SIZES = [(512, 64), (256, 64), (512, 0), (504, 56), (8, 8)]


def latent(lengths, heads=5, **options):
    return as_latent(Shape(lengths, group=heads, **options))


@pytest.mark.parametrize("sizes", tiered(SIZES, SIZES[:2]))
def test_latent_sizes(device, sizes):
    check(Batch(as_latent(MIXED, *sizes), device))


@pytest.mark.parametrize("heads", tiered([1, 15, 16, 17, 20, 32, 33, 128], [20]))
def test_any_number_of_heads(device, heads):
    check(Batch(latent(((1, 250), (2, 40)), heads), device))


@pytest.mark.parametrize("cache_dtype", tiered(CACHE_DTYPES[1:], CACHE_DTYPES[1:2]))
def test_8_bit_cache(device, cache_dtype):
    check(Batch(as_latent(replace(MIXED, cache_dtype=cache_dtype)), device))


def test_a_block_of_drafts_that_see_each_other(device):
    check(Batch(latent(((4, 50), (4, 4)), causal=False), device))


@pytest.mark.exhaustive
@pytest.mark.parametrize("block_size", [16, 48, 64])
def test_keys_either_side_of_every_edge(device, block_size):
    counts = [0, 1, *either_side(16, 32, 48, 64, 96, 192)]
    lengths = tuple((tokens, keys) for keys in counts for tokens in (1, 7))
    check(Batch(latent(lengths, block_size=block_size), device))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", covering_shapes(64, 3))
def test_covering_shapes(device, shape):
    check(Batch(as_latent(shape), device))


@pytest.mark.exhaustive
def test_outliers_and_nan(device):
    batch = Batch(latent(((2, 300), (1, 300))), device)
    batch.query[..., -3] = 300
    for keys in batch.keys:
        keys[::29, :, -3] = 300
    batch.fill_cache()
    assert check(batch).isfinite().all()
    batch.keys[0][5, :, -1] = torch.nan
    batch.fill_cache()
    output = run_guarded(batch)
    assert output[:2].isnan().all()
    assert output[2:].isfinite().all()


@pytest.mark.parametrize("sizes", [(512, 64), (512, 0)])
def test_the_cache_is_written_as_its_two_parts(device, sizes):
    batch = Batch(as_latent(Shape(((1, 20),)), *sizes), device)
    at = torch.arange(20, device=device)
    slots = batch.block_table[0, at // 16] * 16 + at % 16
    cache = torch.full_like(batch.kv_cache, torch.nan)
    torch.ops.longtail.write_kv_cache(cache, *batch.keys[0].split(sizes, -1), slots)
    torch.testing.assert_close(cache, batch.kv_cache, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((520, 8), "the latent size must be a multiple of 8 up to 512, not 520"),
        ((64, 72), "the rotary size must be a multiple of 8 up to 64, not 72"),
    ],
)
def test_sizes_with_no_kernel_are_named(device, sizes, message):
    with pytest.raises(RuntimeError, match=message):
        run_guarded(Batch(as_latent(MIXED, *sizes), device))


@pytest.mark.no_card
@pytest.mark.parametrize("shape", [latent(((3, 70),)), Shape(((9, 70),), 512)])
def test_wide_heads_give_the_same_bits_in_any_thread_order(executor, shape):
    batch = Batch(shape)
    forward = check(batch)
    for order, seed in [(Order.REVERSE, 0), (Order.SHUFFLED, 1)]:
        executor.reset(order, seed)
        assert torch.equal(run_guarded(batch), forward), f"inaccurate in {order!r}"


@pytest.mark.no_card
def test_a_decode_reads_each_key_once_with_no_bank_conflicts(executor):
    batch = Batch(latent(((1, 300),), heads=16))
    executor.reset(count_traffic=True)
    executor.watch(batch.kv_cache)
    check(batch)
    traffic = executor.traffic("prefill_attention")
    assert traffic.loaded_bytes == 32 * traffic.loaded_sectors == batch.keys[0].nbytes
    assert traffic.shared_wavefronts > 0 == traffic.bank_conflicts


@pytest.mark.no_card
def test_a_graph_replays_with_other_lengths(executor):
    batch, later = (
        Batch(latent(each)) for each in (((1, 250), (2, 9)), ((2, 9), (1, 250)))
    )
    output = torch.full(batch.output_shape, torch.nan, dtype=torch.half)
    with executor.recording():
        batch.attend(output, max_query_len=1)
    for name in ("query", "kv_cache", "block_table", "query_start_loc", "seq_lens"):
        getattr(batch, name).copy_(getattr(later, name))
    executor.replay()
    assert_accurate(later, output)
