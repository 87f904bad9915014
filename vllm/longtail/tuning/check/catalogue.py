"""Which kernels are checked."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from vllm.longtail.kernels.packing import FORMATS
from vllm.longtail.tuning.check import (
    attention_cases,
    gated_delta_cases,
    matmul_cases,
    upstream_cases,
)
from vllm.longtail.tuning.check.case import Kernel


@dataclass(frozen=True)
class Needs:
    """What a model asks of upstream's Triton kernels."""

    dtype: torch.dtype
    head_sizes: tuple[int, ...]  # of its ordinary attention
    has_experts: bool
    has_gated_delta: bool = False
    latent: upstream_cases.LatentSizes | None = None


def ours() -> list[Kernel]:
    """Every variant of the loaded library, and its twins."""
    return [
        *attention_cases.kernels(),
        *gated_delta_cases.kernels(),
        *matmuls(FORMATS, for_experts=False),
        *matmuls(FORMATS, for_experts=True),
    ]


def matmuls(formats: Iterable[str], for_experts: bool) -> list[Kernel]:
    return [k for each in formats for k in matmul_cases.kernels(each, for_experts)]


def for_card(needs: Needs) -> list[Kernel]:
    kernels = [*upstream_cases.on_hip(), *ours()] if torch.version.hip else ours()
    for head_size in needs.head_sizes:
        kernels.append(upstream_cases.triton_attention(head_size, needs.dtype))
    if needs.latent:
        kernels.append(upstream_cases.triton_latent(needs.latent, needs.dtype))
    if needs.has_experts:
        kernels.append(upstream_cases.triton_experts(needs.dtype))
    if needs.has_gated_delta:
        kernels += gated_delta_cases.twins()
    return kernels
