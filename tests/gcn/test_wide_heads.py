"""Gemma 4's heads of 512, and latent attention, on the mocked MI50 and K100-AI."""

from dataclasses import replace

import pytest
import torch

from tests.attention.families import (
    DEEPSEEK_V3,
    EAGER,
    GLM_FLASH,
    LONG_STEPS,
    OURS,
    TRITONS,
    check_twins,
    latent_kernels,
    rehearse,
    rehearse_gemma4,
)
from tools.rehearsal import plan

exhaustive = pytest.mark.exhaustive
IN_GRAPHS = plan.UNCOMPILED | LONG_STEPS


@exhaustive
def test_mi50_runs_every_layer_of_gemma4_on_our_kernels(mi50):
    kernels = plan.attention_kernels(rehearse_gemma4(mi50))
    assert kernels == {"longtail::paged_attention"}


def test_mi50_has_room_for_tritons_heads_of_512(mi50):
    kernels = plan.attention_kernels(rehearse_gemma4(mi50, failed=("head",)))
    assert "longtail::paged_attention" not in kernels


@exhaustive
def test_k100_ai_runs_gemma4_on_triton(k100_ai):
    assert "kernel_unified_attention" in rehearse_gemma4(k100_ai).names("launch")


@exhaustive
@pytest.mark.parametrize(
    ("failed", "kernels"), [((), OURS), (("latent", "head"), TRITONS)]
)
def test_mi50_latent_attention(mi50, failed, kernels):
    record = rehearse(mi50, GLM_FLASH, "long_turns", failed=failed, **IN_GRAPHS)
    assert latent_kernels(record) == kernels


@pytest.mark.parametrize(
    ("family", "feature", "flags"),
    [
        (DEEPSEEK_V3, "prefix_caching", EAGER),
        pytest.param(GLM_FLASH, "long_turns", IN_GRAPHS, marks=exhaustive),
    ],
)
def test_k100_ai_latent_attention_in_bf16(k100_ai, family, feature, flags):
    family = replace(family, tolerance=2 * family.tolerance)
    assert latent_kernels(rehearse(k100_ai, family, feature, **flags)) == TRITONS


@exhaustive
def test_k100_ai_takes_our_kernel_for_an_fp8_latent_cache(k100_ai):
    family = replace(DEEPSEEK_V3, tolerance=0.2)
    record = rehearse(k100_ai, family, "text", **EAGER, kv_cache_dtype="fp8")
    assert latent_kernels(record) == {"longtail::latent_attention"}


@exhaustive
def test_the_twins_pass_their_check_in_bf16(k100_ai):
    record = k100_ai.run(check_twins, torch.bfloat16, (), (256, 64, 128, 128))
    assert (record.problems, list(record.result.values())) == ([], [None])
