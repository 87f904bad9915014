"""Estimates a launch's counts from a few of its blocks."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any
from unittest import mock

import numpy
from triton.runtime.interpreter import interpreter_builder
from triton.runtime.jit import JITFunction

from benchmarks.counted_kernels import SECTOR_BYTES
from benchmarks.whole_step.launches import FLOPS_PER_MMA
from tools.kernels.executor import Executor
from tools.rehearsal.mock import interpreter

# A grid is taken to be all busy after so many blocks, or to be known well enough.
_ENOUGH_IF_ALL_BUSY, _ENOUGH_BUSY = 128, 640
# Blocks are counted until they have done about this much, and one at least.
_SAMPLED_FLOPS, _SAMPLED_BYTES, _MOST_SAMPLES = 40e6, 2e6, 15
_MOST_ORDERED = 1 << 16


@dataclass
class Counts:
    loaded_bytes: int = 0
    stored_bytes: int = 0
    flops: int = 0
    shared_wavefronts: int = 0
    busy_blocks: int = 0


def count_ours(executor: Executor, launch: int, grid: Sequence[int]) -> Counts:
    """Of a launch that the executor has recorded.

    A block is busy if it multiplies or, in a kernel with no products, if it stores.
    Such a kernel is run whole, so later launches find the tables that it makes.
    """
    blocks = math.prod(grid)
    busy, probed = [], 0
    for block in random.Random(0).sample(range(blocks), blocks):
        probed += 1
        if executor.block_multiplies(launch, block):
            busy.append(block)
        if len(busy) == _ENOUGH_BUSY or len(busy) == probed == _ENOUGH_IF_ALL_BUSY:
            break

    def count(block: int) -> Counts:
        traffic = executor.count_block(launch, block)
        return Counts(
            traffic.loaded_sectors * SECTOR_BYTES,
            traffic.stored_bytes,
            traffic.mma_instructions * FLOPS_PER_MMA,
            traffic.shared_wavefronts,
            bool(traffic.mma_instructions or traffic.stored_bytes),
        )

    if len(busy) in (0, probed):
        return _estimate(count, range(blocks), grid, blocks)
    return _estimate(count, busy, grid, round(blocks * len(busy) / probed))


def count_triton(
    kernel: JITFunction, grid: Sequence[int], arguments: Sequence[Any], runs_all: bool
) -> tuple[Counts, set[int]]:
    """With an address from each load. A program is busy if it stores."""
    addresses: set[int] = set()

    def count(block: int) -> Counts:
        counts, index = Counts(), numpy.unravel_index(block, grid, order="F")
        with _metered(counts, addresses):
            interpreter.run_programs(kernel, grid, arguments, [[*map(int, index)]])
        counts.busy_blocks = bool(counts.stored_bytes)
        return counts

    blocks = range(math.prod(grid))
    if runs_all or not blocks:
        return _scaled([Counts(), *map(count, blocks)], 1), addresses
    return _estimate(count, blocks, grid, len(blocks)), addresses


def _estimate(
    count: Callable[[int], Counts],
    blocks: Sequence[int],
    grid: Sequence[int],
    population: int,
) -> Counts:
    """From blocks spread evenly along the grid's longest side, the median first.
    That is exact where the work grows linearly along it, as in causal attention."""
    side = max(range(3), key=grid.__getitem__)
    stride = math.prod(grid[:side])
    # Shuffled, or the samples could all have the same place on the other sides.
    shuffled = random.Random(0).sample(blocks, min(len(blocks), _MOST_ORDERED))
    ordered = sorted(shuffled, key=lambda block: block // stride % grid[side])
    median = count(middle := ordered[len(ordered) // 2])
    cost = max(median.flops / _SAMPLED_FLOPS, median.loaded_bytes / _SAMPLED_BYTES)
    affordable = int(1 / max(cost, 1 / _MOST_SAMPLES)) | 1
    size = min(affordable, len(ordered))
    chosen = [ordered[len(ordered) * (2 * i + 1) // (2 * size)] for i in range(size)]
    samples = [median if block == middle else count(block) for block in chosen]
    return _scaled(samples, population / size)


def _scaled(samples: Sequence[Counts], factor: float) -> Counts:
    columns = zip(*map(astuple, samples), strict=True)
    return Counts(*(round(sum(column) * factor) for column in columns))


@contextmanager
def _metered(counts: Counts, addresses: set[int]) -> Iterator[None]:
    builder = interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store
    dot = builder.create_dot

    def size(pointers: Any, mask: Any) -> int:
        active = pointers.data[numpy.broadcast_to(mask.data != 0, pointers.data.shape)]
        bits = pointers.get_element_ty().primitive_bitwidth
        return len(numpy.unique(active)) * max(1, bits // 8)

    def metered_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        counts.loaded_bytes += size(pointers, mask)
        addresses.add(int(pointers.data.flat[0]))
        return load(pointers, mask, *rest)

    def metered_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        counts.stored_bytes += size(pointers, mask)
        return store(pointers, value, mask, *rest)

    def metered_dot(a: Any, b: Any, *rest: Any) -> Any:
        counts.flops += 2 * a.data.size * b.data.shape[-1]
        return dot(a, b, *rest)

    with mock.patch.multiple(
        builder,
        create_masked_load=metered_load,
        create_masked_store=metered_store,
        create_dot=metered_dot,
    ):
        yield
