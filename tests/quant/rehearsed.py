"""What test_rehearsal.py runs on the mocked V100."""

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
