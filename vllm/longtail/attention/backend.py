"""What the backends can do. Upstream's selection passes them over for the rest."""

from typing import ClassVar

import torch

from vllm.longtail.attention.impl import (
    FLOAT8_CACHES,
    GcnAttentionImpl,
    VoltaAttentionImpl,
)
from vllm.longtail.attention.metadata import KernelMetadataBuilder
from vllm.longtail.common.device import wheel_kernel_families
from vllm.longtail.kernels import attention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

_BLOCK_SIZE_STEP = 16


class KernelAttentionBackend(AttentionBackend):
    """What our kernels can do in every kernel family."""

    # Why a wheel without that family cannot serve.
    missing_kernels: ClassVar[str]
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", *FLOAT8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_builder_cls() -> type[KernelMetadataBuilder]:
        return KernelMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[object]:
        return [MultipleOf(_BLOCK_SIZE_STEP)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(attention.HEAD_SIZES)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return attention.takes_sizes(head_size, head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: object
    ) -> str | None:
        failure = attention.failure(head_size, kv_cache_dtype in FLOAT8_CACHES)
        return cls.reason_against(dtype, kv_cache_dtype, failure)

    @classmethod
    def reason_against(
        cls, dtype: torch.dtype, kv_cache_dtype: str | None, failure: str | None
    ) -> str | None:
        """`failure` is what the card's check holds against the kernels."""
        if cls.get_impl_cls().kernel_family not in wheel_kernel_families():
            return cls.missing_kernels
        # The kernels compute in fp16. Only a narrow cache says that this is wanted.
        if dtype == torch.float32 and kv_cache_dtype in (None, "auto"):
            return "float32 needs --kv-cache-dtype float16"
        if dtype == torch.bfloat16 and kv_cache_dtype not in FLOAT8_CACHES:
            return "it computes in float16, so pass --dtype float16"
        if failure and kv_cache_dtype in FLOAT8_CACHES:
            return f"{failure}. Triton's attention needs --kv-cache-dtype auto"
        return failure


class VoltaAttentionBackend(KernelAttentionBackend):
    missing_kernels = "this wheel has no Volta kernels; install the sm70 wheel"

    @staticmethod
    def get_name() -> str:
        return "VOLTA"

    @staticmethod
    def get_impl_cls() -> type[VoltaAttentionImpl]:
        return VoltaAttentionImpl

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        # Later cards only emulate mma.m8n8k4, and have better backends.
        return capability.major == 7 and capability.minor < 5


class GcnAttentionBackend(KernelAttentionBackend):
    missing_kernels = "this wheel has no GCN kernels, which are for AMD and Hygon cards"
    supported_dtypes: ClassVar[list[torch.dtype]] = [
        *KernelAttentionBackend.supported_dtypes,
        torch.bfloat16,
    ]

    @staticmethod
    def get_name() -> str:
        return "GCN"

    @staticmethod
    def get_impl_cls() -> type[GcnAttentionImpl]:
        return GcnAttentionImpl
