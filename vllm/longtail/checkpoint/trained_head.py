"""A head for models whose code always takes the embedding, such as Gemma 2."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from .config_hooks import stored_tensors
from .heads import embedding_and_head, has_own_head, is_tied

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_FIELD = "trained_head"  # which the patched LogitsProcessor prefers


def add_trained_head(model: torch.nn.Module, model_config: ModelConfig) -> None:
    """Upstream ties it to the embedding again if the two load as equal."""
    modules = dict(model.named_modules())
    processors = [m for m in modules.values() if isinstance(m, LogitsProcessor)]
    name, _ = embedding_and_head([f"{name}.weight" for name in modules])
    embedding = modules.get((name or "").removesuffix(".weight"))
    if (
        not is_tied(model_config.hf_config)
        and model_config.runner_type == "generate"
        and len(processors) == 1
        and isinstance(embedding, VocabParallelEmbedding)
        and not any(isinstance(module, ParallelLMHead) for module in modules.values())
        and not any(name.endswith("lm_head") for name in modules)
        and get_pp_group().is_last_rank
        and has_own_head(stored_tensors(model_config.model, model_config.revision))
    ):
        head = ParallelLMHead(embedding.org_vocab_size, embedding.embedding_dim)
        setattr(processors[0], _FIELD, head)


def trained_head_name(model: torch.nn.Module) -> str | None:
    names = (name for name, _ in model.named_modules() if name.endswith(_FIELD))
    return next((f"{name}.weight" for name in names), None)
