"""What an engine's config and loaded layers ask to have checked and timed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from vllm.config import ModelConfig, VllmConfig
from vllm.longtail.common.models import has_gated_delta
from vllm.longtail.gated_delta import prefill
from vllm.longtail.kernels import attention, choices, gated_delta, matmul
from vllm.longtail.tuning.check.catalogue import Needs
from vllm.longtail.tuning.check.upstream_cases import LatentSizes
from vllm.longtail.tuning.timing import matmul_trials
from vllm.longtail.tuning.timing.trial import Trial


def needs(config: VllmConfig) -> Needs:
    model = config.model_config
    others = model.is_moe, has_gated_delta(config)
    if model.use_mla:
        return Needs(model.dtype, (), *others, _latent_sizes(model))
    layers = model.model_arch_config
    sizes = {layers[n].head_size for n in range(layers.total_num_hidden_layers)}
    sizes = set() if model.is_attention_free else sizes or {model.get_head_size()}
    return Needs(model.dtype, tuple(sorted(sizes - {0})), *others)


def _latent_sizes(model: ModelConfig) -> LatentSizes:
    from vllm.model_executor.layers.attention.mla_attention import get_mla_dims

    dims = get_mla_dims(model)
    rotary, keys = dims.qk_rope_head_dim, dims.qk_nope_head_dim + dims.qk_rope_head_dim
    return LatentSizes(dims.kv_lora_rank, rotary, keys, dims.v_head_dim)


def row_counts(most_rows: int) -> list[int]:
    last = choices.row_count_for(most_rows)
    return [rows for rows in choices.ROW_COUNTS if rows <= last]


def matrix_trials(worker: Any) -> list[Trial]:
    """Each shape's decode and its longest prompt come first, and costly shapes before
    cheap ones. So a search that runs out of time has done what matters most."""
    from vllm.longtail.quant.matrices import matrices_of
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        VocabParallelEmbedding,
    )

    config: VllmConfig = worker.vllm_config
    layers: dict[matmul.Shape, list[matmul.Matrix]] = defaultdict(list)
    most_rows: dict[matmul.Shape, int] = {}
    for layer in _layers(worker):
        rows = config.scheduler_config.max_num_batched_tokens
        if isinstance(layer, VocabParallelEmbedding | LogitsProcessor):  # a head
            sampled = 1 + config.num_speculative_tokens
            rows = min(rows, sampled * config.scheduler_config.max_num_seqs)
        for matrix in matrices_of(layer):
            dtype = config.model_config.dtype
            if matmul.takes(dtype, matrix.format, bool(matrix.top_k)):
                matrix = matrix._replace(dtype=dtype)
            if matrix.format == "fp16" and not matrix.top_k:
                rows = min(rows, matmul.MOST_FEW_ROWS)
            if matrix.weight.is_cuda and matmul.candidates(matrix.shape):
                layers[matrix.shape].append(matrix)
                most_rows[matrix.shape] = max(rows, most_rows.get(matrix.shape, 0))

    ranked = []
    for shape, alike in layers.items():
        counts = row_counts(most_rows[shape])
        trials = [matmul_trials.trial(alike, rows) for rows in counts]
        cost = len(alike) * trials[0].bytes
        ranked += [(t.rows not in (1, counts[-1]), -cost, t) for t in trials]
    return [trial for *_, trial in sorted(ranked, key=lambda entry: entry[:2])]


def attention_shapes(config: VllmConfig) -> list[attention.Shape]:
    """Of the layers that our attention serves, or could serve in Triton's place."""
    from vllm.longtail.attention.backend import KernelAttentionBackend
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    takes_half = config.model_config.dtype == torch.half
    shapes = []
    for layer in config.compilation_config.static_forward_context.values():
        impl = getattr(layer, "impl", None)
        if isinstance(shape := getattr(impl, "shape", None), attention.Shape):
            shapes.append(shape)
        elif takes_half and isinstance(impl, TritonAttentionImpl):
            sizes = layer.head_size, layer.num_heads, layer.num_kv_heads
            if KernelAttentionBackend.supports_head_size(layer.head_size):
                shapes.append(attention.Shape(*sizes))
    return [shape for shape in dict.fromkeys(shapes) if attention.candidates(shape)]


def gated_delta_shapes(config: VllmConfig) -> list[gated_delta.Shape]:
    """Of the layers that our kernel serves."""
    shapes = []
    for layer in config.compilation_config.static_forward_context.values():
        op = getattr(layer, "chunk_gated_delta_rule", None)
        if getattr(op, "run_chunks", None) is prefill.chunk_gated_delta_rule:
            heads = layer.num_k_heads, layer.num_v_heads
            shapes.append(gated_delta.Shape(*(each // layer.tp_size for each in heads)))
    return list(dict.fromkeys(shapes))


def attention_backends(config: VllmConfig) -> tuple[str, ...]:
    layers = config.compilation_config.static_forward_context.values()
    backends = (getattr(layer, "attn_backend", None) for layer in layers)
    return tuple({backend.get_name(): None for backend in backends if backend})


def _layers(worker: Any) -> Iterator[Any]:
    """Each once, though a draft model may share some with the target."""
    models = filter(None, (worker.get_model(), worker.get_draft_model()))
    yield from dict.fromkeys(layer for model in models for layer in model.modules())
