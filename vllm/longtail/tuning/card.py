"""What the results of a check or a timing depend on."""

import hashlib
import platform
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from vllm import envs
from vllm.longtail import kernels
from vllm.longtail.hardware import kfd

# The twins and the cases are Python, and can change between builds of one version.
_SOURCES = (Path(kernels.__file__).parent, Path(__file__).parent)


@dataclass(frozen=True)
class Card:
    """Cards that agree in all of this share their timings."""

    name: str
    multiprocessors: int
    driver: str
    torch: str
    triton: str
    vllm: str
    kernel_family: str
    kernels: str  # a digest

    @property
    def folder(self) -> Path:
        digest = hashlib.sha256(repr(asdict(self)).encode()).hexdigest()[:16]
        return Path(envs.VLLM_CACHE_ROOT, "longtail", "kernels", digest)


@cache
def describe(device: torch.device) -> Card:
    import triton

    properties = torch.cuda.get_device_properties(device)
    return Card(
        name=properties.name,
        multiprocessors=properties.multi_processor_count,
        driver=_hip_driver() if torch.version.hip else _nvidia_driver(),
        torch=str(torch.__version__),
        triton=triton.__version__,
        vllm=version("vllm"),
        kernel_family=str(kernels.loaded_family()),
        kernels=_digest_of_kernels(),
    )


def serial(device: torch.device) -> str:
    """Tells a card from others of its kind. Some of AMD's and Hygon's have no UUID."""
    card: Any = torch.cuda.get_device_properties(device)
    place = card.pci_domain_id, card.pci_bus_id, card.pci_device_id
    return hashlib.sha256(f"{card.uuid} {place}".encode()).hexdigest()[:16]


def _digest_of_kernels() -> str:
    digest = hashlib.sha256()
    sources = sorted(path for folder in _SOURCES for path in folder.rglob("*.py"))
    for path in (kernels.library_path(kernels.loaded_family()), *sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _nvidia_driver() -> str:
    from vllm.third_party import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return "unknown"


def _hip_driver() -> str:
    """A driver that came with the kernel has no version of its own."""
    versions = (kfd.driver_version(vendor) for vendor in kfd.DRIVER_MODULES)
    return next(filter(None, versions), f"Linux {platform.release()}")
