"""Bring requests' tokens from the runner's table on the device into Python lists."""

from dataclasses import dataclass

import torch

from vllm.longtail.logits_processors.batch_update import Request
from vllm.utils.torch_utils import async_tensor_h2d


@dataclass(frozen=True)
class _Copy:
    tokens: torch.Tensor
    shares: list[tuple[Request, int]]  # whose they are, and how many
    done: torch.Event | None


class TokenFeed:
    """A copy is queued behind the device's other work. One that starts before a step's
    forward pass is therefore delivered while that pass is still running."""

    def __init__(self, table: torch.Tensor) -> None:
        self._table = table  # [slot, position]
        self.requests: dict[int, Request] = {}
        self._due: dict[int, int] = {}
        self._copies: list[_Copy] = []

    def admit(self, slot: int, request: Request, length: int) -> None:
        if request.copied:  # it resumes, and has left its old slot
            for old in [s for s, each in self.requests.items() if each is request]:
                del self.requests[old]
                self._due.pop(old, None)
        self.requests[slot], self._due[slot] = request, length

    def expect(self, slots: list[int], lengths: list[int]) -> None:
        """These slots will hold so many tokens by the next `start_copy`."""
        self._due.update(zip(slots, lengths, strict=True))

    def start_copy(self) -> None:
        width = self._table.size(1)
        places: list[int] = []
        shares = []
        for slot, length in self._due.items():
            request = self.requests[slot]
            start, end = request.copied, min(length, width)
            if end > start:
                places.extend(range(slot * width + start, slot * width + end))
                shares.append((request, end - start))
                request.copied = end
        self._due.clear()
        if not places:
            return
        index = async_tensor_h2d(places, self._table.device, torch.int64)
        tokens = self._table.view(-1)[index].to("cpu", non_blocking=True)
        done = None
        if not self._table.is_cpu:
            done = torch.Event()
            done.record()
        self._copies.append(_Copy(tokens, shares, done))

    def deliver(self) -> None:
        """Extend the requests with every token that is due."""
        self.start_copy()
        for copy in self._copies:
            if copy.done is not None:
                copy.done.synchronize()
            tokens, start = copy.tokens.tolist(), 0
            for request, count in copy.shares:
                request.extend(tokens[start : start + count])
                start += count
        self._copies.clear()
