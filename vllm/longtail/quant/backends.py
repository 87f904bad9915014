"""Whether --linear-backend and --moe-backend mean our kernels, and which family."""

import torch

from vllm.longtail import kernels
from vllm.longtail.common.device import wheel_kernel_families
from vllm.longtail.hardware.table import CHIPS
from vllm.longtail.kernels import FAMILIES, matmul


def has_kernels(family: str | None = None) -> bool:
    """Whether the wheel holds that family or, with none named, any."""
    families = wheel_kernel_families()
    return family in families if family else bool(families)


def is_default() -> bool:
    """Whether ours are the wheel's only kernels for quantized weights.

    The cpu wheel holds every family, and runs one only when a flag names it.
    """
    return len(wheel_kernel_families()) == 1


def is_selected(backend: str) -> bool:
    """Whether this value of either flag means our kernels."""
    return backend in FAMILIES or (backend == "auto" and is_default())


def family() -> str:
    """The wheel's family that a flag names, or else its first."""
    from vllm.config import get_current_vllm_config_or_none

    families = wheel_kernel_families() or FAMILIES
    if config := get_current_vllm_config_or_none():
        flags = config.kernel_config
        for backend in (flags.linear_backend, flags.moe_backend):
            if backend in families:
                return backend
    return families[0]


def scaled_dtypes() -> tuple[torch.dtype, ...]:
    """The 16-bit activations that headroom.py brings into float16."""
    chips = [chip for chip in CHIPS.values() if chip.kernel_family == family()]
    return (torch.bfloat16,) if any(chip.has_bfloat16 for chip in chips) else ()


def failure(format: str, for_experts: bool = False) -> str | None:
    """What the card's check found, if it leaves no kernel for these weights. A twin
    does not stand in for kernels that a flag names."""
    from vllm.config import get_current_vllm_config_or_none

    backend = "auto"
    if config := get_current_vllm_config_or_none():
        flags = config.kernel_config
        backend = flags.moe_backend if for_experts else flags.linear_backend
    kernels.load(family())
    if backend not in FAMILIES:
        return matmul.failure(format, for_experts, twins_may_serve=True)
    flag = "--moe-backend" if for_experts else "--linear-backend"
    reason = matmul.failure(format, for_experts, twins_may_serve=False)
    return reason and f"{reason}. Remove {flag}, and a library takes their place"


def refusal(what: str, reason: str, backend: str | None = None) -> ValueError:
    return ValueError(f"The {backend or family()} kernels cannot run {what}: {reason}.")
