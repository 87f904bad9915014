"""Where the platforms' choice of an attention backend reaches ours."""

from typing import TYPE_CHECKING, Any

import torch

from vllm import envs
from vllm.longtail.common.device import (
    chip_kernel_family,
    current_chip,
    wheel_kernel_families,
)
from vllm.longtail.hardware.table import Chip
from vllm.longtail.kernels import choices
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

_BY_KERNEL_FAMILY = {
    "volta": AttentionBackendEnum.VOLTA,
    "gcn": AttentionBackendEnum.GCN,
}
OUR_BACKENDS = tuple(_BY_KERNEL_FAMILY.values())

_V100 = DeviceCapability(7, 0)


def default_backend() -> AttentionBackendEnum | None:
    """The backend of ours that this card takes unasked, if any."""
    chip = current_chip()
    if chip is None or chip.kernel_family is None or chip.triton_uses_matrix_cores:
        return None
    return _BY_KERNEL_FAMILY[chip.kernel_family]


def takes_float16_cache(config: "VllmConfig") -> bool:
    """Whether the model is in fp32 and goes to our kernels, which cast to fp16."""
    model = config.model_config
    if model.dtype != torch.float32:
        return False
    backend = config.attention_config.backend
    if backend is not None or (default := default_backend()) is None:
        return backend in OUR_BACKENDS
    kernels = default.get_class()
    return (
        kernels.supports_head_size(model.get_head_size())
        and kernels.supports_block_size(config.cache_config.block_size)
        and not envs.VLLM_BATCH_INVARIANT
    )


def only_forces_triton(model_hook: Any) -> bool:
    """Whether this is upstream's hook for Gemma 4, on a card whose platform can choose
    a backend for each head size. Hooks that build on it need Triton for other ends."""
    from vllm.model_executor.models.config import Gemma4Config

    is_gemmas = (
        model_hook.verify_and_update_config is Gemma4Config.verify_and_update_config
    )
    return is_gemmas and chip_kernel_family() in wheel_kernel_families()


def gcn_priorities(
    chip: Chip, use_mla: bool, kv_cache_dtype: str | None
) -> list[AttentionBackendEnum]:
    """The candidates on an AMD or Hygon chip, best first. Only Triton's kernel reaches
    the matrix cores."""
    ours, triton = AttentionBackendEnum.GCN, AttentionBackendEnum.TRITON_ATTN
    if use_mla:
        ours, triton = AttentionBackendEnum.GCN_MLA, AttentionBackendEnum.TRITON_MLA
    if str(kv_cache_dtype).startswith("fp8"):
        return [ours]  # Triton's would multiply in FP8
    return [triton, ours] if chip.triton_uses_matrix_cores else [ours, triton]


def volta_priorities(
    use_mla: bool, kv_cache_dtype: str | None
) -> list[AttentionBackendEnum]:
    """The candidates on Volta, best first. None imports FlashInfer or flash-attn."""
    ours, *others = (
        ("VOLTA_MLA", "TRITON_MLA")
        if use_mla
        else ("VOLTA", "TRITON_ATTN", "FLEX_ATTENTION")
    )
    if str(kv_cache_dtype).startswith("fp8"):
        others = []  # Triton's would multiply in FP8
    return [AttentionBackendEnum[name] for name in (ours, *others)]


def failure_of_upstreams(backend: AttentionBackendEnum | None) -> str | None:
    """What the card's check holds against a backend of upstream's. FlexAttention is not
    checked, and has the same compiler as Triton's."""
    if backend == AttentionBackendEnum.TRITON_MLA:
        return choices.failure_in(choices.TRITON_LATENT)
    is_triton = backend in (
        AttentionBackendEnum.TRITON_ATTN,
        AttentionBackendEnum.FLEX_ATTENTION,
    )
    return choices.failure_in(choices.TRITON_ATTENTION) if is_triton else None


def reasons_against(
    backend: AttentionBackendEnum,
    capability: DeviceCapability,
    config: "AttentionSelectorConfig",
) -> list[str]:
    if failure := failure_of_upstreams(backend):
        return [failure]
    return backend.get_class().validate_configuration(
        device_capability=capability, **config._asdict()
    )


def on_host_executor(
    backend: AttentionBackendEnum, config: "AttentionSelectorConfig"
) -> str:
    """Return our backend's path for the cpu wheel, or raise if it cannot serve."""
    if reasons := reasons_against(backend, _V100, config):
        raise ValueError(
            f"--attention-backend {backend.name} cannot run this model: "
            f"{'; '.join(reasons)}. It needs --dtype float16, a head size that is a "
            "multiple of 8 up to 512, and a --block-size that is a multiple of 16. Or "
            "remove the flag."
        )
    return backend.get_path()
