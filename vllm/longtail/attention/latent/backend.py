"""What the latent backends can do. Selection takes TRITON_MLA for the rest."""

from typing import ClassVar

import torch

from vllm.longtail.attention.backend import (
    GcnAttentionBackend,
    KernelAttentionBackend,
    VoltaAttentionBackend,
)
from vllm.longtail.attention.impl import FLOAT8_CACHES
from vllm.longtail.attention.latent.impl import LatentImpl
from vllm.longtail.attention.latent.metadata import LatentMetadataBuilder
from vllm.longtail.kernels import attention
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.platforms.interface import DeviceCapability


class LatentBackend(MLACommonBackend):
    # The backend of ordinary attention in the same kernel family.
    ordinary: ClassVar[type[KernelAttentionBackend]]
    # Upstream's latent layers take any 8-bit cache for E4M3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *("auto", "float16", "fp8", "fp8_e4m3")
    ]

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentMetadataBuilder]:
        return LatentMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[object]:
        return KernelAttentionBackend.get_supported_kernel_block_sizes()

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return cls.ordinary.supports_compute_capability(capability)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: object
    ) -> str | None:
        failure = attention.latent_failure(kv_cache_dtype in FLOAT8_CACHES)
        return cls.ordinary.reason_against(dtype, kv_cache_dtype, failure)


class VoltaLatentBackend(LatentBackend):
    ordinary = VoltaAttentionBackend

    @staticmethod
    def get_name() -> str:
        return "VOLTA_MLA"


class GcnLatentBackend(LatentBackend):
    ordinary = GcnAttentionBackend

    @staticmethod
    def get_name() -> str:
        return "GCN_MLA"
