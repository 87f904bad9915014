"""What the tests run in a loading process."""

import hashlib
import logging
from contextlib import contextmanager
from unittest import mock

import torch

from benchmarks.model_loading import SMALL, loaded

PROMPT = [1, *range(40, 54)]


@contextmanager
def warnings_logged():
    """Not by a handler, which vLLM removes as it sets up its logging."""
    lines = []
    with mock.patch.object(logging.Logger, "handle", autospec=True) as handle:
        yield lines
    records = (call.args[1] for call in handle.call_args_list)
    lines += [each.getMessage() for each in records if each.levelno >= logging.WARNING]


def weights_and_log(folder, **arguments):
    """A digest of each parameter, the logits of one hidden state, and the warnings."""
    with (
        warnings_logged() as log,
        loaded(folder, dtype="bfloat16", **arguments) as (model, config),
    ):
        digests = {
            name: hashlib.sha1(each.view(torch.uint8).numpy().tobytes()).hexdigest()
            for name, each in model.named_parameters()
        }
        state = torch.linspace(-1, 1, config.model_config.get_hidden_size()).bfloat16()
        logits = model.compute_logits(state[None])[0].float()
    return digests, logits, log


def model_config(folder, **arguments):
    from vllm.config import ModelConfig

    try:
        return ModelConfig(str(folder), **arguments)
    except ValueError as error:  # pydantic's does not cross to another process
        raise ValueError(str(error)) from None


_engine = None


def start(folder, **arguments):
    global _engine
    from vllm import LLM

    _engine = LLM(
        str(folder), max_logprobs=-1, **SMALL | {"max_model_len": 32} | arguments
    )


def on_engine(function, *arguments):
    return function(_engine, *arguments)


def logprobs(llm, adapter=None):
    """Of the next token. An adapter is loaded first, as the server does."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    if adapter:
        adapter = LoRARequest(str(adapter), 1 + hash(adapter) % 10**6, str(adapter))
        llm.llm_engine.add_lora(adapter)
    request = SamplingParams(temperature=0, max_tokens=1, logprobs=-1)
    (output,) = llm.generate(
        {"prompt_token_ids": PROMPT}, request, lora_request=adapter
    )
    (row,) = output.outputs[0].logprobs
    return torch.tensor([row[token].logprob for token in sorted(row)])


@torch.no_grad()
def expected_logprobs(model):
    return model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
