"""Latent attention on the mocked V100, with no flag or variable to choose it."""

from dataclasses import replace

import pytest
import torch

from tests.attention.families import (
    DEEPSEEK_V2_LITE,
    DEEPSEEK_V3,
    EAGER,
    GLM_FLASH,
    LONG_STEPS,
    OURS,
    TRITONS,
    check_twins,
    latent_kernels,
    rehearse,
)
from tests.quant.recipes import AWQ, FP8, packed
from tools.rehearsal import plan

exhaustive = pytest.mark.exhaustive
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 2}
MTP = {"method": "mtp", "num_speculative_tokens": 2}


def test_prompts_decodes_and_drafts_in_graphs(v100):
    flags = plan.UNCOMPILED | LONG_STEPS | {"speculative_config": NGRAM}
    features = "long_turns", "speculation"
    record = rehearse(v100, DEEPSEEK_V3, *features, **flags)
    assert latent_kernels(record) == OURS
    assert "replayed" in record.names("graph")
    assert "_C_cache_ops::gather_and_maybe_dequant_cache" in record.names("op")


@exhaustive
def test_compiled_with_every_default(v100):
    features = "text", "many_requests", "chunked_prefill", "prefix_caching"
    record = rehearse(v100, DEEPSEEK_V2_LITE, *features)
    assert latent_kernels(record) == {"longtail::latent_attention"}
    assert "replayed" in record.names("graph")


@exhaustive
def test_mtp_drafts_in_graphs(v100):
    family = replace(
        DEEPSEEK_V3, config=DEEPSEEK_V3.config | {"first_k_dense_replace": 3}
    )
    rehearse(v100, family, "speculation", **plan.UNCOMPILED, speculative_config=MTP)


@exhaustive
def test_glm_on_two_cards(v100):
    flags = EAGER | LONG_STEPS | {"tensor_parallel_size": 2}
    assert latent_kernels(rehearse(v100, GLM_FLASH, "long_turns", **flags)) == OURS


@exhaustive
@pytest.mark.parametrize("recipe", [AWQ(128), FP8("block"), packed(8)], ids=str)
def test_quantized_kv_b_proj(v100, recipe):
    rehearse(v100, DEEPSEEK_V3, "long_turns", recipe=recipe, **EAGER, **LONG_STEPS)


@exhaustive
def test_an_fp8_cache_is_never_expanded(v100):
    family = replace(DEEPSEEK_V3, tolerance=0.2)  # three bits of mantissa
    flags = EAGER | LONG_STEPS | {"kv_cache_dtype": "fp8"}
    record = rehearse(v100, family, "long_turns", **flags)
    assert latent_kernels(record) == {"longtail::latent_attention"}


@pytest.mark.parametrize(
    ("failed", "expected"),
    [
        (("latent", "head256"), TRITONS),
        pytest.param(
            ("head256",),
            {"longtail::latent_attention", "latent_prefill_kernel"},
            marks=exhaustive,
        ),
        pytest.param(
            ("head256", "triton"), {"longtail::latent_attention"}, marks=exhaustive
        ),
    ],
)
def test_what_serves_when_kernels_fail_their_check(v100, failed, expected):
    # Triton's backend expands the cache for every prompt, so a short one will do.
    feature = "prefix_caching" if "latent" in failed else "long_turns"
    record = rehearse(v100, DEEPSEEK_V3, feature, failed=failed, **EAGER, **LONG_STEPS)
    assert latent_kernels(record) == expected


@exhaustive
def test_the_twins_pass_their_check(v100):
    record = v100.run(check_twins, torch.half, (512,), (512, 64, 192, 128))
    assert (record.problems, list(record.result.values())) == ([], [None, None])
