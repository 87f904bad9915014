"""Gemma 4, whose global layers have heads of 512, on the mocked V100."""

from copy import deepcopy

import pytest

from tests.attention.families import rehearse_gemma4
from tools.rehearsal import plan


def test_every_layer_runs_on_our_kernels(v100):
    """The last layer reads the cache of the one before."""
    kernels = plan.attention_kernels(rehearse_gemma4(v100))
    assert kernels == {"longtail::paged_attention"}


@pytest.mark.exhaustive
def test_triton_takes_the_global_layers_if_our_kernel_fails_its_check(v100):
    kernels = plan.attention_kernels(rehearse_gemma4(v100, failed=("head512",)))
    assert {"longtail::paged_attention", "kernel_unified_attention"} <= kernels


def what_upstreams_hook_changes():
    import tempfile

    from tools.rehearsal.sweep.shrink import small_config
    from vllm import EngineArgs
    from vllm.model_executor.models.config import Gemma4Config

    folder, architecture = tempfile.mkdtemp(), "Gemma4ForCausalLM"
    text = small_config(architecture)
    text.architectures = [architecture]
    text.save_pretrained(folder)
    config = EngineArgs(folder, skip_tokenizer_init=True).create_engine_config()
    before = {name: repr(each) for name, each in vars(config).items()}
    attention = deepcopy(config.attention_config)
    Gemma4Config.verify_and_update_config(config)
    forced, config.attention_config.backend = config.attention_config.backend, None
    assert config.attention_config == attention
    return forced.name, [n for n in before if before[n] != repr(getattr(config, n))]


def test_the_hook_that_is_skipped_only_forces_triton(v100):
    assert v100.run(what_upstreams_hook_changes).result == ("TRITON_ATTN", [])
