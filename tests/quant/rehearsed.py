"""What the tests here run on a mocked card."""

import pytest
from safetensors.torch import load_file

from tools.rehearsal import features
from tools.rehearsal.mock import interpreter
from tools.rehearsal.reference import Reference
from vllm import LLM


def answer(family, pair, arguments, feature):
    """Check the engine's answers against transformers. Return the kernels' classes."""
    probe = "tests.quant.probe.Probe"
    with interpreter.starting_up():
        llm = LLM(str(pair.quantized), worker_extension_cls=probe, **arguments)
    reference = Reference(family, pair.dequantized)
    feature(features.Engine(llm, family, pair.dequantized, reference))
    return llm.collective_rpc("kernel_classes")


def text_after_reload(engine):
    """As a trainer does: lose the weights, and load them again."""
    engine.llm.collective_rpc("erase_weights")
    engine.llm.collective_rpc("reload_weights")
    features.text(engine)


def text_after_sleep(engine):
    """At level 2, which discards the weights."""
    engine.llm.sleep(level=2)
    engine.llm.wake_up()
    engine.llm.collective_rpc("reload_weights")
    features.text(engine)


def text_with_scaled_cache(engine):
    config = engine.llm.llm_engine.vllm_config
    assert config.cache_config.cache_dtype.startswith("fp8")
    stored = load_file(f"{config.model_config.model}/model.safetensors")
    scales = [stored[n].item() for n in sorted(stored) if n.endswith(".k_scale")]
    (found,) = engine.llm.collective_rpc("key_scales")
    # Upstream holds them in the model's dtype on their way.
    assert found == pytest.approx(scales, rel=2**-8), (found, scales)
    features.text(engine)
