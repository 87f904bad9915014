"""The built-in 4-bit GEMMs meet their counted targets. Nothing here is timed."""

import pytest

from benchmarks import matmul_counts
from benchmarks.shapes import GROUP_SIZE, INT4, QWEN_35B
from vllm.longtail.kernels.testing.matmul import DenseProduct, Weights
from vllm.longtail.kernels.variants import matmul_variants

pytestmark = [pytest.mark.no_card, pytest.mark.no_matrix_cores, pytest.mark.slow]


@pytest.fixture
def counts(executor):
    return matmul_counts.MatmulCounts()


def test_no_counted_target_is_missed(executor):
    for rows in matmul_counts.all_tables().values():
        assert rows
        assert [row for row in rows if row.misses] == []


def test_any_count_of_rows_wastes_little_work(counts):
    """A variant's work depends only on the number of groups of 8 rows."""
    cases = {
        (counts.default(*shape, rows), -(-rows // 8))
        for shape in matmul_counts.dense_shapes()
        for rows in matmul_counts.WORK_RATIO_ROWS
    }
    ratios = [counts.work_ratio(variant, 8 * groups - 3) for variant, groups in cases]
    assert 1 <= min(ratios) <= max(ratios) <= matmul_counts.MAX_WORK_RATIO


def test_the_counts_tell_a_tiling_that_misses(counts, monkeypatch):
    narrow = matmul_variants("int4")["int4_rows8"]
    monkeypatch.setattr(counts, "default", lambda *sizes: narrow)
    count = counts.experts(QWEN_35B.on_cards(4), 1)
    assert count.bytes_per_warp <= 512
    assert count.idle_share >= 0.75


@pytest.mark.exhaustive
def test_one_tile_of_columns_stands_for_the_matrix(executor, counts):
    columns, inner, rows = 4608, 2048, 32
    count = counts.dense(columns, inner, rows)
    product = DenseProduct(Weights(INT4, (columns, inner), GROUP_SIZE), rows)
    product.input = product.input.contiguous()
    executor.reset(count_traffic=True)
    product.run(product.new_output())
    matmul, adding = map(executor.traffic, (product.op, "add_splits"))
    assert matmul.busy_blocks == count.blocks
    assert 32 * (matmul.loaded_sectors + adding.loaded_sectors) == count.loaded_bytes
