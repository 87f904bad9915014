"""Upstream's ROCm platform, held to what AMD's older chips and Hygon's can do.

tests/gcn/audit.toml lists what upstream assumes of a "gfx9" chip, and the answers.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

import torch
from packaging.version import Version

from vllm.logger import init_logger
from vllm.longtail import kernels
from vllm.longtail.attention.selection import (
    failure_of_upstreams,
    gcn_priorities,
    reasons_against,
)
from vllm.longtail.common.device import hip_wheel_chip
from vllm.longtail.common.models import has_gated_delta
from vllm.longtail.doctor.startup import explain_import
from vllm.longtail.hardware.table import CHIPS, Chip
from vllm.longtail.platform import limits
from vllm.longtail.platform.gcn_detection import amdsmi_lists_only
from vllm.platforms.interface import DeviceCapability
from vllm.platforms.rocm import RocmPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(__name__)

_EXTENSIONS = ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch")
# How the names of backends begin that need another chip, or a package that we hide.
_OTHER_BACKENDS = (
    *limits.NEWER_NVIDIA_BACKENDS,
    *("aiter", "conch", "exllama", "flydsl", "rdna", "rocm", "turboquant"),
    "ultraquant",
)
_BUFFER_OPS = "AMDGCN_USE_BUFFER_OPS"


def _chip() -> Chip:
    chip = hip_wheel_chip()
    assert chip, "selection.py chooses this platform only in a HIP wheel"
    return chip


def _trusts_amdsmi() -> bool:
    return amdsmi_lists_only(_chip())


def _properties(device_id: int) -> Any:
    return torch.cuda.get_device_properties(device_id)


def _avoid_fault_of_older_triton(config: "VllmConfig") -> None:
    """Triton 3.6, which is Hygon's, fails on a pointer chosen by an `if` as it prepares
    buffer instructions. The attention layers of Qwen3.5 have one."""
    from vllm.triton_utils import triton

    if has_gated_delta(config) and Version(triton.__version__).release < (3, 8):
        os.environ.setdefault(_BUFFER_OPS, "0")


class GcnPlatform(RocmPlatform):
    # Those that Ray copies to its workers.
    additional_env_vars = [*RocmPlatform.additional_env_vars, _BUFFER_OPS]  # noqa: RUF012
    # Empty lets all through to quant/selection.py, whose refusal names the remedy.
    supported_quantization: list[str] = []  # noqa: RUF012

    @classmethod
    def import_kernels(cls) -> None:
        """Upstream only warns when this fails, and then crashes in the first layer."""
        with explain_import():
            for extension in _EXTENSIONS:
                importlib.import_module(extension)
        kernels.load("gcn")

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        """That of the NVIDIA card with the same number formats.

        HIP reports 9.x for all these chips. Upstream compares the figure with NVIDIA's
        in some hundred places, where 9.x promises bf16, FP8 and Hopper's kernels.
        """
        return DeviceCapability(8 if _chip().has_bfloat16 else 7, 0)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        name = (
            super().get_device_name if _trusts_amdsmi() else torch.cuda.get_device_name
        )
        return name(device_id) or _chip().cards

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        if _trusts_amdsmi():
            return super().get_device_uuid(device_id)
        return str(_properties(device_id).uuid)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        if _trusts_amdsmi():
            return super().get_device_total_memory(device_id)
        return _properties(device_id).total_memory

    @classmethod
    def get_all_device_numa_nodes(cls) -> list[int] | None:
        return super().get_all_device_numa_nodes() if _trusts_amdsmi() else None

    @classmethod
    def is_fully_connected(cls, physical_device_ids: list[int]) -> bool:
        return _trusts_amdsmi() and super().is_fully_connected(physical_device_ids)

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        return False  # reported to hang on DCUs; RCCL serves instead

    @classmethod
    def supports_fp8(cls) -> bool:
        return False

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16] * _chip().has_bfloat16 + [torch.float16, torch.float32]

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Each worker calls this once it has its card, so the card is checked here. On
        another chip, upstream's launches would fail without a word."""
        card = _properties(torch.cuda.current_device())
        found = card.gcnArchName.partition(":")[0]
        if found != _chip().name:
            fix = f"Install the {found} wheel, or" if found in CHIPS else "Please"
            raise RuntimeError(
                f"This wheel is for {_chip().name}, and the card ({card.name}) is "
                f"{found}. {fix} choose cards with HIP_VISIBLE_DEVICES."
            )
        super().check_if_supports_dtype(dtype)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        """Upstream's turns on its Triton kernels for AWQ, and says so."""

    @classmethod
    def verify_model_arch(cls, model_arch: str) -> None:
        from vllm.model_executor.models.registry import ModelRegistry

        super().verify_model_arch(model_arch)
        module = getattr(ModelRegistry.models.get(model_arch), "module_name", "")
        # These have code for each vendor. Qwen3.5's is rehearsed.
        if module.startswith("vllm.models.") and module != "vllm.models.qwen3_5":
            logger.warning_once(
                "Upstream's AMD code for %s is written for an MI300, and is untried on "
                "%s. If it starts, check its answers with `vllm verify`.",
                model_arch,
                _chip().name,
            )

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        chip = _chip()
        card = limits.Card(
            kind=chip.name,
            has_bfloat16=chip.has_bfloat16,
            other_backends=_OTHER_BACKENDS,
        )
        limits.check(vllm_config, card, cls.get_device_name)
        if vllm_config.model_config is not None:
            _avoid_fault_of_older_triton(vllm_config)
        super().check_and_update_config(vllm_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm.longtail.attention.triton_tiles import register_tiles

        register_tiles()

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        chip, config = _chip(), attn_selector_config
        candidates = gcn_priorities(chip, config.use_mla, config.kv_cache_dtype)
        allowed = (AttentionBackendEnum.CUSTOM, *candidates)
        if selected_backend and selected_backend not in allowed:
            names = " or ".join(backend.name for backend in candidates)
            raise ValueError(
                f"--attention-backend {selected_backend.name} cannot run on {chip.name}"
                f" with --kv-cache-dtype {config.kv_cache_dtype or 'auto'}. Pass "
                f"{names}, or remove the flag."
            )
        declined = []
        for backend in [selected_backend] if selected_backend else candidates:
            reasons = reasons_against(backend, cls.get_device_capability(), config)
            if not reasons:
                return backend.get_path()
            declined.append(f"{backend.name}: {'; '.join(reasons)}")
        title = f"No attention backend can run this model on {chip.name}."
        if selected_backend:
            title = "--attention-backend names a backend that cannot run this model."
        raise ValueError("\n  ".join([title, *declined]))

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: object) -> type:
        from vllm.longtail.attention.latent.prefill import LatentPrefill

        return LatentPrefill

    @classmethod
    def get_supported_vit_attn_backends(cls) -> list[AttentionBackendEnum]:
        names = ("GCN", "TRITON_ATTN", "TORCH_SDPA")
        return [AttentionBackendEnum[name] for name in names]

    @classmethod
    def get_vit_attn_backend(
        cls,
        head_size: int,
        dtype: torch.dtype,
        backend: AttentionBackendEnum | None = None,
    ) -> AttentionBackendEnum:
        from vllm.longtail.attention.encoder import our_backend

        # SDPA is last: without flash-attn it may hold every pair of an image's patches.
        fallback = AttentionBackendEnum.TRITON_ATTN
        if failure_of_upstreams(fallback):
            fallback = AttentionBackendEnum.TORCH_SDPA
        choice = our_backend(head_size, dtype, backend) or backend or fallback
        return super().get_vit_attn_backend(head_size, dtype, choice)
