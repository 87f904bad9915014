"""The cpu wheel's defaults, and its one AVX2 build of upstream's kernels."""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_REQUIRED_FEATURES = ("avx2", "f16c", "fma3")


def apply_defaults(config: "VllmConfig") -> None:
    """Compile only when asked to: on a few cores it takes minutes."""
    from vllm.config import CompilationMode
    from vllm.config.utils import is_runtime_default
    from vllm.config.vllm import OptimizationLevel

    compilation = config.compilation_config
    is_asked = config.optimization_level > OptimizationLevel.O2
    if is_runtime_default(compilation.mode) and not is_asked:
        compilation.mode = CompilationMode.NONE
        config.kernel_config.enable_jit_warmup = False


def import_kernels() -> None:
    """Upstream only warns when this fails, and then crashes in the first request."""
    require_features(torch.cpu.get_capabilities())
    try:
        importlib.import_module("vllm._C")
    except ImportError as error:
        raise RuntimeError(
            f"vLLM's CPU kernels do not load with torch {torch.__version__}: {error}. "
            "They need the cpu wheel, and the torch release that it requires: "
            "`pip check` names it."
        ) from error


def require_features(capabilities: Mapping[str, object]) -> None:
    missing = [name for name in _REQUIRED_FEATURES if not capabilities.get(name)]
    if missing:
        raise RuntimeError(
            f"This processor lacks {', '.join(missing).upper()}, which the cpu wheel's "
            "kernels need. In a virtual machine, pass the host's CPU type through; "
            "otherwise use a processor with AVX2."
        )
