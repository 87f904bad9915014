"""The fp16 matmul for few rows, against PyTorch."""

import pytest
import torch

from tests.kernels.checks import check_product
from tests.support.parameters import tiered
from vllm.longtail.kernels.testing.matmul import FewRowProduct, Weights

pytestmark = pytest.mark.only_on("gcn")


def check(rows, columns, inner, device, with_bias=True):
    weights = Weights("fp16", (columns, inner), device=device)
    return check_product(FewRowProduct(weights, rows, with_bias))


@pytest.mark.parametrize("rows", range(1, 17))
def test_each_number_of_few_rows(device, rows):
    check(rows, 43, 1160, device, with_bias=rows % 2)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("columns", tiered([7, 8, 9, 15, 16, 17, 1001], [7, 16, 17]))
@pytest.mark.parametrize("inner", [8, 504, 512, 520, 1032])
def test_few_rows_of_any_shape(device, rows, columns, inner):
    check(rows, columns, inner, device)


@pytest.mark.parametrize("variant", [f"fp16_few_rows{n}" for n in (1, 4, 8, 16)])
def test_every_few_row_variant(device, variant):
    weights = Weights("fp16", (19, 520), device=device)
    check_product(FewRowProduct(weights, 9, with_bias=True), variant=variant)


def test_few_rows_refuse_a_tiled_variant(device):
    product = FewRowProduct(Weights("fp16", (19, 64), device=device), 2)
    with pytest.raises(RuntimeError, match="must begin with fp16_few_rows"):
        product.run(product.new_output(), variant="fp16_rows16")


def test_few_rows_rerun_bit_equal(device):
    assert torch.equal(check(3, 40, 4096, device), check(3, 40, 4096, device))


def test_few_row_sums_pass_fp16s_range_on_the_way(device):
    weight = torch.full((1, 2048), 7.0, dtype=torch.half, device=device)
    weight[:, 1024:] = -7
    x = torch.full_like(weight, 1024.0)
    x[0, 0] += 1
    output = x.new_empty(1, 1)
    torch.ops.longtail.few_row_matmul(output, x, weight)
    assert output.item() == 7


@pytest.mark.no_card
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_few_rows_read_each_weight_once_in_whole_sectors(executor, rows):
    weight = torch.ones(24, 1536, dtype=torch.half)
    executor.reset(count_traffic=True)
    executor.watch(weight)
    x = weight.new_ones(rows, 1536)
    torch.ops.longtail.few_row_matmul(x.new_empty(rows, 24), x, weight)
    traffic = executor.traffic("few_row_matmul")
    assert traffic.loaded_bytes == 32 * traffic.loaded_sectors == weight.nbytes


def test_few_row_opcheck(device):
    x, weight = (torch.randn(n, 64, device=device).half() for n in (2, 5))
    op = torch.ops.longtail.few_row_matmul.default
    results = torch.library.opcheck(op, (x.new_zeros(2, 5), x, weight))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("rows", "dtype", "message"),
    [
        (17, torch.half, "at most 16 rows, not 17"),
        (2, torch.uint8, "weight must have dtype Half"),
    ],
)
def test_bad_few_row_argument_is_named(device, rows, dtype, message):
    x = torch.zeros(rows, 64, dtype=torch.half, device=device)
    weight = x.new_zeros(5, 64, dtype=dtype)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.longtail.few_row_matmul(x.new_empty(rows, 5), x, weight)
