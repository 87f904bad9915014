"""Upstream's CUDA platform, held to what Volta can do."""

import os
from typing import TYPE_CHECKING

import torch

from vllm import envs
from vllm.logger import init_logger
from vllm.longtail.attention.selection import (
    failure_of_upstreams,
    reasons_against,
    volta_priorities,
)
from vllm.longtail.hardware.table import CHIPS
from vllm.longtail.platform import limits
from vllm.platforms.cuda import CudaPlatform, _BackendCandidate
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(__name__)

_LIMITS = limits.Card(
    kind="Volta",
    has_bfloat16=CHIPS["sm70"].has_bfloat16,
    other_backends=limits.NEWER_NVIDIA_BACKENDS,
)


class VoltaPlatform(CudaPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        cls._use_nccl_without_nvlink(vllm_config.parallel_config)
        _use_nccl_between_stages(vllm_config.parallel_config)
        # Kimi's code would import the CuTe DSL before it asks what the card is.
        os.environ.setdefault("VLLM_KIMI_K3_GEMM_AR", "0")
        limits.check(vllm_config, _LIMITS, cls.get_device_name)
        super().check_and_update_config(vllm_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm.longtail.attention import triton_tiles as attention
        from vllm.longtail.gated_delta import triton_tiles as gated_delta

        attention.register_tiles()
        # For linear attention that stays on Triton, such as Kimi's and OLMo's.
        gated_delta.register_tiles()

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        if failure := failure_of_upstreams(selected_backend):
            raise ValueError(f"Remove --attention-backend: {failure}.")
        config = attn_selector_config
        return super().get_attn_backend_cls(selected_backend, config, num_heads)

    @classmethod
    def get_valid_backends(
        cls,
        device_capability: DeviceCapability,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> tuple[
        list[_BackendCandidate], dict[AttentionBackendEnum, tuple[int, list[str]]]
    ]:
        valid, declined = [], {}
        config = attn_selector_config
        candidates = volta_priorities(config.use_mla, config.kv_cache_dtype)
        for priority, backend in enumerate(candidates):
            if reasons := reasons_against(backend, device_capability, config):
                declined[backend] = (priority, reasons)
            else:
                valid.append(_BackendCandidate(backend.get_class(), backend, priority))
        return valid, declined

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: object) -> type:
        from vllm.longtail.attention.latent.prefill import LatentPrefill

        return LatentPrefill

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

    @classmethod
    def _use_nccl_without_nvlink(cls, parallel: "ParallelConfig") -> None:
        """Custom all-reduce is reported to hang on V100s that share only PCIe. Upstream
        turns it off there for more than two cards, but not for two."""
        if parallel.world_size == 1 or parallel.disable_custom_all_reduce:
            return
        count = parallel.world_size_across_dp
        # Ray picks the cards later, perhaps on other machines.
        cards_are_known = not parallel.use_ray and count <= cls.device_count()
        if cards_are_known and cls.is_fully_connected(
            parallel.assigned_physical_gpu_ids
            or [cls.device_id_to_physical_device_id(i) for i in range(count)]
        ):
            return
        parallel.disable_custom_all_reduce = True
        logger.info("All-reduce uses NCCL: the cards are not known to share NVLink.")


def _use_nccl_between_stages(parallel: "ParallelConfig") -> None:
    """On NVLink upstream copies through CUDA IPC, which nobody has run on a V100."""
    if parallel.pipeline_parallel_size > 1 and envs.VLLM_PP_TRANSPORT == "auto":
        os.environ["VLLM_PP_TRANSPORT"] = "nccl"
