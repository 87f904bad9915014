"""What upstream's compiled ops compute, in plain torch. Each is named after its op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tools.rehearsal.mock import memory


def find(op: str) -> Callable[..., Any]:
    name = op.partition("::")[2]
    if name.startswith("cutlass_") and "support" in name:
        return lambda capability: False
    if name not in globals():
        raise NotImplementedError(f"{__file__} has no model of {op}. Add one.")
    return globals()[name]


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


def topk_softmax(
    weights: Tensor,
    experts: Tensor,
    source_rows: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: None = None,
    is_padding: Tensor | None = None,
) -> None:
    top = logits.float().softmax(-1).topk(weights.size(-1))
    weights.copy_(top.values / (top.values.sum(-1, True) if renormalize else 1))
    experts.copy_(top.indices)
    if is_padding is not None:
        experts[is_padding] = -1


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_count: Tensor,
    expert_map: Tensor | None = None,
    scatter_idx: None = None,
) -> None:
    sorted_ids.fill_(topk_ids.numel())
    block_experts.fill_(-1)
    block = 0
    for expert in range(num_experts):
        local = expert if expert_map is None else int(expert_map[expert])
        tokens = (topk_ids.flatten() == expert).nonzero().flatten()
        if local >= 0:
            blocks = -(-len(tokens) // block_size)
            sorted_ids[block * block_size :][: len(tokens)] = tokens
            block_experts[block : block + blocks] = local
            block += blocks
    padded_count.fill_(block * block_size)


def moe_lora_align_block_size(
    topk_ids: Tensor,
    token_adapters: Tensor,
    num_experts: int,
    block_size: int,
    max_adapters: int,
    max_padded_count: int,
    max_blocks: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_counts: Tensor,
    is_enabled: Tensor,
    adapters: Tensor,
    expert_map: Tensor | None,
) -> None:
    for adapter in adapters.tolist():
        if 0 <= adapter < max_adapters and is_enabled[adapter]:
            is_other = token_adapters[: len(topk_ids), None] != adapter
            outputs = (sorted_ids, block_experts, padded_counts)
            ids, experts, count = (t.view(max_adapters, -1)[adapter] for t in outputs)
            own = topk_ids.masked_fill(is_other, -1)
            moe_align_block_size(
                own, num_experts, block_size, ids, experts, count, expert_map
            )


def moe_sum(
    x: Tensor,
    result: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: None = None,
) -> None:
    if topk_ids is not None:
        x = x.masked_fill(topk_ids[..., None] < 0, 0)
    result.copy_(x.float().sum(1))
