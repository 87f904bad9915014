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


def check_samplers(runner: Any) -> None:
    """Put the check in front of a model runner's samplers. Only the last pipeline
    stage has any, and only with speculative decoding a rejection sampler."""
    if getattr(runner, "sampler", None) is None or not checks_logits(
        runner.vllm_config
    ):
        return
    # Upstream's own count misses infinities, and takes a draft's row for a request.
    runner.sampler.compute_nans = False
    is_sharded = getattr(runner, "batch_sharder", None) is not None
    runner.sampler = CheckedSampler(runner.sampler, is_sharded)
    if getattr(runner, "rejection_sampler", None) is not None:
        runner.rejection_sampler = CheckedSampler(runner.rejection_sampler, is_sharded)


class CheckedSampler:
    """A sampler that is never shown an unusable row. Upstream reads and writes its
    samplers' attributes and asks for their classes, so all of that is passed on."""

    compute_nans = True

    def __init__(self, sampler: Any, is_sharded: bool) -> None:
        vars(self).update(_sampler=sampler, _is_sharded=is_sharded)

    def __call__(self, logits: torch.Tensor, batch: Any, *arguments: Any) -> Any:
        row_starts = batch.cu_num_logits[: batch.num_reqs + 1]
        first_unusable = blank_unusable_rows(logits, row_starts)
        output = self._sampler(logits, batch, *arguments)
        output.num_nans = first_unusable
        if len(logits) > batch.num_reqs:
            # The rows after a rejected draft are no part of the answer.
            first_unusable *= first_unusable <= output.num_sampled.clamp(min=1)
            if self._is_sharded:
                # The gather across ranks sums each request's rows.
                output.num_nans = first_unusable.new_zeros(len(logits))
                output.num_nans.index_add_(0, row_starts[:-1], first_unusable)
        return output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._sampler)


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
