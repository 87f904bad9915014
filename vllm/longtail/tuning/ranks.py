"""Makes an engine's ranks agree. Every rank must make the same calls, cache or not."""

from collections.abc import Callable
from typing import TypeVar

import torch

from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, get_world_group

Value = TypeVar("Value")


def gather(config: VllmConfig, value: Value) -> list[Value]:
    """Each rank's value."""
    # With elastic expert parallelism, a rank may join long after the others.
    is_elastic = config.parallel_config.enable_elastic_ep
    group = get_tp_group() if is_elastic else get_world_group()
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def is_first() -> bool:
    """In its tensor-parallel group, whose ranks have layers of the same shapes."""
    return get_tp_group().rank_in_group == 0


def from_first(compute: Callable[[], Value]) -> Value:
    return get_tp_group().broadcast_object(compute() if is_first() else None)
