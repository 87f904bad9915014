"""Real engines, served through our kernels on the host executor."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from tests.support.models import save_tiny_qwen3
from tests.support.servers import SMALL_CHAT_MODEL

pytestmark = pytest.mark.engine

CHUNK, BLOCK, NEW_TOKENS = 48, 16, 12
STORY = (
    "The lighthouse keeper climbed the stairs every evening, lit the great lamp, and "
    "wrote the weather in his book. One night a storm came from the west, and a small "
    "boat with a torn sail drifted towards the rocks below the tower. "
)
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    STORY + "He ran down to the shore and",
    STORY * 2 + "In the morning the keeper",
]
ENGINE = (
    f"--max-num-batched-tokens={CHUNK}",
    f"--block-size={BLOCK}",
    "--max-num-seqs=4",
    "--max-model-len=256",
    "--enable-chunked-prefill",
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
)


def complete(server, prompts):
    """Returns the response, and each prompt's tokens and log-probabilities."""
    response = server.client.completions.create(
        model=server.model,
        prompt=prompts,
        max_tokens=NEW_TOKENS,
        temperature=0,
        logprobs=0,
        extra_body={
            "return_token_ids": True,
            "ignore_eos": True,
            "return_tokens_as_token_ids": True,
        },
    )
    return response, [
        (c.token_ids, c.logprobs.token_logprobs) for c in response.choices
    ]


@torch.no_grad()
def assert_matches(reference, prompt, completion, tolerance):
    """Each token is transformers' greedy choice in fp32, with its log-probability."""
    tokens, logprobs = completion
    assert len(tokens) == NEW_TOKENS
    logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    best = logits.log_softmax(dim=-1).max(dim=-1)
    assert tokens == best.indices.tolist()
    assert logprobs == pytest.approx(best.values.tolist(), abs=tolerance)


def test_smollm2_matches_transformers(serve_through_volta):
    prompts = AutoTokenizer.from_pretrained(SMALL_CHAT_MODEL)(PROMPTS).input_ids
    assert len(prompts[-1]) > 2 * CHUNK
    with serve_through_volta(SMALL_CHAT_MODEL, *ENGINE) as (server, launches):
        _, batched = complete(server, prompts)
        counts = launches()
        response, [from_cache] = complete(server, prompts[-1:])

    reference = AutoModelForCausalLM.from_pretrained(
        SMALL_CHAT_MODEL, dtype=torch.float32
    )
    for prompt, completion in zip(
        [*prompts, prompts[-1]], [*batched, from_cache], strict=True
    ):
        assert_matches(reference, prompt, completion, tolerance=0.04)

    cached = response.usage.prompt_tokens_details.cached_tokens
    assert cached == (len(prompts[-1]) - 1) // BLOCK * BLOCK
    layers = reference.config.num_hidden_layers
    assert counts["prefill_attention"] >= 3 * layers
    assert counts["write_kv_cache"] >= NEW_TOKENS * layers
    assert counts["decode_attention"] >= (NEW_TOKENS - 1) * layers
    assert counts["decode_merge_splits"] > 0


@pytest.fixture
def qwen3(tmp_path):
    """Upstream's own model code, with a window and MinerU's group size of seven."""
    reference = save_tiny_qwen3(
        tmp_path,
        num_attention_heads=14,
        head_dim=128,
        use_sliding_window=True,
        sliding_window=24,
        max_window_layers=0,
    )
    random = torch.Generator().manual_seed(0)
    prompts = [
        torch.randint(256, [n], generator=random).tolist() for n in (1, 7, 60, 110)
    ]
    return tmp_path, reference, prompts


def test_qwen3_with_a_sliding_window(serve_through_volta, qwen3):
    folder, reference, prompts = qwen3
    with serve_through_volta(folder, *ENGINE, "--skip-tokenizer-init") as (
        server,
        launches,
    ):
        _, completions = complete(server, prompts)
        assert all(launches().values())
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_matches(reference, prompt, completion, tolerance=0.01)


class Float8Cache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        rounded = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
        return super().update(*rounded, *args, **kwargs)


@torch.no_grad()
def test_an_fp8_cache_gives_what_rounding_keys_and_values_gives(
    serve_through_volta, qwen3
):
    folder, reference, prompts = qwen3
    flags = (*ENGINE, "--skip-tokenizer-init", "--kv-cache-dtype=fp8")
    with serve_through_volta(folder, *flags) as (server, launches):
        _, completions = complete(server, prompts)
        assert all(launches().values())

    def mean_error(new_cache):
        errors = []
        for prompt, (tokens, logprobs) in zip(prompts, completions, strict=True):
            logits = reference(
                torch.tensor([prompt + tokens]), past_key_values=new_cache()
            ).logits
            expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[
                range(NEW_TOKENS), tokens
            ]
            errors.append(expected - torch.tensor(logprobs))
        return torch.cat(errors).abs().mean()

    # fp16 activations tip a few values to the other side of a rounding.
    assert mean_error(Float8Cache) < mean_error(DynamicCache) / 2


@torch.no_grad()
def test_an_encoder_matches_transformers(serve_through_volta):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with serve_through_volta(model) as (server, launches):
        response = server.client.embeddings.create(model=server.model, input=PROMPTS)
        assert launches()["prefill_attention"] > 0
    tokenizer, reference = (
        AutoTokenizer.from_pretrained(model),
        AutoModel.from_pretrained(model),
    )
    for prompt, result in zip(PROMPTS, response.data, strict=True):
        states = reference(**tokenizer(prompt, return_tensors="pt")).last_hidden_state
        expected = torch.nn.functional.normalize(states.mean(dim=1))[0]
        assert result.embedding == pytest.approx(expected.tolist(), abs=2e-3)
