"""The swapped layers, and who gets them, with no engine."""

import pytest
import torch
from torch import nn

from tests.quant.layers import as_rank, assert_close
from vllm.longtail.overflow import architectures, layers
from vllm.longtail.overflow.dtype import allows_float16
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.models.llama import LlamaMLP


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(layers, "tensor_model_parallel_all_reduce", lambda x: x)
    with as_rank(backend="auto"):
        yield


@pytest.mark.parametrize("weights", [1e-3, 1, 20])
def test_a_projection_is_as_exact_at_any_size_of_each_token(weights):
    matrix = (torch.randn(64, 256) * weights).half()
    sizes = torch.tensor([1e-8, 1e-3, 1, 1e4, 1e9], dtype=torch.float32)
    x = torch.randn(5, 256).float() * sizes[:, None]

    def projection(rows):
        assert rows.dtype == torch.float16
        return (rows.float() @ matrix.float().T).half(), None

    assert_close(layers.project_in_range(projection, x), x @ matrix.float().T)
    assert not layers.project_in_range(projection, x * 0).any()


@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
def test_the_norms_compute_what_upstreams_do_in_float32(kind):
    """The first row is small enough for epsilon to count."""
    original = kind(64, eps=1e-5)
    original.weight.normal_()
    ours = layers.ResidualNorm(original)
    assert ours.weight is original.weight
    sizes = torch.tensor([[1e-3], [1e6]], dtype=torch.float32)
    x, residual = torch.randn(2, 2, 64).float() * sizes
    found, total = ours(x, residual)
    expected, _ = original.float().forward_native(x.clone(), residual.clone())
    assert found.dtype == torch.float16
    assert_close(found, expected)
    assert torch.equal(total, x + residual)


@pytest.mark.parametrize(("scales", "is_swapped"), [(0, True), (1, False)])
def test_a_layer_with_a_stored_input_scale_is_left_alone(scales, is_swapped):
    """Our weight-only layers hold an empty one, to discard the checkpoint's."""
    mlp = LlamaMLP(64, 64, "silu")
    mlp.down_proj.input_scale = nn.Parameter(torch.ones(scales))
    swapped = architectures._GLM4["mlp"](mlp)
    assert isinstance(swapped, layers.GatedMLP) == is_swapped
    assert swapped.state_dict().keys() == mlp.state_dict().keys()


@pytest.mark.parametrize(
    ("model_class", "dtype", "allowed"),
    [
        ("Gemma3Model", "float16", True),
        ("Gemma3Model", torch.float16, True),
        ("Gemma3Model", "auto", False),  # this processor has bfloat16
        ("TransformersForCausalLM", "float16", False),
    ],
)
def test_who_may_use_float16(model_class, dtype, allowed):
    assert allows_float16(model_class, dtype) is allowed
