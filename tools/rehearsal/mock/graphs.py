"""CUDA graphs. A replay repeats the captured work on the same memory with the same
scalars and runs none of the engine's Python, so what a real graph freezes is frozen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tools.rehearsal import events

Step = Callable[[], object]

_captured: list[Step] | None = None
# The card's clock, which moves only where a test gives a kernel a time.
clock_seconds = 0.0


def spend(seconds: float) -> None:
    global clock_seconds
    clock_seconds += seconds


def is_capturing() -> bool:
    return _captured is not None


def launch(kernel: Step) -> None:
    """Run a kernel that returns nothing, or add it to the graph being captured."""
    if _captured is None:
        with torch._C.DisableTorchFunction():
            kernel()
    else:
        _captured.append(kernel)


def forbid_synchronization(what: str) -> None:
    if is_capturing():
        raise RuntimeError(f"{what} waits for the card during CUDA graph capture")


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._steps: list[Step] = []

    def capture_begin(self, *args: object, **kwargs: object) -> None:
        global _captured
        _captured = self._steps

    def capture_end(self) -> None:
        global _captured
        _captured = None

    def replay(self) -> None:
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for step in self._steps:
                step()
        events.note("graph", "replayed")

    def reset(self) -> None:
        self._steps = []


@contextmanager
def graph(cuda_graph: CUDAGraph, *args: object, **kwargs: object) -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
