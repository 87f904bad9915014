"""Faults that owners have met, known by the words of the error."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from vllm.longtail.hardware.table import Target

from .facts import Facts
from .remedies import (
    Remedy,
    enlarge_shared_memory,
    install_compiler,
    install_torch,
    pip,
    torch_image,
)
from .steps import Failure

_MONITORS = {"NVIDIA": "nvidia-smi", "AMD": "rocm-smi", "Hygon": "hy-smi"}
_HYGON_LLVM = "https://download.sourcefind.cn:65024/file/4/dtk_llvm/dtk_llvm.run"


@dataclass(frozen=True)
class Cause:
    words: str  # a regular expression
    remedy: Callable[[Facts, Target], Remedy]
    code: str | None = None  # the finding's, if not the step's own


def known_cause(failure: Failure) -> Cause | None:
    return next((c for c in _CAUSES if re.search(c.words, str(failure))), None)


def _free_the_card(facts: Facts, target: Target) -> Remedy:
    monitor = _MONITORS[facts.driver.vendor]
    return "Stop what is using the card, and try again. To see it", monitor


def _replace_rocblas(facts: Facts, target: Target) -> Remedy:
    sentence, command = install_torch(facts, target)
    lack = f"This torch's rocBLAS has no kernels for {target.name}"
    if torch_image(target):
        lack += ", like that of pytorch.org's wheels for ROCm 7.2"
    return f"{lack}. {sentence}", command


def _replace_triton(facts: Facts, target: Target) -> Remedy:
    if target.toolkit.is_dtk:
        sentence = (
            f"Only a Triton of Hygon's can compile for {target.name}, and not all "
            "do: recent ones leave out the K100 (gfx926). Take one that lists this "
            "chip from Hygon. To see what is installed"
        )
        return sentence, pip(facts, "show", "triton")
    # These install the same folder, so one must not be unpacked over another.
    remove = pip(facts, "uninstall", "-y", "triton", "triton-rocm")
    install = pip(facts, "install", "--no-deps", "triton==3.8.0")
    sentence = f"This Triton does not know {target.name}. Install 3.8, which does"
    return sentence, f"{remove} && {install}"


def _install_hygons_llvm(facts: Facts, target: Target) -> Remedy:
    return (
        "Hygon's Triton calls a clang in /opt/dtk/aillvm, which DTK's base images "
        "lack. Install it from Hygon (Triton 3.7 needs the dtk_llvm_aicc package too)",
        f"curl -fLO {_HYGON_LLVM} && bash dtk_llvm.run --dtk_dir /opt/dtk",
    )


def _load_dtk(facts: Facts, target: Target) -> Remedy:
    return (
        "libgalaxyhip is DTK's HIP runtime, so this needs Hygon's image. Load DTK in "
        "this shell",
        "source /opt/dtk/env.sh",
    )


def _leave_one_back_end(facts: Facts, target: Target) -> Remedy:
    return (
        "Two of Triton's back ends claim a card, and the engine needs exactly one. "
        "Hygon's Triton 3.7 takes DTK's own libcuda.so.1 for an NVIDIA card, so use "
        "Hygon's 3.6 instead. To see what is installed",
        pip(facts, "show", "triton"),
    )


def _install_numpy_1(facts: Facts, target: Target) -> Remedy:
    if facts.torch.numpy.startswith("1."):
        return install_torch(facts, target)
    return (
        f"This torch seems built for NumPy 1, as Hygon's is, and NumPy is "
        f"{facts.torch.numpy}. Go back, though pip will warn of OpenCV, which works",
        pip(facts, "install", "numpy==1.26.4"),
    )


_CAUSES = (
    Cause("out of memory|busy or unavailable", _free_the_card, "card-busy"),
    Cause("rocBLAS error.*Tensile", _replace_rocblas, "wrong-rocblas"),
    Cause("unsupported target: 'gfx|Unknown arch: gfx", _replace_triton),
    Cause(
        "HSACOError: File operation failed|not found under .*llvm", _install_hygons_llvm
    ),
    Cause(r"libgalaxyhip\S* cannot open", _load_dtk),
    Cause("RuntimeError: [2-9] active drivers", _leave_one_back_end),
    Cause("Numpy is not available", _install_numpy_1),
    Cause(
        r"fatal error: .*\.h\b|Failed to find C compiler",
        lambda facts, _: install_compiler(facts, with_headers=True),
    ),
    Cause("shared memory segment", lambda facts, _: enlarge_shared_memory(facts)),
)
