"""The table of targets: one wheel each."""

import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools.base import boost
from tools.base.errors import BuildError
from tools.hip.requirements import requirements as hip_requirements
from tools.hip.toolkit import DTK_TARGETS
from tools.packaging import cpu, cuda, detect, hip, sm70
from tools.packaging.libtorch import Torch, TorchNeeds, choose_torch

TARGET_VARIABLE = "LONGTAIL_TARGET"


@dataclass(frozen=True)
class Target:
    name: str  # also names the wheel's local version
    hardware: str
    arch: str  # the back end under csrc/arch that our kernels are compiled for
    torch: TorchNeeds
    # Checks the toolchain, and says how CMake finds it.
    cmake_arguments: Callable[[], list[str]]
    # From the staged tree and the torch release that is compiled against.
    requirements: Callable[[Path, str], list[str]]
    # The architectures of the cards that it serves, and the CUDA that it links.
    cards: tuple[str, ...] = ()
    cuda_major: int | None = None
    # The index that has the torch that the wheel requires, if pip's default does not.
    torch_index: str | None = None
    # If not, the wheel has upstream's own binaries and none of our kernels.
    compiled: bool = True
    # Where torch is the vendor's, and is never installed or replaced: finds it.
    vendor_torch: Callable[[], Torch] | None = None

    @property
    def needs_dtk(self) -> bool:
        return self.name in DTK_TARGETS

    def find_torch(self) -> Torch:
        return self.vendor_torch() if self.vendor_torch else choose_torch(self.torch)


def _hip_target(chip: str, hardware: str) -> Target:
    return Target(
        name=chip,
        hardware=hardware,
        arch="gcn",
        torch=hip.TORCH,
        cmake_arguments=partial(hip.cmake_arguments, chip),
        requirements=lambda upstream, _torch: hip_requirements(upstream),
        cards=(chip,),
        vendor_torch=partial(hip.find_torch, chip),
    )


TARGETS = {
    target.name: target
    for target in (
        Target(
            name="cpu",
            hardware="x86-64 with AVX2",
            arch="host",
            torch=TorchNeeds("==2.14.*", "libtorch_cpu.so"),
            cmake_arguments=boost.cmake_arguments,
            requirements=cpu.requirements,
        ),
        Target(
            name="sm70",
            hardware="V100, Titan V",
            arch="sm70",
            torch=TorchNeeds("==2.14.*", "libtorch_cuda.so"),
            cmake_arguments=sm70.cmake_arguments,
            requirements=lambda upstream, _torch: sm70.requirements(upstream),
            cards=("sm70",),
            cuda_major=12,
            torch_index="https://download.pytorch.org/whl/cu126",
        ),
        Target(
            name="cuda",
            hardware="NVIDIA cards from Turing on, such as the A100",
            arch="",
            torch=TorchNeeds("==2.14.*", "libtorch_cuda.so"),
            cmake_arguments=list,
            requirements=lambda upstream, _torch: cuda.requirements(upstream),
            cards=cuda.CARDS,
            cuda_major=13,
            compiled=False,
        ),
        _hip_target("gfx906", "MI50, MI60"),
        _hip_target("gfx908", "MI100"),
        _hip_target("gfx90a", "MI210, MI250"),
        _hip_target("gfx926", "Hygon K100"),
        _hip_target("gfx928", "Hygon K100-AI"),
        _hip_target("gfx936", "Hygon BW1000"),
        _hip_target("gfx938", "Hygon BW1101"),
    )
}


def table_for_doctor() -> str:
    """The table as vllm.longtail.doctor reads it from an installed wheel."""
    columns = [
        "name",
        "hardware",
        "cards",
        "cuda_major",
        "torch_index",
        "compiled",
        "needs_dtk",
    ]
    rows = [{c: getattr(target, c) for c in columns} for target in TARGETS.values()]
    return json.dumps({"version": 1, "targets": rows}, indent=2) + "\n"


def select_target() -> Target:
    """The target that the user named, or else this machine's."""
    machine = f"{platform.system()} {platform.machine()}"
    if machine != "Linux x86_64":
        raise BuildError(
            f"every target is for Linux x86_64, and this is {machine}. Build on such a "
            "machine, or use upstream vLLM here."
        )
    name = os.environ.get(TARGET_VARIABLE) or detect.choose(
        detect.find_cards(), list(TARGETS)
    )
    if name not in TARGETS:
        choices = "".join(f"\n  {t.name:8}{t.hardware}" for t in TARGETS.values())
        raise BuildError(
            f"there is no target {name!r}. Set TARGET (make) or {TARGET_VARIABLE} "
            f"(pip) to one of these, or leave it unset to have it detected:{choices}"
        )
    return TARGETS[name]
