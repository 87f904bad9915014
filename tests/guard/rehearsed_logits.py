"""What test_logits_rehearsal.py runs on the mocked V100."""

from types import SimpleNamespace

import torch

from tests.guard.poisoned import HEALTHY, POISON
from tools.rehearsal.mock import graphs, interpreter
from vllm import LLM, SamplingParams
from vllm.longtail.guard.logits.sampling import LogitsCheck, blank_unusable_rows

# With one token allowed, and repeated in the prompt, an n-gram always matches.
DRAFTED = [*HEALTHY[:8], 9, 9, 9, 9]


def blank_on_the_card(logits, row_starts):
    # A view, as when the vocabulary is padded.
    padded = torch.full((len(logits), logits.size(1) + 8), torch.nan, device="cuda")
    rows = padded.to(logits.dtype)[:, :-8].copy_(logits)
    found = blank_unusable_rows(rows, row_starts.cuda())
    return found.tolist(), rows.tolist()


def check_while_waiting_is_forbidden():
    """During a graph's capture the mocked card refuses to let the host read a value."""
    logits = torch.zeros(3, 64, device="cuda")
    logits[2] = torch.nan
    starts = torch.tensor([0, 2, 3], dtype=torch.int32, device="cuda")
    batch = SimpleNamespace(cu_num_logits=starts, num_reqs=2)
    sampled = SimpleNamespace(num_sampled=starts.new_ones(2))
    graph = graphs.CUDAGraph()
    with graphs.graph(graph):
        check = LogitsCheck(is_on=True, is_sharded=True)
        output = check.sample(lambda *_: sampled, logits, batch)
    graph.replay()
    return output.num_nans.tolist()


def generate(folder, **arguments):
    with interpreter.starting_up():
        llm = LLM(
            str(folder), skip_tokenizer_init=True, disable_log_stats=False, **arguments
        )

    def answers(*requests):
        greedy = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in requests],
            [SamplingParams(**greedy | fields) for _, fields in requests],
            use_tqdm=False,
        )
        return [
            SimpleNamespace(
                tokens=list(each.outputs[0].token_ids),
                finish=each.outputs[0].finish_reason,
                reason=each.outputs[0].stop_reason,
                cached=each.num_cached_tokens,
            )
            for each in outputs
        ]

    drafted, in_prompt, healthy, in_answer = answers(
        (DRAFTED, {"allowed_token_ids": [9]}),
        ([*HEALTHY, POISON], {"temperature": 1, "top_p": 0.9}),
        (HEALTHY[::-1], {}),
        (DRAFTED, {"allowed_token_ids": [POISON]}),
    )
    again, bystander = answers((HEALTHY, {"max_tokens": 1}), (HEALTHY[::-1], {}))
    counters = {each.name: each for each in llm.get_metrics()}
    drafts = counters.get("vllm:spec_decode_num_draft_tokens")
    return SimpleNamespace(
        drafted=drafted,
        in_prompt=in_prompt,
        healthy=healthy,
        in_answer=in_answer,
        again=again,
        bystander=bystander,
        counted=counters["vllm:corrupted_requests"].value,
        drafts=drafts.value if drafts else 0,
        is_async=llm.llm_engine.vllm_config.scheduler_config.async_scheduling,
    )
