"""Quantized layers of a bf16 model, with values far outside fp16's range. The scaling
is the same for each family of kernels, so this runs on the one that is loaded."""

import pytest
import torch

from tests.quant.layers import as_rank, assert_close, finish, load, random_matrix
from tests.quant.recipes import AWQ, FP8, packed
from tests.quant.test_experts import HIDDEN, ROUTES, Checkpoint
from tests.quant.test_selection import linear
from vllm.longtail.quant import backends

SIZES = torch.tensor([[1e-9], [1.0], [1e3], [1e7], [1.0]])
TOLERANCE = 0.02
RECIPES = pytest.mark.parametrize("recipe", [AWQ(128), packed(8), FP8("tensor")])


@pytest.fixture(autouse=True)
def _as_on_a_gcn_chip(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(backends, "scaled_dtypes", lambda: (torch.bfloat16,))


@RECIPES
def test_linear_layers(recipe):
    stored, weight = recipe.quantize(random_matrix(64, 256))
    x = (torch.randn(len(SIZES), 256) * SIZES).bfloat16()
    with as_rank(dtype=torch.bfloat16):
        layer = linear(recipe.config())
        load(layer, stored)
        found = finish(layer).quant_method.apply(layer, x)
    assert found.dtype == torch.bfloat16
    assert_close(found, x.float() @ weight.T, TOLERANCE)


@RECIPES
@pytest.mark.parametrize("has_bias", [False, True])
def test_experts(recipe, has_bias):
    checkpoint = Checkpoint(recipe, has_bias)
    x = (torch.randn(len(ROUTES), HIDDEN) * SIZES).bfloat16()
    weights = 8 * torch.rand(ROUTES.shape)
    with as_rank(dtype=torch.bfloat16):
        found = checkpoint.run(x, weights, ROUTES, has_bias=has_bias)
    assert_close(found[:-1], checkpoint.mixture(x, weights), TOLERANCE)
    assert not found[-1].any()
