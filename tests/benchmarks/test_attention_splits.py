"""Short turns and drafts fill the card. Nothing here is timed."""

import multiprocessing
from dataclasses import replace

import pytest

from benchmarks import attention_splits, shapes
from benchmarks.attention_splits import Counts, count
from tests.support.parameters import tiered

ONE_KV_HEAD = shapes.QWEN_27B.on_cards(4)


@pytest.mark.slow
@pytest.mark.parametrize("keys", tiered([8192, 131072], [8192]))
@pytest.mark.parametrize("tokens", tiered([16, 100], [16]))
def test_a_short_turn_fills_a_v100(tokens, keys):
    assert count("volta", ONE_KV_HEAD, tokens, keys, reads=False).misses == []


@pytest.mark.slow
@pytest.mark.parametrize("cards", tiered([2, 4], [2]))
@pytest.mark.parametrize("tokens", tiered(range(2, 10), [9]))
def test_verifying_drafts_reads_the_cache_at_most_twice(tokens, cards):
    counts = count("volta", shapes.QWEN_35B.on_cards(cards), tokens, 8192, reads=True)
    assert counts.misses == []
    assert counts.read > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["volta", "gcn"])
def test_every_row_meets_its_targets(family):
    # This process may hold the other family's kernels.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        rows = pool.apply(attention_splits.all_rows, [family])
    assert [row.misses for row in rows] == [[]] * 48


def test_a_miss_is_reported():
    met = Counts("case", 80, busy_blocks=80, merge_blocks=80, stored=3, read=2)
    missed = replace(met, busy_blocks=79, merge_blocks=6, stored=3.1, read=3)
    assert met.misses == []
    assert "MISSED (blocks, merge, stored, read)" in attention_splits.report([missed])
