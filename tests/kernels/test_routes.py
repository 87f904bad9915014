"""One sort of a layer's routes, and the products that use it."""

import pytest
import torch

from tests.kernels.checks import assert_within_bound, guarded
from vllm.longtail.kernels.routes import Routes
from vllm.longtail.kernels.testing.matmul import ExpertProduct, Weights
from vllm.longtail.kernels.variants import matmul_variants

# The rows of each id. They end in tiles of many sizes, and -1 and 7 have no weights.
ROWS = {-1: 10, 0: 1, 1: 0, 2: 12, 3: 20, 4: 31, 5: 75, 7: 3}


def uneven_product(device, quantization="int4"):
    ids = torch.tensor(list(ROWS)).repeat_interleave(torch.tensor(list(ROWS.values())))
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    weights = Weights(quantization, (6, 40, 64), 32, device)
    product = ExpertProduct(
        weights, ids[order].view(-1, 2), with_bias=True, with_route_weights=True
    )
    product.route_weights[product.expert_ids < 0] = torch.nan  # as padding may have
    return product


def check(product, sorted_routes, variant=None):
    def run(output):
        arguments = *product.arguments(output), sorted_routes, variant
        torch.ops.longtail.expert_matmul(*arguments)

    output = guarded(product.output_shape, product.weights.device, run)
    assert_within_bound(output, product.reference, variant)


@pytest.mark.parametrize("format", ["int4", "fp16"])
def test_one_sort_serves_every_variant(device, format):
    product = uneven_product(device, format)
    routes = Routes(product.expert_ids, 6)
    for variant in matmul_variants(format):
        check(product, routes.sorted, variant)


def test_unsorted_routes_are_right_too(device):
    check(uneven_product(device), None)


@pytest.mark.no_card
@pytest.mark.parametrize(("tokens", "sorts"), [(1, 0), (2, 1)])
def test_routes_are_sorted_at_most_once(executor, tokens, sorts):
    routes = Routes(torch.zeros(tokens, 1, dtype=torch.int32), 4)
    assert executor.launches("sort_routes") == 0
    assert routes.sorted is routes.sorted
    assert executor.launches("sort_routes") == sorts


def test_sort_opcheck(device):
    ids = uneven_product(device).expert_ids
    arguments = Routes(ids, 6).sorted, ids, 6
    results = torch.library.opcheck(torch.ops.longtail.sort_routes.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_routes_sorted_for_other_sizes_are_refused(device):
    product = uneven_product(device)
    other = Routes(product.expert_ids, 5).sorted
    with pytest.raises(RuntimeError, match="sorted_routes must have size"):
        check(product, other)
    with pytest.raises(RuntimeError, match="sorted_routes must have size"):
        torch.ops.longtail.sort_routes(other, product.expert_ids, 6)
