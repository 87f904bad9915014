"""torch's view of the card: its properties, streams, events and memory figures."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from tools.rehearsal.machine import Card, Wheel
from tools.rehearsal.mock import graphs, memory


def nothing(*args: object, **kwargs: object) -> None:
    pass


def constant(value: object) -> Any:
    return lambda *args, **kwargs: value


def replace(target: Any, **attributes: Any) -> None:
    """Replace attributes for good. One that does not exist is an error."""
    mock.patch.multiple(target, **attributes).start()


class Event:
    """Work is done by the time that it is launched, so there is nothing to wait for."""

    __init__ = wait = nothing
    query = constant(True)
    _milliseconds = 0.0

    def record(self, stream: object = None) -> None:
        # Reading the clock takes a moment, so no time is zero.
        graphs.spend(1e-6)
        self._milliseconds = graphs.clock_seconds * 1e3

    def elapsed_time(self, end: "Event") -> float:
        return end._milliseconds - self._milliseconds

    def synchronize(self) -> None:
        graphs.forbid_synchronization("synchronize")


class Stream(Event):
    cuda_stream = native_handle = 0
    wait_event = wait_stream = __enter__ = __exit__ = nothing
    priority_range = staticmethod(constant((0, -1)))

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", memory.selected_card)


class Generator(torch.Generator):
    def __new__(cls, device: object = None) -> "Generator":
        return super().__new__(cls)

    __init__ = nothing


@contextmanager
def _no_context(*args: object, **kwargs: object) -> Iterator[None]:
    yield


def _select(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    memory.selected_card = index or 0


def _properties(card: Card) -> SimpleNamespace:
    return SimpleNamespace(
        name=card.name,
        gcnArchName=f"{card.chip}:sramecc+:xnack-" if card.is_hip else card.name,
        uuid=f"{memory.selected_card:032}",
        pci_domain_id=0,
        pci_bus_id=0,
        pci_device_id=0,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory_bytes,
        multi_processor_count=card.multiprocessors,
        warp_size=card.warp_size,
        shared_memory_per_block=(64 if card.is_hip else 48) << 10,
        shared_memory_per_block_optin=card.shared_memory_bytes,
        shared_memory_per_multiprocessor=card.shared_memory_bytes,
        regs_per_multiprocessor=65536,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        L2_cache_size=6 << 20,
        is_integrated=False,
    )


def set_card_count(count: int) -> None:
    replace(torch.cuda, device_count=constant(count))
    replace(torch.cuda, _device_count_nvml=constant(count))
    replace(torch.accelerator, device_count=constant(count))


def set_free_memory(free_bytes: int) -> None:
    figures = free_bytes, torch.cuda.get_device_properties().total_memory
    replace(torch.cuda, mem_get_info=constant(figures))
    replace(torch.accelerator, get_memory_info=constant(figures))


def _architecture(card: Card) -> str:
    return card.chip if card.is_hip else "sm_{}{}".format(*card.capability)


def install(card: Card, wheel: Wheel) -> None:
    stream = Stream()

    def in_both() -> dict[str, Any]:
        # Dynamo wants the two modules' functions to be different objects.
        return {
            "is_available": constant(True),
            "current_stream": constant(stream),
            "set_stream": constant(None),
            "synchronize": lambda device=None: stream.synchronize(),
            "empty_cache": constant(None),
            "reset_peak_memory_stats": constant(None),
            "memory_stats": constant({}),
            "memory_allocated": constant(0),
            "memory_reserved": constant(0),
            "max_memory_allocated": constant(0),
            "max_memory_reserved": constant(0),
        }

    replace(
        torch.cuda,
        **in_both(),
        _lazy_init=constant(None),
        current_device=lambda: memory.selected_card,
        set_device=lambda device: _select(device),
        _exchange_device=constant(0),
        _maybe_exchange_device=constant(0),
        get_arch_list=constant([_architecture(card)]),
        get_device_properties=lambda device=None: _properties(card),
        set_per_process_memory_fraction=constant(None),
        can_device_access_peer=constant(True),
        get_rng_state=lambda device="cuda": torch.get_rng_state(),
        set_rng_state=constant(None),
        Stream=Stream,
        Event=Event,
        stream=_no_context,
        default_stream=constant(stream),
        CUDAGraph=graphs.CUDAGraph,
        graph=graphs.graph,
        graph_pool_handle=constant((0, 1)),
        is_current_stream_capturing=graphs.is_capturing,
    )
    replace(
        torch.accelerator,
        **in_both(),
        current_accelerator=constant(torch.device("cuda")),
        current_device_index=lambda: memory.selected_card,
        set_device_index=_select,
        device_index=_no_context,
    )
    if hasattr(torch.accelerator, "empty_host_cache"):  # not in torch 2.11
        replace(torch.accelerator, empty_host_cache=constant(None))
    replace(torch._C, _cuda_getCurrentRawStream=constant(0))
    replace(torch.Tensor, record_stream=nothing)
    replace(torch, Event=Event, Stream=Stream, Generator=Generator)
    set_card_count(1)
    set_free_memory(card.memory_bytes - (300 << 20))
    # As they load, these compare their CUDA version with torch's.
    for package in ("torchaudio", "torchvision"):
        if importlib.util.find_spec(package):
            importlib.import_module(package)
    replace(torch.version, cuda=wheel.cuda_version, hip=wheel.hip_version)
