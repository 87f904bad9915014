"""The twins take the ops' arguments, and give their results."""

import pytest
import torch

from vllm.longtail.kernels import matmul, twins
from vllm.longtail.kernels.packing import unpack
from vllm.longtail.kernels.testing.matmul import (
    QUANTIZATIONS,
    DenseProduct,
    ExpertProduct,
    Weights,
)

QUANTIZED = [name for name in QUANTIZATIONS if name != "fp16"]


@pytest.fixture(params=[False, True], ids=["whole", "sliced"])
def workspace(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(twins, "_VALUES_BY_KERNEL", 7000)
        monkeypatch.setattr(twins, "_VALUES_BY_TORCH", 7000)


def assert_close(output, product):
    expected = product.reference(torch.double)
    assert (output - expected).abs().max() <= 0.002 * expected.abs().max()


@pytest.mark.parametrize("quantization", QUANTIZED)
@pytest.mark.parametrize("group_size", [32, 64, None])
def test_unpacking_rounds_once(device, quantization, group_size):
    weights = Weights(quantization, (3, 40, 136), group_size, device)
    found = unpack(*weights.arguments, 40, 136)
    assert torch.equal(found, weights.dequantized().half())


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("with_bias", [False, True])
def test_dense(device, workspace, quantization, with_bias):
    weights = Weights(quantization, (168, 104), 32, device)
    product = DenseProduct(weights, 5, with_bias)
    for twin in matmul.twin_names(weights.format, for_experts=False):
        output = product.new_output()
        matmul.linear(*product.arguments(output), variant=twin)
        assert_close(output, product)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("tokens", [2, 9], ids=["gathered", "masked"])
@pytest.mark.parametrize("is_down", [False, True], ids=["up", "down"])
def test_experts(device, workspace, quantization, tokens, is_down):
    weights = Weights(quantization, (5, 104, 72), 32, device)
    ids = weights.routes(tokens, 2, 5)
    ids[0, 1] = -1
    product = ExpertProduct(weights, ids, is_down, is_down, is_down)
    output = product.new_output()
    twin = matmul.torch_twin(weights.format)
    matmul.experts(*product.arguments(output), variant=twin)
    assert_close(output, product)
