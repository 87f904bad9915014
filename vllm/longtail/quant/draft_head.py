"""A 4-bit copy of a drafter's output head, which is most of what a draft reads.

The drafter keeps its fp16 head, often the target's own, so loading, tying and sleep see
the model that upstream built. Only the drafter's LogitsProcessor knows of the copy.
Drafts are verified against the distribution that they were drawn from, so the copy
changes how many are accepted, and never what the target would answer.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from vllm.logger import init_logger
from vllm.longtail import kernels
from vllm.longtail.common import switches
from vllm.longtail.kernels import matmul
from vllm.longtail.kernels.matmul import Matrix
from vllm.longtail.kernels.packing import pack
from vllm.longtail.quant import backends, linear_op  # noqa: F401
from vllm.longtail.quant.shard import unsupported_group, unsupported_size
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.online.int4 import (
    quantize_int4_per_group_asym,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

SWITCH = "quantize_draft_head"
_HEAD_NAMES = ("lm_head", "shared_head.head", "trained_head")
_PLAIN_METHODS = (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
_GROUP_SIZE = 128
_CANDIDATES = 64
# Past this many rows the arithmetic takes as long as reading the fp16 head does.
_MOST_ROWS = 64
# Whole panels of the packed layout. Few, since a reload finds the card nearly full.
_TOKENS_AT_ONCE = 1024


class QuantizedHead:
    """One rank's part of a head. Loaders pass it by, since it has no parameters."""

    def __init__(self, head: VocabParallelEmbedding) -> None:
        self._head = head
        self._group_size = _group_size(head.weight)
        parts = [_packed(rows) for rows in self._chunks()]
        self._tensors = [torch.cat(each) for each in zip(*parts, strict=True)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    @property
    def matrix(self) -> Matrix:
        weight, scales, zeros = self._tensors
        columns, inner = self._head.weight.shape
        return Matrix(columns, inner, "int4", weight, scales, zeros, self._group_size)

    def refresh(self) -> None:
        """In place, since CUDA graphs hold the addresses."""
        panel = 0
        for rows in self._chunks():
            parts = _packed(rows)
            for tensor, part in zip(self._tensors, parts, strict=True):
                tensor[panel : panel + len(part)] = part
            panel += len(parts[0])

    def __call__(self, hidden: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows = hidden.reshape(-1, hidden.size(-1))
        if len(rows) > _MOST_ROWS:
            return self._head.quant_method.apply(self._head, hidden, bias=bias)
        logits = self.approximate(rows.contiguous(), bias)
        if padding := self._head.shard_indices.num_org_vocab_padding:
            logits[:, -padding:] = -math.inf  # or it could take a candidate's place
        correct_best(logits, rows, self._head.weight, bias)
        return logits.view(*hidden.shape[:-1], logits.size(1))

    def approximate(
        self, rows: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        matrix = self.matrix
        return torch.ops.vllm.weight_only_linear(
            rows, matrix.columns, *matrix.arguments, bias
        )

    def _chunks(self) -> tuple[torch.Tensor, ...]:
        return self._head.weight.data.split(_TOKENS_AT_ONCE)


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and zero points. Weights that are not finite are for the guards."""
    return quantize_int4_per_group_asym(weight.nan_to_num(), _group_size(weight))


def correct_best(
    logits: torch.Tensor,
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    """Compute the likeliest tokens' logits again, from the unquantized weights.

    Four bits find the few likely tokens, but often misorder them. A candidate is the
    best of the tokens whose ids share a remainder: that takes one reduction, where
    top-k takes a search.
    """
    count = math.gcd(_CANDIDATES, logits.size(1))
    best = logits.unflatten(1, (-1, count)).argmax(1)
    ids = torch.arange(count, device=best.device).add(best, alpha=count)
    candidates = torch.nn.functional.embedding(ids, weight)
    exact = torch.bmm(candidates, rows.unsqueeze(2)).squeeze(2)
    logits.scatter_(1, ids, exact if bias is None else exact + bias[ids])


def _packed(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    packed = pack(*quantize(weight), "int4")
    assert packed.zeros is not None
    return packed.weight, packed.scales, packed.zeros


def quantize_draft_heads(
    drafter: torch.nn.Module, target: torch.nn.Module, vllm_config: VllmConfig
) -> None:
    """Call this while the weights' memory is measured, once the heads are shared."""
    speculation = vllm_config.speculative_config
    if (
        not backends.is_selected(vllm_config.kernel_config.linear_backend)
        or not switches.is_on(vllm_config, SWITCH)
        or speculation.draft_lm_head_quantization is not None
        or speculation.prefill_context_kv_only  # such an engine drafts nothing
    ):
        return
    of_target = set(_processors(target))
    processors = [
        each
        for each in _processors(drafter)
        if each not in of_target and each.head_dtype in (None, torch.half)
    ]
    heads = {
        module: None
        for name, module in drafter.named_modules(remove_duplicate=False)
        if name.endswith(_HEAD_NAMES) and _can_quantize(module)
    }
    if not (processors and heads):
        return
    kernels.load(backends.family())
    if matmul.failure("int4", for_experts=False, twins_may_serve=False):
        return  # a twin is slower than the fp16 head
    copies = {head: QuantizedHead(head) for head in heads}
    for processor in processors:
        processor.quantized_heads = copies
    logger.info(
        "Drafts use a 4-bit copy of the output head, which takes %d MiB on this card. "
        "To do without: %s",
        sum(copy.nbytes for copy in copies.values()) >> 20,
        switches.flag_to_turn_off(SWITCH),
    )


def refresh_draft_heads(drafter: torch.nn.Module) -> None:
    """Follow the fp16 heads, whose weights have been replaced."""
    for copy in quantized_heads(drafter):
        copy.refresh()


def quantized_heads(model: torch.nn.Module) -> set[QuantizedHead]:
    tables = (processor.quantized_heads for processor in _processors(model))
    return {copy for table in tables for copy in table.values()}


def _processors(model: torch.nn.Module) -> list[LogitsProcessor]:
    return [each for each in model.modules() if isinstance(each, LogitsProcessor)]


def _group_size(weight: torch.Tensor) -> int:
    return math.gcd(_GROUP_SIZE, weight.size(1))


def _can_quantize(head: torch.nn.Module) -> bool:
    if not (
        isinstance(head, VocabParallelEmbedding)
        and isinstance(head.quant_method, _PLAIN_METHODS)
        and head.weight.dtype == torch.half
    ):
        return False
    tokens, size = head.weight.shape
    return not (
        unsupported_size(tokens, size)
        or unsupported_group(_group_size(head.weight), size, size)
    )
