"""The ops as torch sees them: schemas, streams, and errors for bad arguments."""

import pytest
import torch

from tests.kernels.checks import assert_accurate
from vllm.longtail.kernels.testing.attention import Batch, Shape

SHAPE = Shape(((20, 20), (1, 140)), kv_heads=2, alibi=True, sinks=torch.half)


@pytest.fixture
def batch(device):
    batch = Batch(SHAPE, device)
    batch.kv_cache.nan_to_num_()  # opcheck takes NaN != NaN for a mutation
    return batch


def new_output(batch):
    return batch.query.new_zeros(batch.query.shape)


def test_opcheck(batch):
    ops = torch.ops.longtail
    key, value = batch.normal(21, 2, 64), batch.normal(21, 2, 64)
    slots = torch.arange(-1, 20, device=batch.device)
    unpaged = (batch.query, key, value, batch.query_start_loc, 20, *batch.scoring())
    for op, arguments in [
        (ops.paged_attention, batch.arguments(new_output(batch))),
        (ops.varlen_attention, (new_output(batch), *unpaged)),
        (ops.write_kv_cache, (batch.kv_cache, key, value, slots)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("query", lambda t: t.float(), "query must have dtype Half, not Float"),
        ("query", lambda t: t.bfloat16(), "query must have dtype Half, not BFloat16"),
        ("query", lambda t: t.flatten(1), "query must have 3 dimensions, not 2"),
        ("query", lambda t: t[:, :3], "3 heads must be a multiple of the 2 KV heads"),
        ("query", lambda t: t.repeat(1, 1, 9), "multiple of 8 up to 512, not 576"),
        ("query", lambda t: t.repeat(1, 1, 2)[..., 1:65], "query must have contiguous"),
        ("query", lambda t: t.repeat(1, 1, 2)[..., ::2], "query must have contiguous"),
        ("kv_cache", lambda t: t[:, :, :8], "must be a multiple of 16, not 8"),
        (
            "kv_cache",
            lambda t: t[..., :64],
            "kv_cache must have size 128 in dimension 3",
        ),
        ("block_table", lambda t: t.long(), "block_table must have dtype Int"),
        ("block_table", lambda t: t[:1], "a row for each of the 2 sequences"),
        ("seq_lens", lambda t: t[:1], "seq_lens must have size 2"),
        ("alibi_slopes", lambda t: t[:1], "alibi_slopes must have size 4"),
        ("sinks", lambda t: t.double(), "sinks must have dtype Float"),
    ],
)
def test_bad_argument_is_named(batch, name, spoil, message):
    setattr(batch, name, spoil(getattr(batch, name)))
    with pytest.raises(RuntimeError, match=message):
        batch.attend(new_output(batch))


def test_runs_on_the_current_stream(batch, on_card):
    if not on_card:
        pytest.skip("the host executor has no streams")
    output, query = new_output(batch), batch.query.clone()
    batch.query.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on another stream would see zeros
        batch.query.copy_(query)
        batch.attend(output)
    torch.cuda.synchronize()
    assert_accurate(batch, output)
