"""Time a small all-reduce between cards, with a process for each, as in the engine."""

import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from .facts import Facts
from .steps import Failure, run_together, show_only

NO_P2P = "NCCL_P2P_DISABLE"
# 64 KiB: a layer's output for eight tokens.
_NUMBERS = 8 * 4096
# The first rounds connect the cards and load kernels, which can take many seconds.
_UNTIMED_ROUNDS, _TIMED_ROUNDS = 3, 15
# Healthy cards are reported to take under 0.1 ms, and stalled ones 416 ms. The room
# between is for cards that share their time with other work.
SLOW_SECONDS = 0.05


@dataclass(frozen=True)
class AllReduce:
    cards: tuple[int, ...]
    p2p_disabled: bool
    seconds: float | None  # the slowest card's median
    failure: Failure | None

    @property
    def is_healthy(self) -> bool:
        return self.seconds is not None and self.seconds <= SLOW_SECONDS


def time_all_reduce(facts: Facts, seconds: float) -> list[AllReduce]:
    """As the environment has it and, if that goes badly, without direct copies."""
    first = _attempt(facts, os.environ.get(NO_P2P) == "1", seconds)
    if first.is_healthy or first.p2p_disabled:
        return [first]
    return [first, _attempt(facts, True, seconds)]


def _attempt(facts: Facts, p2p_disabled: bool, seconds: float) -> AllReduce:
    cards = facts.served_cards
    indices = tuple(card.index for card in cards)

    def take_part(store: str, rank: int) -> float | None:
        # Otherwise the user's variables stay: RCCL's speed depends on what it can see.
        if cards != facts.visible_cards:
            show_only(cards)
        if p2p_disabled:
            os.environ[NO_P2P] = "1"
        os.environ.setdefault("NCCL_DEBUG", "WARN")
        return _median_seconds(store, rank, len(cards))

    with tempfile.TemporaryDirectory(prefix="vllm-all-reduce-") as folder:
        ranks = [partial(take_part, f"{folder}/store", r) for r in range(len(cards))]
        results = run_together(ranks, seconds)
    if isinstance(results, Failure):
        return AllReduce(indices, p2p_disabled, None, results)
    medians = [median for median in results if median is not None]
    if len(medians) < len(cards):
        return AllReduce(indices, p2p_disabled, None, Failure("gave wrong sums"))
    return AllReduce(indices, p2p_disabled, max(medians), None)


def _median_seconds(path: str, rank: int, size: int) -> float | None:
    """None if a sum is wrong, as it can be where an IOMMU misroutes copies."""
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    store = dist.FileStore(path, size)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    times, is_right = [], True
    for number in range(_UNTIMED_ROUNDS + _TIMED_ROUNDS):
        # Sums of these are exact in fp16, and differ from the last round's.
        base = (torch.arange(_NUMBERS) + number) % 7
        values = (base + rank).half().to("cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        dist.all_reduce(values)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        is_right &= torch.equal(values.cpu(), (base * size + sum(range(size))).half())
    # A process ends with its result, and the others may still be reading its memory.
    store.set(f"done {rank}", "")
    store.wait([f"done {other}" for other in range(size)])
    return statistics.median(times[_UNTIMED_ROUNDS:]) if is_right else None
