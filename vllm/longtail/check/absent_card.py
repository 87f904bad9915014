"""Stand-ins for a card and for its wheel's binaries, under the real platform class.

They answer questions about the card, and decide nothing about a model. None of this
can be undone, so it is for a process that will never serve.
"""

import os
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

import vllm.platforms
from vllm.longtail.common.add_ons import hide_add_ons
from vllm.longtail.hardware.architectures import capability
from vllm.longtail.hardware.table import TARGETS, Card, Chip, installed_target
from vllm.longtail.platform.selection import platform_of
from vllm.platforms.interface import DeviceCapability, Platform
from vllm.utils.import_utils import resolve_obj_by_qualname

# More than any flags ask for.
_CARD_COUNT = 1024
_EXTENSIONS = (
    *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
)
# The ops that say what upstream's binaries were compiled for, by the least capability.
_COMPILED_FROM = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
}


def assume(card: Card) -> None:
    if vllm.platforms._current_platform is not None:
        raise RuntimeError("The engine was imported before its card was chosen.")
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    wheel = installed_target()
    _assume_wheel(card.chip)
    _assume_extensions()
    _assume_runtime(card)
    vllm.platforms._current_platform = _platform_class(card)()
    if not (wheel and card.chip.kernel_family in wheel.toolkit.kernel_families):
        _do_without_our_kernels()
    # The doctor would hold the card against this machine's torch and driver.
    mock.patch("vllm.engine.arg_utils.check_engine", _nothing).start()


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _constant(value: object) -> Any:
    return lambda *args, **kwargs: value


class _Wheel(metadata.Distribution, metadata.DistributionFinder):
    """vLLM's metadata with another target. The version alone says which wheel it is."""

    def __init__(self, target: str) -> None:
        self._real, self._target = metadata.distribution("vllm"), target

    def read_text(self, filename: str) -> str | None:
        text = self._real.read_text(filename)
        if text is None or filename != "METADATA":
            return text
        version = self._real.version
        other = f"{version.partition('+')[0]}+longtail.{self._target}"
        return re.sub(r"(?m)^Version: .*", f"Version: {other}", text, count=1)

    def locate_file(self, path: Any) -> Any:
        return Path(str(self._real.locate_file(path)))

    def find_spec(self, *args: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[metadata.Distribution]:
        return [self] if context and context.name == "vllm" else []


def _assume_wheel(chip: Chip) -> None:
    sys.meta_path.insert(0, _Wheel(chip.target))
    installed_target.cache_clear()
    assert installed_target() is TARGETS[chip.target]
    if chip.toolkit.is_hip:
        hide_add_ons()


class _AbsentOps(torch._ops._OpNamespace):
    """Layers look their ops up as they are built. Any is there, and none can run."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._asked_for: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if least := _COMPILED_FROM.get(name):
            return lambda capability: capability >= least
        # Defining an op asks for it again.
        if not name.startswith("__") and name not in self._asked_for:
            self._asked_for.add(name)
            for overload in (name, f"{name}.out"):
                torch.library.define(f"{self.name}::{overload}", "(Tensor _) -> ()")
        return super().__getattr__(name)


def _assume_extensions() -> None:
    for name in _EXTENSIONS:
        sys.modules[name] = ModuleType(name)
    # The ROCm platform tries this, and would find the cpu wheel's.
    sys.modules["vllm._C"] = None  # type: ignore[assignment]
    for name in ("_C", "_moe_C"):
        setattr(torch.ops, name, _AbsentOps(name))


def _do_without_our_kernels() -> None:
    """Layers ask the library for its tilings, and which have failed on the card."""
    mock.patch("vllm.longtail.kernels.variants.matmul_variants", _constant({})).start()
    for name in ("load", "matmul.failure", "gated_delta.failure"):
        mock.patch(f"vllm.longtail.kernels.{name}", _nothing).start()


@dataclass(frozen=True)
class _AbsentProperties:
    name: str
    gcnArchName: str
    major: int
    minor: int
    total_memory: int
    warp_size: int
    # These only tune kernels.
    multi_processor_count: int = 80
    shared_memory_per_block_optin: int = 64 << 10
    is_integrated: bool = False


class _AbsentStream:
    """Also for events. Some layers make them as they are built."""

    __init__ = _nothing


def _assume_runtime(card: Card) -> None:
    is_hip = card.chip.toolkit.is_hip
    major, minor = (9, 0) if is_hip else divmod(capability(card.chip.name), 10)
    properties = _AbsentProperties(
        card.title,
        card.chip.name,
        major,
        minor,
        card.memory_bytes,
        64 if is_hip else 32,
    )
    mock.patch.multiple(
        torch.cuda,
        get_device_properties=_constant(properties),
        current_device=_constant(0),
        Stream=_AbsentStream,
        Event=_AbsentStream,
    ).start()
    mock.patch.object(torch.accelerator, "current_device_index", _constant(0)).start()


def _platform_class(card: Card) -> type[Platform]:
    facts = {
        "import_kernels": None,
        "device_count": _CARD_COUNT,
        "get_device_name": card.title,
        "get_device_total_memory": card.memory_bytes,
        "is_fully_connected": False,
        "is_pin_memory_available": False,
    }
    if number := capability(card.chip.name):
        facts["get_device_capability"] = DeviceCapability(*divmod(number, 10))
    methods: dict[str, Any] = {
        name: classmethod(_constant(value)) for name, value in facts.items()
    }
    base = resolve_obj_by_qualname(platform_of(card.chip))
    return type(f"Absent{base.__name__}", (base,), methods)
