"""Real engines on our kernels, against transformers on the dequantized weights."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.quant import engines
from tests.quant.checkpoints import write_quantized
from tests.quant.engines import NEW_TOKENS
from tests.quant.recipes import AWQ, FP8, GPTQ, Mixed, compressed_fp8, packed
from tests.support.servers import SMALL_CHAT_MODEL, serve

pytestmark = pytest.mark.engine

LAYERS = 2
TOLERANCE = 0.03
# Nine tokens, so that the prompt and the steps after it take different kernels.
PROMPT = [504, 3575, 282, 4649, 314, 7042, 28, 284, 260]

# 576 inputs end in the middle of a group or block of 128. Only GPTQ's and FP8's own
# writers allow that.
RECIPES = {
    "awq": AWQ(32),
    "gptq-4-bit": GPTQ(4, 128),
    "gptq-v1-zero-points": Mixed(GPTQ(8, -1, False), GPTQ(4, 128, False)),
    "gptq-v2-zero-points": GPTQ(8, 64, False, "gptq_v2"),
    "w4a16": Mixed(packed(4, 128), packed(4, 32, symmetric=False)),
    "w8a16": Mixed(packed(8, 128, symmetric=False), packed(8)),
    "compressed-fp8": Mixed(compressed_fp8("block"), compressed_fp8("channel")),
    "fp8-per-tensor": FP8("tensor", "static"),
    "fp8-blocks": FP8("block"),
}
EXPERT_RECIPES = {
    "fp16": None,
    "awq": AWQ(64),
    "gptq": GPTQ(4, 128, symmetric=False),
    "w4a16": packed(4, 32),
    "fp8": FP8("tensor"),
}


def cases(recipes, *distinct):
    """test_linear.py and test_experts.py take each format through the layers."""
    return [
        pytest.param(name, marks=() if name in distinct else pytest.mark.exhaustive)
        for name in recipes
    ]


def save_smollm2(folder, **changes):
    model = AutoModelForCausalLM.from_pretrained(SMALL_CHAT_MODEL, **changes)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def first_layers(tmp_path_factory):
    return save_smollm2(tmp_path_factory.mktemp("cut"), num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def random_experts(tmp_path_factory):
    """Qwen2-MoE, which has a shared expert too."""
    config = AutoConfig.for_model(
        "qwen2_moe",
        vocab_size=8192,
        hidden_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=192,
        shared_expert_intermediate_size=128,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("experts")
    AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
    return folder


def run(source, recipe, folder, **arguments):
    pair = write_quantized(source, recipe, folder)
    answer = engines.generate(pair.quantized, PROMPT, **arguments)
    reported = PROMPT, answer.tokens, answer.logprobs, TOLERANCE
    engines.assert_agrees(pair.dequantized, *reported)
    return answer, reported


def test_all_of_smollm2_is_served_in_4_bits(tmp_path):
    source = save_smollm2(tmp_path / "source")
    tokenizer = AutoTokenizer.from_pretrained(SMALL_CHAT_MODEL)
    tokenizer.save_pretrained(source)
    pair = write_quantized(source, AWQ(64), tmp_path)
    prompt = tokenizer("The capital of France is").input_ids
    with serve(
        pair.quantized,
        *("--linear-backend=volta", "--attention-backend=VOLTA", "--dtype=float16"),
        *("--max-model-len=16", "--max-num-batched-tokens=8", "--max-num-seqs=1"),
        *("--enforce-eager", "--worker-extension-cls=tests.quant.probe.Probe"),
        env={"VLLM_SERVER_DEV_MODE": "1"},
    ) as server:
        server.call_workers("take_launch_counts")
        tokens, logprobs = engines.complete(server, prompt)
        assert server.call_workers("take_launch_counts") == [[30 * 4 * NEW_TOKENS, 0]]
    engines.assert_agrees(pair.dequantized, prompt, tokens, logprobs, TOLERANCE)


@pytest.mark.parametrize("name", cases(RECIPES, "gptq-4-bit", "w4a16", "fp8-blocks"))
def test_each_format_agrees_with_its_dequantized_self(first_layers, name, tmp_path):
    answer, reported = run(first_layers, RECIPES[name], tmp_path)
    assert answer.kernels == {"WeightOnlyKernel": 4 * LAYERS}
    assert answer.launches == [4 * LAYERS * NEW_TOKENS, 0]
    if "4" in name or name == "awq":
        # The comparison is fine enough to tell 4-bit weights from the originals.
        with pytest.raises(AssertionError):
            engines.assert_agrees(first_layers, *reported)


@pytest.mark.parametrize("name", cases(EXPERT_RECIPES, "awq"))
def test_experts_agree_with_their_dequantized_selves(random_experts, name, tmp_path):
    answer, _ = run(random_experts, EXPERT_RECIPES[name], tmp_path)
    linear = 0 if name == "fp16" else 4 * LAYERS
    assert answer.kernels["GroupedExperts"] == LAYERS
    assert answer.launches == [linear * NEW_TOKENS, 2 * LAYERS * NEW_TOKENS]
