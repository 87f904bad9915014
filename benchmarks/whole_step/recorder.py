"""Turns each launch of a dry run into its counts."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from triton.runtime.jit import JITFunction

from benchmarks.whole_step import sampling
from benchmarks.whole_step.launches import CUBLAS_OPS, Launch, Source
from tools.kernels.executor import Executor
from tools.rehearsal.mock import dry_run
from tools.rehearsal.mock.memory import tensors_in

# They touch only as much of their largest tensor as the next largest has.
_INDEXING = ("embedding", "index", "gather", "scatter")
# They do not read what they write.
_OVERWRITING = ("fill_", "zero_", "copy_")
# The product that follows it counts as a 4-bit one.
_DEQUANTIZE = "dequantize"
_WARP_SIZE = 32


class Recorder:
    """For one request. `caches` are the addresses of the KV cache's storages."""

    def __init__(self, caches: Collection[int]) -> None:
        self.launches: Counter[Launch] = Counter()
        self._caches = caches
        self._executor = Executor()
        # Layers of one kind make the same launches.
        self._known: dict[Hashable, list[Launch]] = {}
        self._tables: dict[Hashable, list[Tensor]] = {}
        self._is_after_dequantizing = False

    def begin_step(self) -> None:
        """Lengths change from step to step, though the tensors' shapes may not."""
        self._known.clear()

    def our_op(self, op: OpOverload, arguments: dict[str, Any]) -> None:
        outputs = dry_run.written(op, arguments)
        tables = [each for each in outputs if not each.is_floating_point()]
        if (key := (op, dry_run.signature(arguments))) not in self._known:
            with self._executor.recording():
                op(**arguments)
            self._known[key] = [
                Launch(
                    Source.OURS,
                    op._opname,
                    name,
                    _shape(arguments),
                    input_bytes=self._input_bytes(arguments),
                    blocks=math.prod(shape.grid),
                    warps_per_block=shape.threads // _WARP_SIZE,
                    **asdict(sampling.count_ours(self._executor, index, shape.grid[:])),
                )
                for index, (name, shape) in enumerate(self._executor.recorded())
            ]
            self._tables[key] = [table.clone() for table in tables]
        # A layer that is counted later may read the sorted routes.
        for table, first in zip(tables, self._tables[key], strict=True):
            table.copy_(first)
        self.launches.update(self._known[key])
        self._is_after_dequantizing = _DEQUANTIZE in op._opname

    def triton(
        self, kernel: JITFunction, grid: Sequence[int], arguments: dict[str, Any]
    ) -> None:
        key = kernel.fn, grid, dry_run.signature(arguments)
        steers = dry_run.steers(kernel, grid, arguments)
        if steers or key not in self._known:
            values = list(arguments.values())
            counts, addresses = sampling.count_triton(kernel, grid, values, steers)
            read = {
                f"{each.data_ptr()}": each
                for each in tensors_in(values)
                if _holds_any(each, addresses)
            }
            launch = Launch(
                Source.TRITON,
                kernel.module,
                kernel.__name__,
                _shape(arguments),
                input_bytes=self._input_bytes(read),
                blocks=math.prod(grid),
                **asdict(counts),
            )
            self._known[key] = [launch]
        self.launches.update(self._known[key])

    def library_op(
        self, name: str, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if not any(tensor.numel() for tensor in outputs):
            return
        owner, shape, flops = name, _shape(outputs), 0
        read = [tensor for tensor in inputs if not any(tensor is o for o in outputs)]
        if name in CUBLAS_OPS:
            flops = 2 * outputs[0].numel() * read[-1].size(-2)
            shape += f", inner {read[-1].size(-2)}"
            owner = _DEQUANTIZE if self._is_after_dequantizing else name
            self._is_after_dequantizing = False
        elif name.endswith("_") and not name.endswith(_OVERWRITING):
            read = inputs
        most = math.inf
        if any(word in name for word in _INDEXING):
            most = sorted(map(_bytes, {*inputs, *outputs}))[-2]
        loaded, stored = (
            int(sum(min(_bytes(tensor), most) for tensor in each))
            for each in (read, outputs)
        )
        counts = loaded, stored, loaded
        launch = Launch(Source.LIBRARY, owner, name, shape, *counts, flops=flops)
        self.launches[launch] += 1

    def collective(self, name: str, sent_bytes: int) -> None:
        self.launches[Launch(Source.NCCL, name, name, "", sent_bytes)] += 1

    def _input_bytes(self, arguments: dict[str, Any]) -> int:
        """Of the tensors that it is given, the parts that the request can reach."""
        routes = arguments.get("expert_ids")
        total = 0.0
        for name, value in arguments.items():
            for tensor in tensors_in(value):
                if name == "kv_cache" and "seq_lens" in arguments:
                    total += tensor[0, :, 0].nbytes * int(arguments["seq_lens"].sum())
                elif tensor.untyped_storage().data_ptr() in self._caches:
                    total += _bytes(tensor[0])
                elif routes is not None and name in ("weight", "scales", "zeros"):
                    total += tensor[0].nbytes * len(torch.unique(routes))
                elif name != "output":
                    total += _bytes(tensor)
        return int(total)


def _bytes(tensor: Tensor) -> int:
    """A broadcast side takes no memory."""
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(side for side, stride in sides if stride) * tensor.itemsize


def _holds_any(tensor: Tensor, addresses: Collection[int]) -> bool:
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((side - 1) * stride for side, stride in sides) * tensor.itemsize
    first = tensor.data_ptr()
    return any(first <= address <= first + last for address in addresses)


def _shape(arguments: object) -> str:
    first = next(tensors_in(arguments), None)
    shape = "" if first is None else " x ".join(map(str, first.shape))
    if isinstance(arguments, dict) and {"input", "weight"} <= arguments.keys():
        shape += f", inner {arguments['input'].size(-1)}"
    return shape
