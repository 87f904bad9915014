"""The first rank of several, without the others. Its collectives move nothing."""

import os
from typing import Any

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tools.rehearsal.mock.runtime import constant, replace

_DISTRIBUTED = "vllm.distributed"


def install(ranks: int) -> dict[str, Any]:
    """In a job's fork. Returns the engine's arguments."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    c10d = dist.distributed_c10d

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        c10d.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())

    def new_group(members: list[int], **options: Any) -> Any:
        return c10d.new_group(members)

    replace(dist, init_process_group=init_process_group, new_group=new_group)
    replace(
        f"{_DISTRIBUTED}.parallel_state", in_the_same_node_as=constant([True] * ranks)
    )
    replace(
        f"{_DISTRIBUTED}.device_communicators.shm_broadcast.MessageQueue",
        create_from_process_group=constant(None),
    )
    return {
        "tensor_parallel_size": ranks,
        "distributed_executor_backend": "external_launcher",
    }
