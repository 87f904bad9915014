"""How attention fills the card with few new tokens, as the host executor counts it."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from statistics import mean

import torch
from tabulate import tabulate

from benchmarks import gcn_model, sass_model, shapes
from benchmarks.counted_kernels import SECTOR_BYTES, load_on_executor
from benchmarks.shapes import Model
from tools.kernels.executor import Executor

_MULTIPROCESSORS = {"volta": sass_model.MULTIPROCESSORS, "gcn": gcn_model.COMPUTE_UNITS}
_MAX_STORED = 3
# Twice, and the error of a sample: the blocks' shares differ by a tile of keys.
_MAX_READ = 2.05
_SAMPLED_BLOCKS = 4
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Counts:
    case: str
    multiprocessors: int
    busy_blocks: int
    merge_blocks: int
    # Both over the bytes of the cache.
    stored: float
    read: float | None

    @property
    def misses(self) -> list[str]:
        checks = {
            "blocks": self.busy_blocks >= self.multiprocessors,
            "merge": self.merge_blocks >= self.multiprocessors,
            "stored": self.stored <= _MAX_STORED,
            "read": (self.read or 0) <= _MAX_READ,
        }
        return [name for name, holds in checks.items() if not holds]


def count(family: str, model: Model, tokens: int, keys: int, reads: bool) -> Counts:
    """One sequence's launches. Counting `reads` runs whole blocks, which is slow."""
    executor = load_on_executor(family)
    query = torch.zeros(tokens, model.heads, model.head_size, dtype=torch.half)
    # Values change no count, so every entry of the table names the same block.
    cache = query.new_zeros(1, model.kv_heads, _BLOCK_SIZE, 2 * model.head_size)
    table = torch.zeros(1, -(-keys // _BLOCK_SIZE), dtype=torch.int32)
    starts, lengths = table.new_tensor([0, tokens]), table.new_tensor([keys])
    output, cache_bytes = torch.empty_like(query), cache.nbytes * keys / _BLOCK_SIZE
    executor.reset()
    with executor.recording():
        torch.ops.longtail.paged_attention(
            output, query, cache, table, starts, lengths, tokens, 1.0, True
        )
    blocks = [range(prod(shape.grid)) for _, shape in executor.recorded()]
    *plan, attend, merge = range(len(blocks))
    for launch in plan:
        executor.count_block(launch, 0)
    busy = [each for each in blocks[attend] if executor.block_multiplies(attend, each)]

    read = None
    if reads:
        executor.watch(cache)
        sectors = _sampled_sectors(executor, attend, busy)
        read = sectors * SECTOR_BYTES / cache_bytes
        executor.reset()
    if plan:
        # The plan now fixes what each block stores, so its keys need not be counted.
        lengths.zero_()
    stored = sum(executor.count_block(attend, each).stored_bytes for each in busy)
    merged = [executor.count_block(merge, each).stored_bytes for each in blocks[merge]]
    assert sum(merged) == output.nbytes, "some rows were not split"
    return Counts(
        f"{model.name}, {tokens} on {keys // 1024}K",
        _MULTIPROCESSORS[family],
        busy_blocks=len(busy),
        merge_blocks=sum(map(bool, merged)),
        stored=(stored + output.nbytes) / cache_bytes,
        read=read,
    )


def _sampled_sectors(executor: Executor, launch: int, busy: list[int]) -> float:
    step = len(busy) // _SAMPLED_BLOCKS
    sample = (executor.count_block(launch, each) for each in busy[step // 2 :: step])
    return len(busy) * mean(traffic.loaded_sectors for traffic in sample)


def _rows(family: str) -> Iterator[Counts]:
    for cases, reads in ((shapes.SHORT_TURNS, False), (shapes.VERIFICATIONS, True)):
        for model in shapes.RANKS:
            yield from (count(family, model, *case, reads) for case in cases)


def all_rows(family: str) -> list[Counts]:
    return list(_rows(family))


def report(rows: list[Counts]) -> str:
    header = "new tokens on cache", "blocks", "merge blocks", "stored / cache"
    body = [
        [
            *(row.case, row.busy_blocks, row.merge_blocks, f"{row.stored:.2f}"),
            "" if row.read is None else f"{row.read:.1f}",
            f"MISSED ({', '.join(row.misses)})" if row.misses else "met",
        ]
        for row in rows
    ]
    columns = *header, "read / cache", "targets"
    table = tabulate(body, columns, "github", disable_numparse=True)
    return f"### Attention for short turns and drafts (counted)\n\n{table}"
