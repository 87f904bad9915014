import pytest
import torch

from tests.kernels.test_attention import CACHE_DTYPES, HEAD_SIZES
from vllm.longtail.kernels.testing.attention import Batch, CacheWrite, Shape


def write_and_compare(batch, slots, padding_tokens=0):
    write = CacheWrite(batch, slots, padding_tokens)
    torch.ops.longtail.write_kv_cache(*write.arguments)
    assert torch.equal(batch.kv_cache, write.expected)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
@pytest.mark.parametrize("kv_heads", [1, 19])
def test_writes_its_slots_and_skips_padding(device, head_size, order, kv_heads):
    shape = Shape(((1, 1),), head_size, kv_heads, block_size=48, cache_order=order)
    write_and_compare(Batch(shape, device), [47, -1, 48, 0, 191, 100, -1])


@pytest.mark.parametrize("value_size", [8, 64])
def test_writes_its_slots_with_narrower_values(device, value_size):
    shape = Shape(((1, 1),), 512, kv_heads=3, value_size=value_size)
    write_and_compare(Batch(shape, device), [17, -1, 0, 63])


@pytest.mark.parametrize("slots", [[], [-1], [5, 20]])
def test_keys_past_the_last_slot_are_padding(device, slots):
    write_and_compare(Batch(Shape(((1, 1),)), device), slots, padding_tokens=3)


@pytest.mark.parametrize("dtype", CACHE_DTYPES[1:])
@pytest.mark.parametrize("scales", [(1.0, 0.37), (300.0, 2.0**-6)])
def test_every_half_narrows_as_in_torch(device, dtype, scales):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.half).view(-1, 1, 64)
    cache = torch.zeros(len(halves) // 16, 1, 16, 128, dtype=dtype, device=device)
    tokens, slots = halves.to(device), torch.arange(len(halves), device=device)
    scales = torch.tensor(scales)
    torch.ops.longtail.write_kv_cache(cache, tokens, tokens, slots, *scales.to(device))

    largest = torch.finfo(dtype).max
    expected = torch.cat([halves.float() / scale for scale in scales], dim=-1)
    expected = expected.clamp(-largest, largest).to(dtype).float()
    expected[~halves.isfinite().repeat(1, 1, 2)] = torch.nan
    written = cache.cpu().float().view_as(expected)
    torch.testing.assert_close(written, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", CACHE_DTYPES[1:])
@pytest.mark.parametrize("tokens", [1, 20])
def test_every_cached_byte_widens_as_in_torch(device, dtype, tokens):
    """With a single key, attention returns its value."""
    batch = Batch(Shape(((tokens, 1),), 256, causal=False, cache_dtype=dtype), device)
    values = torch.arange(256, device=device).byte().view(dtype)
    batch.kv_cache[batch.block_table[0, 0], 0, 0, 256:] = values
    batch.v_scale = torch.tensor(1.0, device=device)
    output = batch.attend(batch.query.clone())
    expected = values.half().expand_as(output)
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
