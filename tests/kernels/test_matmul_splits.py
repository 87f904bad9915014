"""Dense products whose inner dimension is divided among blocks."""

import pytest
import torch

from tests.kernels.checks import check_product
from tests.support.parameters import tiered
from tools.kernels.executor import Order
from vllm.longtail.kernels.testing.matmul import DenseProduct, Weights
from vllm.longtail.kernels.variants import matmul_variants

# Too few columns to fill a card, and a ragged end.
SHAPE = 40, 3112


@pytest.fixture
def variants(library):
    """Those that split."""
    names = [
        name for name, each in matmul_variants("int4").items() if each.min_split_inner
    ]
    assert names
    return names


@pytest.mark.parametrize("group_size", tiered([32, 128, 1024, None], [32, 1024]))
@pytest.mark.parametrize("rows", tiered([1, 29, 70], [29]))
def test_splits_add_up(device, variants, group_size, rows):
    """A split may begin in the middle of a group."""
    weights = Weights("int4 with zeros", SHAPE, group_size, device)
    for variant in variants:
        check_product(DenseProduct(weights, rows, with_bias=True), variant=variant)


@pytest.mark.parametrize("name", tiered(["nvfp4", "mxfp4"], ["mxfp4"]))
def test_splits_of_fp4_add_up(device, variants, name):
    """Each is scaled by its column before the bias is added."""
    product = DenseProduct(Weights(name, SHAPE, device=device), 9, with_bias=True)
    for variant in variants:
        check_product(product, variant=variant.replace("int4", "fp4"))


def test_splits_add_up_over_many_columns(device, variants):
    product = DenseProduct(Weights("int4", (520, 2048), 128, device), 2)
    check_product(product, variant=variants[0])


@pytest.mark.no_card
def test_splits_read_each_weight_and_each_sum_once(executor, variants, pytestconfig):
    product = DenseProduct(Weights("int4", (64, 3072), 128), 16)
    weight = product.weights.tensors[0]
    is_hygons = pytestconfig.getoption("matrix_cores", None) == "mmac"
    for variant in variants:
        executor.reset(count_traffic=True)
        product.run(product.new_output(), variant=variant)
        splits = executor.last_shape(product.op).grid[2]
        assert splits > 2
        sums = 32 * executor.traffic("add_splits").loaded_sectors
        assert sums == executor.traffic(product.op).stored_bytes == splits * 16 * 64 * 4
        # Those two have some as they hand over their sums, after the main loop.
        if "two_waves" not in variant and not (is_hygons and "matrix" in variant):
            assert executor.traffic(product.op).bank_conflicts == 0

        executor.reset(count_traffic=True)
        executor.watch(weight)
        product.run(product.new_output(), variant=variant)
        assert executor.traffic(product.op).loaded_bytes == weight.nbytes


@pytest.mark.no_card
def test_block_order_changes_no_bit_of_splits(executor, variants):
    product = DenseProduct(Weights("int4", SHAPE, 64), 20)
    for variant in variants:
        executor.reset()
        forward = check_product(product, variant=variant)
        for order in (Order.REVERSE, Order.SHUFFLED):
            executor.reset(order)
            assert torch.equal(check_product(product, variant=variant), forward)


def test_a_split_may_pass_fp16s_range(device, variants):
    product = DenseProduct(Weights("int4", (32, 4096), device=device), 1)
    weight, scales, _ = product.weights.tensors
    weight[:, :64], weight[:, 64:] = -1, 0x11111111  # 7 and -7
    scales.fill_(1)
    product.input.fill_(1024)[0, 0] += 1
    for variant in variants:
        assert (product.run(product.new_output(), variant=variant) == 7).all()
