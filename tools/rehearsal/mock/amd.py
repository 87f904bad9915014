"""What vLLM asks of AMD's and Hygon's drivers itself: the cards, amdsmi and virtual
memory."""

import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import torch

from tools.rehearsal.machine import Card, Cards, Machine
from tools.rehearsal.mock.runtime import constant, nothing, replace

_PCIE, _XGMI = 1, 2

_cards = Cards()


class _VirtualMemory:
    """Upstream finds that of HIP 7.2 faulty, and allocates the KV cache whole."""

    ensure_context = nothing
    unusable_runtime_reason = constant("the HIP runtime (7.2) rejects hipMemSetAccess")


def set_cards(cards: Cards) -> None:
    global _cards
    _cards = cards
    replace(torch.cuda, _device_count_amdsmi=constant(cards.count))
    if rocm := sys.modules.get("vllm.platforms.rocm"):
        rocm._rocm_device_count_stateless.cache_clear()


def fake_amdsmi(card: Card, target: str) -> ModuleType:
    module = ModuleType("amdsmi")
    facts = {"target_graphics_version": target, "market_name": card.name}
    vars(module).update(
        AmdSmiException=type("AmdSmiException", (Exception,), {}),
        AmdSmiMemoryType=SimpleNamespace(VRAM=0),
        amdsmi_init=nothing,
        amdsmi_shut_down=nothing,
        amdsmi_get_processor_handles=lambda: list(range(_cards.count)),
        amdsmi_get_gpu_asic_info=constant(facts | {"device_id": "0x0"}),
        amdsmi_get_gpu_device_uuid=lambda index: f"GPU-{index}",
        amdsmi_get_gpu_memory_total=constant(card.memory_bytes),
        amdsmi_topo_get_numa_node_number=constant(0),
        amdsmi_topo_get_link_type=lambda *pair: {
            "hops": 1,
            "type": _XGMI if _cards.nvlink else _PCIE,
        },
    )
    return module


def _read_driver(card: Card) -> object:
    from vllm.longtail.doctor import facts

    cards = (
        facts.Card(index, card.name, card.chip, card.memory_bytes, None, card.warp_size)
        for index in range(_cards.count)
    )
    return facts.Driver(vendor="AMD", cards=tuple(cards))


def install(machine: Machine) -> None:
    target = machine.amdsmi_target
    sys.modules["amdsmi"] = target and fake_amdsmi(machine.card, target)  # type: ignore[assignment]
    # The ROCm platform tries this, and would find the cpu wheel's.
    sys.modules["vllm._C"] = None  # type: ignore[assignment]
    set_cards(Cards())
    replace(torch._C, _cuda_getArchFlags=lambda: " ".join(torch.cuda.get_arch_list()))
    replace("vllm.longtail.doctor.amd", read_driver=partial(_read_driver, machine.card))
    replace("vllm.utils.vmm_driver", HipVmmDriver=_VirtualMemory)
