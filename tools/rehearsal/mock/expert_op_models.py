"""What upstream's compiled ops for experts compute. See op_models.py."""

import torch
from torch import Tensor

_SIGMOID = 1  # as grouped_topk numbers its scoring functions


def _route(
    scores: Tensor,
    ranks: Tensor,
    count: int,
    renormalize: bool,
    scale: float,
    is_padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The experts are chosen by `ranks`, and weighed by `scores`."""
    experts = ranks.topk(count).indices
    weights = scores.gather(-1, experts)
    weights *= scale / (weights.sum(-1, True) if renormalize else 1)
    if is_padding is not None:
        experts[is_padding] = -1
    return weights, experts.int()


def _biased(scores: Tensor, bias: Tensor | None) -> Tensor:
    return scores if bias is None else scores + bias


def topk_softmax(
    weights: Tensor,
    experts: Tensor,
    source_rows: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    scores, count = logits.float().softmax(-1), weights.size(-1)
    routes = _route(scores, _biased(scores, bias), count, renormalize, 1, is_padding)
    weights[:], experts[:] = routes


def topk_sigmoid(
    weights: Tensor,
    experts: Tensor,
    source_rows: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    scale: float,
    is_padding: Tensor | None,
) -> None:
    scores, count = logits.float().sigmoid(), weights.size(-1)
    ranks = _biased(scores, bias)
    weights[:], experts[:] = _route(
        scores, ranks, count, renormalize, scale, is_padding
    )


def grouped_topk(
    logits: Tensor,
    groups: int,
    chosen_groups: int,
    count: int,
    renormalize: bool,
    scale: float,
    bias: Tensor,
    scoring: int,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A group ranks by the sum of its best two."""
    scores = logits.float().sigmoid() if scoring == _SIGMOID else logits.float()
    ranks = (scores + bias).unflatten(-1, (groups, -1))
    order = ranks.topk(2).values.sum(-1).argsort(descending=True).argsort()
    ranks = ranks.masked_fill(order[..., None] >= chosen_groups, -torch.inf).flatten(-2)
    return _route(scores, ranks, count, renormalize, scale, is_padding)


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
