"""Builds csrc/ alone, against the torch of the running interpreter."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from tools.base import boost, toolchain
from tools.base.cache import link, locked
from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.hip import toolkit as hip
from tools.packaging.compile import CMakeProject
from tools.sm70 import toolkit as cuda

SOURCE = Checkout().root / "csrc"
OUTPUT = Checkout().build / "kernels"


def build_for_host(
    name: str = "host",
    source: Path = SOURCE,
    settings: Sequence[str] = (),
    family: str = "volta",
) -> Path:
    """Return a family's library for the host executor. `name` keeps builds apart."""
    suffix = "" if family == "volta" else f"_{family}"
    arguments = [f"-DLONGTAIL_HOST_FAMILIES={family}"]
    arguments += [*settings, *boost.cmake_arguments()]
    library = _build(name + suffix, source, "host", arguments)
    return library.with_name(f"_C{suffix}.so")


def build_for_sm70() -> Path:
    return _build_with_nvcc("sm70", cuda.provide_toolkit().nvcc, "70")


def build_for_gcn(targets: Sequence[str] = hip.ROCM_TARGETS) -> Path:
    """Return one library with code for each of `targets`, such as "gfx906"."""
    arguments = hip.find_toolkit(targets).cmake_arguments(targets)
    return _build("-".join(targets), SOURCE, "gcn", arguments)


def build_for_card() -> Path:
    """Return a library that the current card runs: on NVIDIA's, sm70 if possible."""
    if torch.version.hip:
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        # Features follow the name: gfx906:sramecc+:xnack-
        return build_for_gcn([card.gcnArchName.partition(":")[0]])
    major, minor = torch.cuda.get_device_capability()
    try:
        return build_for_sm70()
    except BuildError:
        # Later cards emulate mma.m8n8k4, and CUDA 13 compiles for them.
        nvcc = shutil.which("nvcc")
        if (major, minor) < (7, 5) or nvcc is None:
            raise
        return _build_with_nvcc("card", Path(nvcc), f"{major}{minor}")


def _build_with_nvcc(name: str, nvcc: Path, architecture: str) -> Path:
    arguments = [
        *cuda.cmake_arguments(nvcc),
        f"-DLONGTAIL_CUDA_ARCHITECTURES={architecture}",
    ]
    return _build(name, SOURCE, "sm70", arguments)


def _build(name: str, source: Path, arch: str, arguments: Sequence[str]) -> Path:
    folder, torch_link = OUTPUT / name, OUTPUT / "torch"
    with locked(folder):
        link(torch_link, Path(torch.__file__).parent)
        arguments = [f"-DTORCH_DIR={torch_link}", f"-DLONGTAIL_ARCH={arch}", *arguments]
        compiler = toolchain.cxx_compiler_for(arch)
        CMakeProject(source, folder, compiler, arguments, [torch.__version__]).build()
    return folder / "_C.so"
