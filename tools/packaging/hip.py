"""What the build needs to know about the targets that are compiled as HIP."""

from dataclasses import replace
from pathlib import Path

from tools.base.errors import BuildError
from tools.base.installed import find_distribution
from tools.hip import debian
from tools.hip.toolkit import CROSS, DTK, ROCM, Toolkit, find_toolkit, oldest
from tools.packaging import detect
from tools.packaging.libtorch import Torch, TorchNeeds, choose_torch

TORCH = TorchNeeds(">=2.11.0.dev0", "libtorch_hip.so")
_FOR_COMPILE_CHECK = TorchNeeds("==2.14.*", "libtorch_cuda.so")
# What upstream's kernels include besides HIP itself, and AMD's package of each.
_LIBRARIES = {
    "hipblas": "hipblas-dev",
    "hipcub": "hipcub-dev",
    "rocprim": "rocprim-dev",
}


def cmake_arguments(target: str) -> list[str]:
    """Check the toolchain, and return the arguments that make CMake use it."""
    toolkit = find_toolkit([target])
    if toolkit.kind == CROSS:
        toolkit = replace(toolkit, headers=debian.rocm_headers())
    missing = [
        package
        for folder, package in _LIBRARIES.items()
        if not any(toolkit.headers.glob(f"**/{folder}"))
    ]
    if missing:
        raise BuildError(
            f"{toolkit} lacks headers that upstream's kernels need. Install "
            f"{', '.join(missing)}, or build in the vendor's torch image."
        )
    major, minor = toolkit.hip_version
    return [
        *toolkit.cmake_arguments([target]),
        f"-DLONGTAIL_HIP_VERSION={major * 100 + minor}",
    ]


def find_torch(target: str) -> Torch:
    """The vendor's torch, which is never fetched; or CUDA's, for a compile check."""
    toolkit = find_toolkit([target])
    torch = choose_torch(TORCH)
    if toolkit.kind != CROSS:
        if not torch.installed_at:
            raise BuildError(_no_torch(target, toolkit))
        return torch
    if torch.installed_at or any(c.architecture == target for c in detect.find_cards()):
        raise BuildError(
            f"a {target} wheel that runs needs {oldest(ROCM)} or newer, and only the "
            "cross compiler was found. Install ROCm's HIP development packages, or set "
            "ROCM_PATH to them."
        )
    return replace(choose_torch(_FOR_COMPILE_CHECK), for_compile_check=True)


def _no_torch(target: str, toolkit: Toolkit) -> str:
    installed = find_distribution("torch")
    if installed is None:
        found = "none"
    elif Path(str(installed.locate_file("torch/lib")), TORCH.library).exists():
        found = f"torch {installed.version}, which is too old"
    else:
        found = f"torch {installed.version}, which is not built for {toolkit.kind}"
    source = (
        "Hygon's torch image for this DTK"
        if toolkit.kind == DTK
        else f"a ROCm build of torch that has code for {target}"
    )
    return (
        f"{target} needs the vendor's torch, 2.11 or newer, and this Python has "
        f"{found}. The build never fetches one. Use {source}; with make, name its "
        "interpreter in PYTHON."
    )
