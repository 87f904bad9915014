"""Give the cpu wheel's sampler the custom processors that a card's would have."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsProcessor,
    LogitsProcRequestState,
    build_custom_logits_processors,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.cpu.sampler import CPUSampler
    from vllm.v1.worker.cpu.states import CPURequestState


@dataclass(frozen=True)
class HostTable:
    """A card's runner keeps each table on both sides. Here they are one tensor."""

    cpu: torch.Tensor

    @property
    def gpu(self) -> torch.Tensor:
        return self.cpu

    @property
    def np(self) -> np.ndarray:
        return self.cpu.numpy()


def build(
    config: "VllmConfig", requests: "CPURequestState", is_pooling_model: bool
) -> list[LogitsProcessor]:
    states = LogitsProcRequestState(
        device=requests.device,
        max_num_reqs=requests.max_num_reqs,
        vocab_size=requests.vocab_size,
        all_token_ids=HostTable(requests.all_token_ids),
        prompt_len=HostTable(requests.prompt_len),
        prefill_len=HostTable(requests.prefill_len),
        total_len=HostTable(requests.total_len),
    )
    names = config.model_config.logits_processors or ()
    return build_custom_logits_processors(config, states, is_pooling_model, names)


def apply_staged_writes(sampler: "CPUSampler") -> None:
    """The sampler's own processors write at once, so it never asks for this."""
    for processor in sampler.logits_processors:
        if isinstance(processor, LogitsProcessor):
            processor.apply_staged_writes()
