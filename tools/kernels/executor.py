"""Controls the host executor inside a build of our kernels."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import count
from typing import Any

import torch

# In the order of csrc/arch/mma16.h, which has "none" before them.
MATRIX_INSTRUCTIONS = ("mfma", "mmac")


class Order(IntEnum):
    """The order in which blocks, warps and lanes take their turns."""

    FORWARD = 0
    REVERSE = 1
    SHUFFLED = 2


class Traffic(ctypes.Structure):
    """Mirrors csrc/arch/host/traffic.h, which defines each count."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "loaded_bytes",
            "loaded_sectors",
            "stored_bytes",
            "stored_sectors",
            "shared_wavefronts",
            "bank_conflicts",
            "mma_instructions",
            "busy_blocks",
            "dot_instructions",
        )
    )


class LaunchShape(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_int * 3),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_size_t),
    )


class _Tally(ctypes.Structure):
    _fields_ = (
        ("launches", ctypes.c_int64),
        ("traffic", Traffic),
        ("last_shape", LaunchShape),
        ("last_variant", ctypes.c_char * 64),
    )


class Executor:
    """The executor of the build that torch has loaded."""

    def __init__(self) -> None:
        loaded = (
            path
            for path in torch.ops.loaded_libraries
            if hasattr(ctypes.CDLL(path), "longtail_executor_tally")
        )
        self._library = ctypes.CDLL(next(loaded))
        for name in ("recorded", "replay", "count_block", "block_multiplies"):
            self._function(name).restype = ctypes.c_char_p

    def reset(
        self, order: Order = Order.FORWARD, seed: int = 0, count_traffic: bool = False
    ) -> None:
        """Clear the counts and choose how later launches run. Counting is slow."""
        self._library.longtail_executor_configure(order, seed, count_traffic)

    def set_matrix_cores(
        self, instruction: str | None, compiled_for: str | None = None
    ) -> None:
        """Stand in for a GCN chip that has them. kernels/matmul.py lists variants once,
        so call this first. `compiled_for` plants the other vendor's layout."""
        names = (None, *MATRIX_INSTRUCTIONS)
        numbers = names.index(instruction), names.index(compiled_for or instruction)
        self._library.longtail_executor_set_matrix_cores(*numbers)

    def watch(self, *tensors: torch.Tensor) -> None:
        """Until the next reset, count global traffic to these tensors' storage only."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            begin, size = storage.data_ptr(), storage.nbytes()
            self._library.longtail_executor_watch(
                ctypes.c_void_p(begin), ctypes.c_size_t(size)
            )

    def launches(self, kernel: str) -> int:
        return self._tally(kernel).launches

    def traffic(self, kernel: str) -> Traffic:
        return self._tally(kernel).traffic

    def last_shape(self, kernel: str) -> LaunchShape:
        return self._tally(kernel).last_shape

    def last_variant(self, kernel: str) -> str:
        return self._tally(kernel).last_variant.decode()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record launches without running them, as CUDA graph capture does."""
        self._library.longtail_executor_set_recording(True)
        try:
            yield
        finally:
            self._library.longtail_executor_set_recording(False)

    def replay(self) -> None:
        self._run("replay")

    def recorded(self) -> Iterator[tuple[str, LaunchShape]]:
        """The last recording's launches, each named "kernel" or "kernel:variant"."""
        for index in count():
            shape = LaunchShape()
            arguments = ctypes.c_size_t(index), ctypes.byref(shape)
            if not (name := self._function("recorded")(*arguments)):
                return
            yield name.decode(), shape

    def count_block(self, launch: int, block: int) -> Traffic:
        """Run one block of a recorded launch. Blocks are numbered with x fastest."""
        traffic = Traffic()
        self._run("count_block", ctypes.c_size_t(launch), block, ctypes.byref(traffic))
        return traffic

    def block_multiplies(self, launch: int, block: int) -> bool:
        """Run it up to its first product, or to its end if it has none."""
        answer = ctypes.c_bool()
        arguments = ctypes.c_size_t(launch), block, ctypes.byref(answer)
        self._run("block_multiplies", *arguments)
        return answer.value

    def _function(self, name: str) -> Any:
        return getattr(self._library, f"longtail_executor_{name}")

    def _run(self, name: str, *arguments: object) -> None:
        if fault := self._function(name)(*arguments):
            raise RuntimeError(fault.decode())

    def _tally(self, kernel: str) -> _Tally:
        tally = _Tally()
        self._library.longtail_executor_tally(kernel.encode(), ctypes.byref(tally))
        return tally
