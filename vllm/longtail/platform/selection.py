"""Choose the platform class. Nothing here may ask for the current platform."""

from collections.abc import Callable
from importlib import import_module

from vllm import envs
from vllm.longtail.common.add_ons import hide_add_ons
from vllm.longtail.common.device import hip_wheel_chip, wheel_kernel_families
from vllm.longtail.doctor.startup import explain_import
from vllm.longtail.hardware.table import Chip
from vllm.longtail.platform.compilers import expose_fetched_compiler
from vllm.longtail.platform.gcn_detection import sees_a_card

_VOLTA = "vllm.longtail.platform.volta.VoltaPlatform"
_GCN = "vllm.longtail.platform.gcn.GcnPlatform"
_UPSTREAMS_CUDA = "vllm.platforms.cuda.CudaPlatform"
_CPU_SUBCLASSES = {
    "vllm.platforms.cpu.CpuPlatform": "vllm.longtail.platform.cpu.Avx2Platform",
    "vllm.platforms.zen_cpu.ZenCpuPlatform": "vllm.longtail.platform.cpu.ZenPlatform",
}


def platform_of(chip: Chip) -> str:
    """The qualified name of the class that this chip gets, in its own wheel."""
    if chip.toolkit.is_hip:
        return _GCN
    return _VOLTA if chip.kernel_family == "volta" else _UPSTREAMS_CUDA


def choose_platform(upstreams_choice: Callable[[], str]) -> str:
    """The class's qualified name. A plugin's platform stands, except on a HIP card."""
    expose_fetched_compiler()
    if (chip := hip_wheel_chip()) and envs.VLLM_TARGET_DEVICE != "cpu":
        hide_add_ons()
        if sees_a_card(chip):
            return _GCN
    name = upstreams_choice()
    if name == _UPSTREAMS_CUDA:
        # It loads upstream's extension, which fails beside a torch for another CUDA.
        with explain_import():
            import_module("vllm.platforms.cuda")
        return _VOLTA if "volta" in wheel_kernel_families() else name
    return _CPU_SUBCLASSES.get(name, name)
