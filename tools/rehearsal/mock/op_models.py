"""What upstream's compiled ops compute, in plain torch. Each is named after its op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tools.rehearsal.mock import expert_op_models, latent_op_models, memory


def find(op: str) -> Callable[..., Any]:
    name = op.partition("::")[2]
    if name.startswith("cutlass_") and "support" in name:
        return lambda capability: False
    models = globals() | vars(expert_op_models) | vars(latent_op_models)
    if name not in models:
        raise NotImplementedError(f"{__file__} has no model of {op}. Add one.")
    return models[name]


def get_cuda_view_from_cpu_tensor(host: Tensor) -> Tensor:
    view = memory.at_address(host.data_ptr(), host.numel(), host.dtype)
    view.untyped_storage().owner = host  # type: ignore[attr-defined]
    return memory.place(view.view(host.shape))


def get_max_shared_memory_per_block_device_attribute(card: int) -> int:
    properties: Any = torch.cuda.get_device_properties(card)
    return properties.shared_memory_per_block_optin


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach()


def vocab_parallel_embedding(
    result: Tensor, tokens: Tensor, weight: Tensor, start: int, end: int, *added: int
) -> None:
    """No rehearsed model has an added vocabulary."""
    is_here = (tokens >= start) & (tokens < end)
    result.zero_()
    result[is_here] = weight[tokens[is_here] - start]


def rms_norm(result: Tensor, x: Tensor, weight: Tensor | None, epsilon: float) -> None:
    normalized = functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon)
    result.copy_(normalized if weight is None else normalized * weight)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    rms_norm(x, residual.add_(x), weight, epsilon)


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[..., None]:
    def op(result: Tensor, x: Tensor) -> None:
        gate, up = x.float().chunk(2, dim=-1)
        result.copy_(activation(gate) * up)

    return op


silu_and_mul = _gated(functional.silu)
gelu_and_mul = _gated(functional.gelu)
gelu_tanh_and_mul = _gated(lambda x: functional.gelu(x, approximate="tanh"))


def mul_and_silu(result: Tensor, x: Tensor) -> None:
    up, gate = x.float().chunk(2, dim=-1)
    result.copy_(functional.silu(gate) * up)


def _clamped_swiglu(
    gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float
) -> Tensor:
    gate, up = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + beta)


def silu_and_mul_with_clamp(
    result: Tensor, x: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    gate, up = x.chunk(2, dim=-1)
    result.copy_(_clamped_swiglu(gate, up, limit, alpha, beta))


def swigluoai_and_mul(
    result: Tensor, x: Tensor, alpha: float = 1.702, limit: float = 7.0
) -> None:
    result.copy_(_clamped_swiglu(x[..., ::2], x[..., 1::2], limit, alpha, beta=1))


def relu_squared(result: Tensor, x: Tensor) -> None:
    result.copy_(x.float().relu().square())


def gelu_new(result: Tensor, x: Tensor) -> None:
    result.copy_(functional.gelu(x.float(), approximate="tanh"))


def gelu_quick(result: Tensor, x: Tensor) -> None:
    result.copy_(x * torch.sigmoid(1.702 * x.float()))


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    cos, sin = cos_sin_cache[positions.flatten(), None].float().chunk(2, dim=-1)
    for tensor in (query,) if key is None else (query, key):
        turned = tensor.view(positions.numel(), -1, head_size)[..., : 2 * cos.size(-1)]
        x, y = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
        new_x, new_y = x * cos - y * sin, y * cos + x * sin
        x.copy_(new_x)
        y.copy_(new_y)
