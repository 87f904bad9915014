"""Non-finite logits through the OpenAI server, and so AsyncLLM, on the cpu engine."""

import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.clients import metric
from tests.guard.poisoned import HEALTHY, MESSAGE, POISON, greedy_tokens, save_poisoned
from tests.support.servers import serve

pytestmark = pytest.mark.engine

ARGUMENTS = [
    *("--enforce-eager", "--skip-tokenizer-init", "--enable-prompt-tokens-details"),
    *("--block-size", "32", "--max-num-batched-tokens", "48", "--max-num-seqs", "4"),
    # So few blocks that each changes hands.
    *("--max-model-len", "128", "--num-gpu-blocks-override", "12"),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("poisoned")
    return folder, save_poisoned(folder)


@pytest.fixture(scope="module")
def server(checkpoint):
    with serve(str(checkpoint[0]), *ARGUMENTS) as started:
        yield started


def complete(server, prompt, stream=False, **fields):
    return server.client.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=6,
        stream=stream,
        extra_body={"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        | fields,
    )


def failures_counted(server):
    return metric(server.url, "corrupted_requests_total")


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 1, "top_p": 0.9, "top_k": 5, "logprobs": 2}],
    ids=["greedy", "sampled"],
)
def test_the_error_names_the_cause_and_the_remedy(server, fields):
    before = failures_counted(server)
    with pytest.raises(openai.InternalServerError) as failure:
        complete(server, [*HEALTHY, POISON], **fields)
    assert MESSAGE in failure.value.body["message"]
    assert "outgrew float16. Start with --dtype" in failure.value.body["message"]
    assert failures_counted(server) == before + 1


def test_a_stream_ends_in_the_error_with_no_bad_token(server):
    """The first token is forced to be the poison, so the second has bad logits."""
    tokens = []
    with pytest.raises(openai.APIError, match=re.escape(MESSAGE)):
        for chunk in complete(server, HEALTHY, True, logit_bias={POISON: 100}):
            tokens += chunk.choices[0].token_ids
    # The error overtakes a token that the client has not taken yet.
    assert tokens in ([POISON], [])


def test_masked_logits_are_no_error(server):
    choice = complete(server, HEALTHY, allowed_token_ids=[9]).choices[0]
    assert choice.token_ids == [9] * 6


def test_the_others_in_the_batch_carry_on(server, checkpoint):
    """Each healthy prompt shares a block with a poisoned one, and leaves most of its
    last block unwritten, where an earlier owner's NaN would lie."""
    healthy = [[*HEALTHY[:32], 100 + index] for index in range(8)]
    poisoned = [*HEALTHY[:32], *[POISON] * 60]
    with ThreadPoolExecutor(4) as pool:
        pairs = [
            (pool.submit(complete, server, poisoned), pool.submit(complete, server, p))
            for p in healthy
        ]
    for prompt, (bad, good) in zip(healthy, pairs, strict=True):
        assert MESSAGE in str(bad.exception())
        expected = greedy_tokens(checkpoint[1], prompt, 6)
        assert good.result().choices[0].token_ids == expected


def test_a_failed_prefix_is_computed_again(server):
    def cached_tokens(prompt):
        details = complete(server, prompt).usage.prompt_tokens_details
        return details.cached_tokens if details else 0

    prefix, bystander = list(range(100, 170)), list(range(170, 240))
    assert [cached_tokens(p) for p in (prefix, prefix, bystander)] == [0, 64, 0]
    with pytest.raises(openai.InternalServerError):
        complete(server, [*prefix, POISON])
    assert [cached_tokens(p) for p in (prefix, bystander)] == [0, 64]
