"""Run a checkpoint on the cpu engine, in a fork of a process that has imported it."""

from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import harness

NEW_TOKENS = 3
MAX_TOKENS = 16


@dataclass(frozen=True)
class Answer:
    tokens: list
    logprobs: list  # for each new token, those of the likeliest few
    launches: list
    kernels: dict


def generate(checkpoint, prompt, **arguments):
    return harness.cpu().call(_generate, checkpoint, prompt, arguments)


def _generate(checkpoint, prompt, arguments):
    from vllm import LLM, SamplingParams

    defaults = {
        "linear_backend": "volta",
        "moe_backend": "volta",
        "dtype": "float16",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "uni",
        "max_model_len": MAX_TOKENS,
        "max_num_batched_tokens": MAX_TOKENS,
        "max_num_seqs": 1,
        "kv_cache_memory_bytes": 32 << 20,
        "worker_extension_cls": "tests.quant.probe.Probe",
    }
    llm = LLM(str(checkpoint), **defaults | arguments)
    llm.collective_rpc("take_launch_counts")
    greedy = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, logprobs=5, ignore_eos=True
    )
    (request,) = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
    (output,) = request.outputs
    return Answer(
        list(output.token_ids),
        [{token: p.logprob for token, p in row.items()} for row in output.logprobs],
        *llm.collective_rpc("take_launch_counts"),
        *llm.collective_rpc("kernel_classes"),
    )


def complete(server, prompt):
    """The tokens and log-probabilities of a server's answer, as in `Answer`."""
    (choice,) = server.client.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=NEW_TOKENS,
        temperature=0,
        logprobs=0,
        extra_body={"return_token_ids": True},
    ).choices
    pairs = zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True)
    return choice.token_ids, [{token: logprob} for token, logprob in pairs]


@torch.no_grad()
def reference_logprobs(checkpoint, prompt, tokens):
    """transformers' distribution for each new token, in fp32."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(dim=-1)


def assert_agrees(checkpoint, prompt, tokens, logprobs, tolerance):
    rows = reference_logprobs(checkpoint, prompt, tokens)
    assert len(rows) == NEW_TOKENS
    for row, chosen, reported in zip(rows, tokens, logprobs, strict=True):
        assert row[chosen] >= row.max() - tolerance
        expected = {token: row[token].item() for token in reported}
        assert reported == pytest.approx(expected, abs=tolerance)
