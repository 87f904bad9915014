"""Upstream's CPU platform, held to the cpu wheel's one AVX2 build of its kernels."""

import importlib
from typing import TYPE_CHECKING

import torch

from vllm.longtail.attention.selection import OUR_BACKENDS, on_host_executor
from vllm.longtail.platform.cpu_threads import share_numa_nodes
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.zen_cpu import ZenCpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

_REQUIRED_FEATURES = ("avx2", "f16c", "fma3")

register_backend(
    AttentionBackendEnum.CPU_ATTN,
    "vllm.longtail.platform.cpu_attention.Avx2AttentionBackend",
)


class Avx2Platform(CpuPlatform):
    simple_compile_backend = "eager"  # for the sampler's helpers
    # Ray's executor places a worker only on an accelerator. `ray start --num-gpus N`
    # needs no card, so here it says how many workers a node takes.
    ray_device_key = "GPU"

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def import_kernels(cls) -> None:
        """Upstream only warns when this fails, and then crashes at a request."""
        _require_features()
        try:
            importlib.import_module("vllm._C")
        except ImportError as error:
            raise RuntimeError(
                f"vLLM's CPU kernels do not load with torch {torch.__version__}: "
                f"{error}. They need the cpu wheel, and the torch release that it "
                "requires: `pip check` names it."
            ) from error

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        """Compile only when asked to: on a few cores it takes minutes."""
        from vllm.config import CompilationMode
        from vllm.config.utils import is_runtime_default
        from vllm.config.vllm import OptimizationLevel

        if vllm_config.model_config is None:
            return
        compilation = vllm_config.compilation_config
        is_asked = vllm_config.optimization_level > OptimizationLevel.O2
        if is_runtime_default(compilation.mode) and not is_asked:
            compilation.mode = CompilationMode.NONE
            vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        share_numa_nodes(vllm_config.parallel_config)
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        config = attn_selector_config
        if selected_backend in OUR_BACKENDS:
            return on_host_executor(selected_backend, config)
        return super().get_attn_backend_cls(selected_backend, config, num_heads)

    @classmethod
    def get_vit_attn_backend(
        cls,
        head_size: int,
        dtype: torch.dtype,
        backend: AttentionBackendEnum | None = None,
    ) -> AttentionBackendEnum:
        from vllm.longtail.attention.encoder import our_backend

        ours = our_backend(head_size, dtype, backend)
        return ours or super().get_vit_attn_backend(head_size, dtype, backend)


class ZenPlatform(Avx2Platform, ZenCpuPlatform):
    """Upstream takes its Zen platform where zentorch is installed."""


def _require_features() -> None:
    capabilities = torch.cpu.get_capabilities()
    missing = [name for name in _REQUIRED_FEATURES if not capabilities.get(name)]
    if missing:
        raise RuntimeError(
            f"This processor lacks {', '.join(missing).upper()}, which the cpu wheel's "
            "kernels need. In a virtual machine, pass the host's CPU type through; "
            "otherwise use a processor with AVX2."
        )
