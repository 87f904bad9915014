"""What only the host executor can show of the attention kernels."""

import pytest
import torch

from tests.kernels.checks import check, run_guarded
from tests.kernels.test_attention import HEAD_SIZES, MIXED
from tests.support.parameters import tiered
from tools.kernels.executor import Order
from vllm.longtail.kernels.testing.attention import Batch, Shape

pytestmark = pytest.mark.no_card

PREFILL_KERNELS = {"prefill_attention", "prefill_merge_splits"}
DECODE_KERNELS = {"decode_attention", "decode_merge_splits"}
KERNELS = PREFILL_KERNELS | DECODE_KERNELS


@pytest.mark.parametrize("head_size", tiered(HEAD_SIZES, [64, 256]))
def test_thread_order_changes_no_bit(executor, head_size):
    batch = Batch(Shape((*MIXED, (17, 500)), head_size))
    forward = check(batch)
    for order, seed in [(Order.REVERSE, 0), (Order.SHUFFLED, 1), (Order.SHUFFLED, 2)]:
        executor.reset(order, seed)
        assert torch.equal(run_guarded(batch), forward), f"inaccurate in {order!r}"


@pytest.mark.parametrize(
    ("lengths", "ran"),
    [
        (((1, 30), (1, 9)), {"decode_attention"}),
        (((1, 900), (4, 9)), DECODE_KERNELS),
        (((200, 200),), {"prefill_attention"}),
        (((20, 900),), PREFILL_KERNELS),
        (((40, 40), (1, 900)), {"prefill_attention", *DECODE_KERNELS}),
    ],
)
def test_the_op_chooses_kernels_by_size(executor, lengths, ran):
    executor.reset(count_traffic=True)
    check(Batch(Shape(lengths)))
    assert {name for name in KERNELS if executor.traffic(name).stored_bytes} == ran


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_prefill_has_no_bank_conflicts(executor, head_size):
    batch = Batch(Shape(((20, 70),), head_size))
    for variant in torch.ops.longtail.attention_variants(head_size, False, False):
        executor.reset(count_traffic=True)
        batch.attend(batch.query.clone(), variant=variant)
        traffic = executor.traffic("prefill_attention")
        assert traffic.shared_wavefronts > 0
        assert traffic.bank_conflicts == 0


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_decode_reads_each_key_once_in_whole_sectors(executor, head_size):
    batch = Batch(Shape(((1, 1000),), head_size, group=7))
    executor.reset(count_traffic=True)
    executor.watch(batch.kv_cache)
    check(batch)
    has_decode = executor.launches("decode_attention")  # not Volta's heads of 512
    traffic = executor.traffic(
        "decode_attention" if has_decode else "prefill_attention"
    )
    needed = batch.keys[0].nbytes + batch.values[0].nbytes
    assert traffic.loaded_bytes == 32 * traffic.loaded_sectors == needed
