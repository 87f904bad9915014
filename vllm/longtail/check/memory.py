"""Estimate what a model needs of a card's memory.

The weights and the KV cache are counted by the engine's own layers and planner. What
it needs to work in is measured at a real start, and is only modelled here.
"""

import torch

from vllm.config import CacheConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.longtail.checkpoint.headers import PLAIN_FLOATS, Header
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import (
    get_supported_kv_cache_layouts,
    resolve_kv_cache_layout,
)
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

from .verdict import Estimate

_GIB = 2**30
# The runtime's context, the libraries' workspaces and the captured graphs.
_RUNTIME_BYTES = 3 * _GIB // 4
_TOWER_BYTES = _GIB
# The sampler holds each logit as a float several times, and as a sorted index.
_BYTES_PER_LOGIT = 36


def estimate(model: torch.nn.Module, config: VllmConfig) -> Estimate:
    """For one rank, while its config is current."""
    storages = (t.untyped_storage() for t in (*model.parameters(), *model.buffers()))
    weights = sum({storage._cdata: storage.nbytes() for storage in storages}.values())
    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_layer_configs(config)
    if not layers:
        return _estimate(config, weights, cache_bytes=0)
    if block_size := planning.resolve_mamba_block_size(config, [layers]):
        config.cache_config.mamba_block_size = block_size
        layers = get_kv_cache_layer_configs(config)
    layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    resolve_kv_cache_layout(config, [[each.name for each in layouts]], layers.values())
    groups = planning.get_global_kv_cache_groups(config, [layers])
    plan = planning.get_kv_cache_config_builder(config), config, groups
    # One block is kept for padding.
    room = _room(config, weights) - planning._pool_bytes_per_block_from_builder(*plan)
    longest = planning._estimate_max_model_len_from_groups(*plan, room)
    if longest and config.model_config.original_max_model_len == -1:  # "auto"
        config.model_config.max_model_len = longest
    needed = planning._max_memory_usage_bytes_from_groups(*plan)
    return _estimate(config, weights, needed, longest)


def estimate_from_headers(tensors: Header, config: VllmConfig) -> Estimate:
    """Where the model cannot be built: its weights alone, in equal parts."""
    itemsize = config.model_config.dtype.itemsize
    weights = sum(
        entry.nbytes * itemsize // entry.torch_dtype.itemsize
        if entry.dtype in PLAIN_FLOATS
        else entry.nbytes
        for entry in tensors.values()
    )
    return _estimate(config, weights // config.parallel_config.world_size, None)


def _estimate(
    config: VllmConfig,
    weights: int,
    cache_bytes: int | None,
    longest: int | None = None,
) -> Estimate:
    length = config.model_config.max_model_len
    if longest is None:
        longest = length if _room(config, weights) >= 0 else 0
    return Estimate(
        cards=config.parallel_config.world_size,
        weights_bytes=_on_the_card(config, weights),
        working_bytes=_working_bytes(config),
        usable_bytes=_usable_bytes(config),
        max_model_len=length,
        kv_cache_bytes=cache_bytes,
        longest_request=longest,
    )


def _room(config: VllmConfig, weights: int) -> int:
    """What is left for the KV cache. Below zero if the rest does not fit."""
    left = (
        _usable_bytes(config) - _on_the_card(config, weights) - _working_bytes(config)
    )
    if (asked := config.cache_config.kv_cache_memory_bytes) is None:
        return left
    return asked if asked <= left else -1


def _on_the_card(config: VllmConfig, weights: int) -> int:
    return max(0, weights - int(config.offload_config.uva.cpu_offload_gb * _GIB))


def _usable_bytes(config: VllmConfig) -> int:
    cache, total = config.cache_config, current_platform.get_device_total_memory()
    if current_platform.is_cpu():
        total //= config.parallel_config.world_size
    if cache.kv_cache_memory_bytes is not None:
        return total
    share = cache.resolved_gpu_memory_utilization
    # HIP's runtimes lack what a cache needs to grow into all the memory that is left.
    if current_platform.is_rocm() and cache.gpu_memory_utilization is None:
        share = CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION
    return int(total * share)


def _working_bytes(config: VllmConfig) -> int:
    model, scheduler = config.model_config, config.scheduler_config
    hidden = model.get_hidden_size()
    inner = getattr(model.hf_text_config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    # The gate, the up projection and their product, beside a few hidden states.
    width = 3 * inner // config.parallel_config.tensor_parallel_size + 4 * hidden
    layer = scheduler.max_num_batched_tokens * width * model.dtype.itemsize
    logits = scheduler.max_num_seqs * model.get_vocab_size() * _BYTES_PER_LOGIT
    step = max(layer, logits) if model.runner_type == "generate" else layer
    return _RUNTIME_BYTES + step + _TOWER_BYTES * model.supports_multimodal_inputs
