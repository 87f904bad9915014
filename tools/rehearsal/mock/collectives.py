"""NCCL, both torch's and the library that vLLM calls itself, played by Gloo."""

import ctypes
import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from tools.rehearsal import events
from tools.rehearsal.mock import graphs
from tools.rehearsal.mock.memory import at_address
from tools.rehearsal.mock.runtime import constant, nothing, replace

DTYPES = {0: torch.int8, 1: torch.uint8, 2: torch.int32, 4: torch.int64}
DTYPES |= {6: torch.float16, 7: torch.float32, 9: torch.bfloat16}


def _collective(function: Any) -> Any:
    """Make a method of the library, whose last argument is a stream."""

    def method(self: Any, *arguments: Any) -> None:
        events.note("collective", function.__name__)
        graphs.launch(lambda: function(*arguments[:-1]))

    return method


def _buffer(pointer: ctypes.c_void_p, count: int, dtype: int) -> torch.Tensor:
    return at_address(pointer.value or 0, count, DTYPES[dtype])


def all_reduce(send: Any, out: Any, count: int, dtype: int, op: int, comm: Any) -> None:
    if op != 0:
        raise NotImplementedError("only sums are mocked")
    total = _buffer(out, count, dtype).copy_(_buffer(send, count, dtype))
    comm.allreduce([total]).wait()


def all_gather(send: Any, out: Any, count: int, dtype: int, comm: Any) -> None:
    parts = _buffer(out, count * comm.size(), dtype).chunk(comm.size())
    comm.allgather([list(parts)], [_buffer(send, count, dtype).clone()]).wait()


class NcclLibrary:
    __init__ = ncclCommAbort = ncclCommDestroy = nothing
    ncclGetRawVersion = constant(22903)
    ncclGetVersion = constant("2.29.3")
    has_symbol = constant(False)
    ncclAllReduce = _collective(all_reduce)
    ncclAllGather = _collective(all_gather)

    def ncclGetUniqueId(self) -> Any:
        from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId

        return ncclUniqueId(tuple(os.urandom(16).hex().encode()))

    def ncclCommInitRank(self, size: int, unique_id: Any, rank: int) -> Any:
        name = bytes(unique_id.internal).rstrip(b"\0").decode()
        store = dist.FileStore(f"{tempfile.gettempdir()}/{name}", size)
        return dist.ProcessGroupGloo(store, rank, size)


def _on_gloo(function: Any) -> Any:
    def call(*args: Any, backend: Any = None, **kwargs: Any) -> Any:
        events.note("process_group", str(backend))
        kwargs.pop("device_id", None)
        kwargs.pop("pg_options", None)
        return function(*args, backend="gloo", **kwargs)

    return call


def install() -> None:
    replace(
        dist,
        init_process_group=_on_gloo(dist.init_process_group),
        new_group=_on_gloo(dist.new_group),
    )
    replace("vllm.distributed.device_communicators.pynccl", NCCLLibrary=NcclLibrary)
