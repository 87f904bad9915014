"""One rank of upstream's layout of processes, without the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from vllm.config import ParallelConfig
from vllm.distributed import parallel_state


class _AbsentGroup(parallel_state.GroupCoordinator):
    """Knows its ranks, and cannot reach them."""

    def __init__(self, group_ranks: list[list[int]], **options: Any) -> None:
        self.rank, self.local_rank = dist.get_rank(), 0
        self.ranks = next(ranks for ranks in group_ranks if self.rank in ranks)
        self.world_size = len(self.ranks)
        self.rank_in_group = self.ranks.index(self.rank)
        self.cpu_group = self.device_group = dist.new_group(self.ranks)
        self.device_communicator = self.mq_broadcaster = None

    def destroy(self) -> None:
        pass


@contextmanager
def first_rank_of_stage(parallel: ParallelConfig, stage: int) -> Iterator[None]:
    """Needs the engine's config to be current."""
    ranks = list(range(parallel.world_size * parallel.data_parallel_size))
    rank = stage * parallel.world_size // parallel.pipeline_parallel_size
    dist.init_process_group("fake", rank=rank, world_size=len(ranks), store=FakeStore())
    try:
        with mock.patch.multiple(
            parallel_state,
            GroupCoordinator=_AbsentGroup,
            _WORLD=_AbsentGroup([ranks]),
            _NODE_COUNT=1,
        ):
            parallel_state.initialize_model_parallel(
                parallel.tensor_parallel_size,
                parallel.pipeline_parallel_size,
                parallel.prefill_context_parallel_size,
                parallel.decode_context_parallel_size,
            )
            yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
