"""How each target of the table of hardware is built. Its toolkit decides."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools.base import boost
from tools.base.errors import BuildError
from tools.base.hardware import table
from tools.hip import requirements as hip_requirements
from tools.packaging import cpu, cuda, detect, hip, sm70
from tools.packaging.libtorch import Torch, TorchNeeds, choose_torch
from tools.sm70 import requirements as sm70_requirements

TARGET_VARIABLE = "LONGTAIL_TARGET"


@dataclass(frozen=True)
class Recipe:
    target: table.Target
    arch: str  # the back end under csrc/arch that our kernels are compiled for
    torch: TorchNeeds
    # Checks the toolchain, and says how CMake finds it.
    cmake_arguments: Callable[[], list[str]]
    # From the staged tree and the torch release that is compiled against.
    requirements: Callable[[Path, str], list[str]]
    # Where torch is the vendor's, and is never installed or replaced: finds it.
    vendor_torch: Callable[[], Torch] | None = None

    def find_torch(self) -> Torch:
        return self.vendor_torch() if self.vendor_torch else choose_torch(self.torch)


def _for_host(target: table.Target) -> Recipe:
    return Recipe(
        target,
        arch="host",
        torch=TorchNeeds("==2.14.*", "libtorch_cpu.so"),
        cmake_arguments=boost.cmake_arguments,
        requirements=cpu.requirements,
    )


def _for_cuda_12(target: table.Target) -> Recipe:
    return Recipe(
        target,
        arch="sm70",
        torch=TorchNeeds("==2.14.*", "libtorch_cuda.so"),
        cmake_arguments=sm70.cmake_arguments,
        requirements=lambda upstream, _torch: sm70_requirements.requirements(upstream),
    )


def _for_upstream_binaries(target: table.Target) -> Recipe:
    return Recipe(
        target,
        arch="",
        torch=TorchNeeds("==2.14.*", "libtorch_cuda.so"),
        cmake_arguments=list,
        requirements=lambda upstream, _torch: cuda.requirements(upstream),
    )


def _for_hip(target: table.Target) -> Recipe:
    return Recipe(
        target,
        arch="gcn",
        torch=hip.TORCH,
        cmake_arguments=partial(hip.cmake_arguments, target.name),
        requirements=lambda upstream, _torch: hip_requirements.requirements(upstream),
        vendor_torch=partial(hip.find_torch, target.name),
    )


_BY_TOOLKIT = {
    "host": _for_host,
    "cuda12": _for_cuda_12,
    "upstream": _for_upstream_binaries,
    "rocm": _for_hip,
    "dtk": _for_hip,
}
RECIPES = {
    name: _BY_TOOLKIT[target.toolkit.name](target)
    for name, target in table.TARGETS.items()
}


def select_recipe() -> Recipe:
    """For the target that the user named, or else for this machine's."""
    machine = f"{platform.system()} {platform.machine()}"
    if machine != "Linux x86_64":
        raise BuildError(
            f"every target is for Linux x86_64, and this is {machine}. Build on such a "
            "machine, or use upstream vLLM here."
        )
    name = os.environ.get(TARGET_VARIABLE) or detect.choose(detect.find_cards())
    if name not in RECIPES:
        choices = "".join(f"\n  {t.name:8}{t.hardware}" for t in table.TARGETS.values())
        raise BuildError(
            f"there is no target {name!r}. Set TARGET (make) or {TARGET_VARIABLE} "
            f"(pip) to one of these, or leave it unset to have it detected:{choices}"
        )
    return RECIPES[name]
