"""Collect the facts. Nothing here initialises CUDA or HIP, or loads vLLM's platform."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch

import vllm
from vllm import envs
from vllm.longtail.common.add_ons import ADD_ONS
from vllm.longtail.hardware.architectures import capability
from vllm.longtail.hardware.table import CHIPS, target_of

from . import amd, fatbin, nvidia
from .facts import Driver, Facts, Host, Torch, Wheel

_TORCH_PIN = re.compile(r"torch(audio|vision)?==[^;]+")
# Packages whose kernels the engine or a model may launch.
_GPU_PACKAGES = re.compile(
    r"nvidia-(cublas|cudnn|nccl)(-cu\d+)?|torchvision|bitsandbytes|xformers"
)
# The engine ignores these two as well, though torch or a trainer may import them.
_ADD_ONS = sorted({*ADD_ONS, "flash_attn", "flashinfer"})
_LIBRARY = re.compile(r".*\.so(\.\d+)*")


def gather(driver: Driver, packages: dict[str, tuple[str, ...]]) -> Facts:
    vendor = nvidia if driver.vendor == "NVIDIA" else amd
    selection = vendor.select(driver.cards, os.environ)
    add_ons = _versions(_ADD_ONS) if torch.version.hip else {}
    return Facts(_wheel(), _torch(), driver, selection, _host(), packages, add_ons)


def read_driver() -> Driver:
    """That of the wheel's vendor, unless only the other has a card with a wheel."""
    target = target_of(metadata.version("vllm"))
    own, other = (amd, nvidia) if target and target.toolkit.is_hip else (nvidia, amd)
    driver = own.read_driver()
    if driver.cards:
        return driver
    foreign = other.read_driver()
    return foreign if any(c.architecture in CHIPS for c in foreign.cards) else driver


def read_packages() -> dict[str, tuple[str, ...]]:
    """The GPU code of other packages. Too slow on a cold disk for every start."""
    packages: dict[str, tuple[str, ...]] = {}
    for package in metadata.distributions():
        name = (package.metadata["Name"] or "").lower().replace("_", "-")
        if _GPU_PACKAGES.fullmatch(name):
            files = [f for f in package.files or () if _LIBRARY.fullmatch(f.name)]
            if code := _gpu_code(Path(file.locate()) for file in files):
                packages.setdefault(name, code)
    return packages


def engine_path() -> str:
    """PATH as the engine has it. A compiler that the build fetched is beside Python."""
    folders = os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)
    return os.pathsep.join(folders)


def _wheel() -> Wheel:
    # The metadata's version, by which upstream too picks its platform.
    package = metadata.distribution("vllm")
    folder = Path(vllm.__file__).parent
    libraries = sorted([*folder.glob("*.so"), *folder.glob("longtail/*.so")])
    return Wheel(
        version=package.version,
        target=target_of(package.version),
        torch_requirements=tuple(filter(_TORCH_PIN.fullmatch, package.requires or ())),
        libraries={
            str(library.relative_to(folder.parent)): code
            for library in libraries
            if (code := _gpu_code([library]))
        },
        has_xgrammar=bool(_versions(["xgrammar"])),
    )


def _gpu_code(libraries: Iterable[Path]) -> tuple[str, ...]:
    found = {name for library in libraries for name in fatbin.architectures(library)}
    return tuple(sorted(found, key=lambda name: (capability(name), name)))


def _torch() -> Torch:
    if torch.version.hip:
        # get_arch_list would start HIP. Features may follow a name: gfx906:xnack-
        code = re.findall(r"gfx[\w-]+", torch._C._cuda_getArchFlags() or "")
    else:
        code = [name.replace("_", "") for name in torch.cuda.get_arch_list()]
    companions = {
        name: version
        for name in ("torchaudio", "torchvision")
        if not sys.modules.get(name) and (version := _build_version(name))
    }
    return Torch(
        version=str(torch.__version__),
        cuda=torch.version.cuda,
        architectures=tuple(dict.fromkeys(code)),
        companions=companions,
        numpy=metadata.version("numpy"),
        hip=torch.version.hip,
        builds=_versions(("torch", "triton")),
    )


def _versions(names: Iterable[str]) -> dict[str, str]:
    found = {n: next(iter(metadata.distributions(name=n)), None) for n in names}
    return {name: package.version for name, package in found.items() if package}


def _build_version(name: str) -> str | None:
    """With the +cu126 that the metadata may lack. An import raises on a mismatch."""
    try:
        file = metadata.distribution(name).locate_file(f"{name}/version.py")
        match = re.search(r"__version__ = ['\"]([\w.+]+)", file.read_text())
    except (metadata.PackageNotFoundError, OSError):
        return None
    return match[1] if match else None


def _host() -> Host:
    # The compiler and the headers are looked for as Triton looks for them.
    variable = os.environ.get("CC")
    compilers = ("gcc", "clang") if variable is None else (variable,)
    found = (shutil.which(name, path=engine_path()) for name in compilers)
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_path("include", scheme))
    extra = os.pathsep.join(os.environ.get(v, "") for v in ("CPATH", "C_INCLUDE_PATH"))
    folders = [headers, *map(Path, filter(None, extra.split(os.pathsep)))]
    markers = (Path("/.dockerenv"), Path("/run/.containerenv"))
    try:
        shared_memory = shutil.disk_usage("/dev/shm").free
    except OSError:
        shared_memory = None
    return Host(
        python=sys.executable,
        python_version=sysconfig.get_python_version(),
        in_container="KUBERNETES_SERVICE_HOST" in os.environ
        or any(os.access(marker, os.F_OK) for marker in markers),
        cuda_compatibility=envs.VLLM_ENABLE_CUDA_COMPATIBILITY,
        compiler_variable=variable,
        c_compiler=next(filter(None, found), None),
        python_headers=next(
            (str(f) for f in folders if os.access(f / "Python.h", os.R_OK)), None
        ),
        free_shared_memory_bytes=shared_memory,
        hip_toolkit=amd.installed_toolkit(os.environ),
    )
