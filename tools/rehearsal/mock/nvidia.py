"""The two driver libraries that vLLM calls itself: NVML, and virtual memory."""

import ctypes
import mmap
from types import SimpleNamespace
from typing import Any

import torch

from tools.rehearsal.machine import Card, Cards
from tools.rehearsal.mock import memory
from tools.rehearsal.mock.runtime import constant, nothing, replace

_NVML = "vllm.third_party.pynvml"
_P2P_OK, _P2P_NOT_SUPPORTED = 0, 5
_DLPACK_CPU = 1
_MAP_NORESERVE, _PROT_NONE = 0x4000, 0
_LIBC = ctypes.CDLL(None, use_errno=True)


class _VirtualMemory:
    """Address ranges are anonymous mappings. As on a card, touching a page ends the
    process unless access to it has been granted, and unmapping loses its contents."""

    dlpack_device_type = _DLPACK_CPU
    granularity = constant(2 << 20)
    create = constant(1)
    supports_gpudirect_rdma_with_vmm = constant(False)
    ensure_context = unusable_runtime_reason = uint8_tensor = nothing
    map = release = free_reserved = nothing

    def __init__(self) -> None:
        self._ranges: list[mmap.mmap] = []

    def reserve(self, size: int) -> int:
        self._ranges.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._ranges[-1]))
        _on_pages(_LIBC.mprotect, address, size, _PROT_NONE)
        return address

    def set_access(self, address: int, size: int, device_index: int) -> None:
        _on_pages(_LIBC.mprotect, address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address: int, size: int) -> None:
        _on_pages(_LIBC.madvise, address, size, mmap.MADV_DONTNEED)
        _on_pages(_LIBC.mprotect, address, size, _PROT_NONE)


def _on_pages(function: Any, address: int, size: int, option: int) -> None:
    if function(ctypes.c_void_p(address), ctypes.c_size_t(size), option):
        raise OSError(ctypes.get_errno(), f"{function.__name__} failed")


def set_cards(cards: Cards) -> None:
    link = _P2P_OK if cards.nvlink else _P2P_NOT_SUPPORTED
    replace(
        _NVML,
        nvmlDeviceGetCount=constant(cards.count),
        nvmlDeviceGetP2PStatus=constant(link),
    )


def install(card: Card) -> None:
    replace(
        _NVML,
        nvmlInit=nothing,
        nvmlShutdown=nothing,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda index: f"GPU-{index}",
        nvmlDeviceGetName=constant(card.name),
        nvmlDeviceGetCudaComputeCapability=constant(card.capability),
        nvmlDeviceGetMemoryInfo=constant(SimpleNamespace(total=card.memory_bytes)),
        nvmlSystemGetDriverVersion=constant("580.95.05"),
        nvmlSystemGetCudaDriverVersion_v2=constant(13000),
        nvmlSystemGetConfComputeState=constant(SimpleNamespace(ccFeature=0)),
    )
    set_cards(Cards())


def install_virtual_memory() -> None:
    replace("vllm.utils.vmm_driver", CudaVmmDriver=_VirtualMemory)
    from_dlpack = torch.from_dlpack
    replace(torch, from_dlpack=lambda capsule: memory.place(from_dlpack(capsule)))
