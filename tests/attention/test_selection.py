"""Upstream's own selection, on the cpu wheel. The CUDA side is in tests/sm70."""

import pytest
import torch

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.attention.selector import AttentionSelectorConfig

SUPPORTED = AttentionSelectorConfig(128, torch.float16, "auto", None)


def test_the_cpu_runs_volta_only_when_asked():
    choose = current_platform.get_attn_backend_cls
    assert choose(None, SUPPORTED) == Backend.CPU_ATTN.get_path()
    assert choose(Backend.VOLTA, SUPPORTED) == Backend.VOLTA.get_path()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": torch.bfloat16}, "dtype not supported"),
        ({"dtype": torch.float32}, "float32 needs --kv-cache-dtype float16"),
        ({"head_size": 520}, "head_size not supported"),
        ({"head_size": 100}, "head_size not supported"),
        ({"block_size": 24}, "block_size not supported"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"use_mla": True}, "MLA not supported"),
        ({"use_batch_invariant": True}, "batch invariance not supported"),
    ],
)
def test_what_volta_cannot_run_is_an_error_not_a_fallback(change, reason):
    with pytest.raises(ValueError, match=f"--attention-backend VOLTA .*{reason}"):
        current_platform.get_attn_backend_cls(
            Backend.VOLTA, SUPPORTED._replace(**change)
        )
