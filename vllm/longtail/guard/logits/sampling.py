"""The worker's half of the guard against non-finite logits: find them.

A row is unusable when its largest value is not finite: it holds a NaN or +inf, or
nothing but -inf. The -inf that masks leave in a row is therefore no error. The verdict
travels to the scheduler in upstream's `num_nans`, in the copy that brings the tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from vllm.longtail.common.switches import is_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


def checks_outputs(config: VllmConfig) -> bool:
    """A pooling model's outputs are checked by the scheduler alone."""
    is_pooling = config.model_config.runner_type == "pooling"
    return checks_logits(config) or (is_pooling and is_on(config, "check_logits"))


def checks_logits(config: VllmConfig) -> bool:
    # A diffusion model has a sampler of its own, which may be given no logits.
    return (
        is_on(config, "check_logits")
        and config.model_config.runner_type == "generate"
        and config.diffusion_config is None
    )


def ask_for_zeroed_blocks(config: VllmConfig, cache: KVCacheConfig) -> None:
    """Keep one request's NaN from the next owner of its KV blocks.

    Attention kernels may multiply a block's unused slots by zero, which leaves a NaN as
    it is. A block can change hands before its NaN is reported, so upstream is asked to
    zero every block that it hands out, as it does for hybrid models. A KV connector may
    be loading into the block on another stream, so with one upstream decides.
    """
    if checks_outputs(config) and config.kv_transfer_config is None:
        cache.needs_kv_cache_zeroing = True


class LogitsCheck:
    """Calls a model runner's samplers, and never shows them an unusable row."""

    def __init__(self, *, is_on: bool = False, is_sharded: bool = False) -> None:
        self.is_on = is_on
        self._is_sharded = is_sharded

    def enable(
        self, config: VllmConfig, sampler: Any, *, is_sharded: bool = False
    ) -> None:
        """Turn the check on for a runner that has built its sampler, if it applies."""
        self.is_on, self._is_sharded = checks_logits(config), is_sharded
        if self.is_on:
            # Upstream's count misses infinities, and takes a draft's row for a request.
            sampler.compute_nans = False

    def sample(
        self, sampler: Any, logits: torch.Tensor, batch: Any, *arguments: Any
    ) -> Any:
        if not self.is_on:
            return sampler(logits, batch, *arguments)
        row_starts = batch.cu_num_logits[: batch.num_reqs + 1]
        first_unusable = blank_unusable_rows(logits, row_starts)
        output = sampler(logits, batch, *arguments)
        output.num_nans = first_unusable
        if len(logits) > batch.num_reqs:
            # The rows after a rejected draft are no part of the answer.
            first_unusable *= first_unusable <= output.num_sampled.clamp(min=1)
            if self._is_sharded:
                # The gather across ranks sums each request's rows.
                output.num_nans = first_unusable.new_zeros(len(logits))
                output.num_nans.index_add_(0, row_starts[:-1], first_unusable)
        return output


def blank_unusable_rows(logits: torch.Tensor, row_starts: torch.Tensor) -> torch.Tensor:
    """For each request, which of its rows is the first unusable one, counted from 1,
    or 0 if none is. Those rows become zeros: the next step may be fed the sampled token
    before the scheduler discards it, so it must at least lie in the vocabulary."""
    if not logits.is_cpu:
        from vllm.longtail.guard.logits import kernel

        return kernel.blank_unusable_rows(logits, row_starts)
    first_unusable = torch.zeros(len(row_starts) - 1, dtype=torch.int32)
    for row in reversed((~logits.amax(-1).isfinite()).nonzero().flatten().tolist()):
        logits[row] = 0
        request = int(torch.searchsorted(row_starts, row, right=True)) - 1
        first_unusable[request] = row - row_starts[request] + 1
    return first_unusable
