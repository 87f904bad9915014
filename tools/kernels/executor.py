"""Controls the host executor inside a build of our kernels."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import torch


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
        self._library.longtail_executor_replay.restype = ctypes.c_char_p

    def reset(
        self, order: Order = Order.FORWARD, seed: int = 0, count_traffic: bool = False
    ) -> None:
        """Clear the counts and choose how later launches run. Counting is slow."""
        self._library.longtail_executor_configure(order, seed, count_traffic)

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
        if fault := self._library.longtail_executor_replay():
            raise RuntimeError(fault.decode())

    def _tally(self, kernel: str) -> _Tally:
        tally = _Tally()
        self._library.longtail_executor_tally(kernel.encode(), ctypes.byref(tally))
        return tally
