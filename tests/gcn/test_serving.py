"""All of SmolLM2 through the GCN kernels, on the host executor with 64 lanes."""

import pytest
from transformers import AutoTokenizer

from tests.quant import engines
from tests.quant.checkpoints import write_quantized
from tests.quant.engines import NEW_TOKENS
from tests.quant.recipes import AWQ
from tests.quant.test_serving import TOLERANCE, save_smollm2
from tests.support.servers import SMALL_CHAT_MODEL, serve

pytestmark = pytest.mark.engine

LAYERS, MATRICES = 30, 4
PROBE = "tests.gcn.probe.Probe"
STORY = (
    "The lighthouse keeper climbed the stairs every evening, lit the great lamp, and "
    "wrote the weather in his book. One night a storm came from the"
)


def test_served_in_fp16():
    """The prompt has too many rows for few_row_matmul, and each later step has one."""
    prompt = AutoTokenizer.from_pretrained(SMALL_CHAT_MODEL)(STORY).input_ids
    with serve(
        SMALL_CHAT_MODEL,
        *("--attention-backend=GCN", "--linear-backend=gcn", "--dtype=float16"),
        *("--max-model-len=48", "--max-num-batched-tokens=48", "--max-num-seqs=1"),
        *("--enforce-eager", f"--worker-extension-cls={PROBE}"),
        env={"VLLM_SERVER_DEV_MODE": "1"},
    ) as server:
        server.call_workers("take_launch_counts")
        tokens, logprobs = engines.complete(server, prompt)
        (counts,) = server.call_workers("take_launch_counts")
    engines.assert_agrees(SMALL_CHAT_MODEL, prompt, tokens, logprobs, TOLERANCE)
    assert counts["prefill_attention"] == LAYERS
    assert counts["write_kv_cache"] == LAYERS * NEW_TOKENS
    assert counts["decode_attention"] >= LAYERS * (NEW_TOKENS - 1)
    assert counts["few_row_matmul"] == LAYERS * MATRICES * (NEW_TOKENS - 1)


@pytest.mark.exhaustive
def test_in_4_bits(tmp_path):
    pair = write_quantized(save_smollm2(tmp_path / "source"), AWQ(64), tmp_path)
    prompt = AutoTokenizer.from_pretrained(SMALL_CHAT_MODEL)("Paris is in").input_ids
    answer = engines.generate(
        pair.quantized,
        prompt,
        linear_backend="gcn",
        moe_backend="auto",
        attention_backend="GCN",
        worker_extension_cls=PROBE,
        max_num_batched_tokens=4,
    )
    reported = answer.tokens, answer.logprobs
    engines.assert_agrees(pair.dequantized, prompt, *reported, TOLERANCE)
    assert answer.launches["weight_only_matmul"] == LAYERS * MATRICES * NEW_TOKENS
    assert answer.launches["write_kv_cache"] == LAYERS * NEW_TOKENS
