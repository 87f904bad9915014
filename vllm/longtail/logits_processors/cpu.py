"""Give the cpu wheel's sampler the custom processors that a card's would have."""

from types import SimpleNamespace
from typing import Any

import torch

from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    build_custom_logits_processors,
)

_TABLES = ("all_token_ids", "prompt_len", "prefill_len", "total_len")


class _Unstaged:
    """The cpu runner writes its tables at once, and never asks for staged writes."""

    def __init__(self, processor: LogitsProcessor) -> None:
        self.unstaged = processor

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        applies = self.unstaged.add_request(req_idx, sampling_params)
        self.unstaged.apply_staged_writes()
        return applies

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        return self.unstaged.apply(logits, ctx)


def add_cpu_processors(runner: Any) -> None:
    if not current_platform.uses_standalone_cpu_model_runner():
        return
    # Where a card's runner keeps a table on both sides, this one has a single tensor.
    states = SimpleNamespace(**vars(runner.req_states))
    for name in _TABLES:
        table = getattr(states, name)
        setattr(states, name, SimpleNamespace(gpu=table, cpu=table, np=table.numpy()))
    config = runner.vllm_config
    names = config.model_config.logits_processors or ()
    processors = build_custom_logits_processors(
        config, states, runner.is_pooling_model, names
    )
    if runner.sampler is not None:
        runner.sampler.logits_processors.extend(map(_Unstaged, processors))
