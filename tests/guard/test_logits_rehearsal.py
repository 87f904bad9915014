"""Non-finite logits through the GPU worker and `LLM`, on a mocked V100."""

import pytest
import torch

from tests.guard import rehearsed_logits
from tests.guard.poisoned import HEALTHY, MESSAGE, POISON, greedy_tokens, save_poisoned
from tools.rehearsal import plan
from vllm.longtail.guard.logits.sampling import blank_unusable_rows

SMALL = plan.LIMITS | {"max_model_len": 128, "block_size": 32, "enforce_eager": True}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 2}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("poisoned")
    return folder, save_poisoned(folder)


@pytest.fixture
def generate(v100, checkpoint):
    def run(**arguments):
        record = v100.run(
            rehearsed_logits.generate,
            checkpoint[0],
            cards=plan.NEARLY_FULL,
            environment=plan.ONE_PROCESS,
            **SMALL | arguments,
        )
        assert record.problems == []
        return record

    return run


@pytest.mark.parametrize(
    "arguments",
    [{}, {"speculative_config": NGRAM}],
    ids=["async", "speculative"],
)
def test_only_the_affected_requests_fail(generate, checkpoint, arguments):
    record = generate(**arguments)
    run = record.result
    assert run.drafts > 0 if arguments else run.is_async
    for failed, tokens in ((run.in_prompt, []), (run.in_answer, [POISON])):
        assert (failed.finish, failed.tokens) == ("error", tokens)
        assert MESSAGE in failed.reason
    assert run.counted == record.log.count(MESSAGE) == 2
    assert run.drafted.tokens == [9] * 4
    expected = greedy_tokens(checkpoint[1], HEALTHY[::-1], 4)
    assert run.healthy.tokens == run.bystander.tokens == expected
    assert (run.again.cached, run.bystander.cached) == (0, 32)
    assert "_num_nans_kernel" not in record.names("launch")
    assert "_zero_kv_blocks_kernel" in record.names("launch")


def test_turned_off_it_samples_regardless(generate):
    record = generate(additional_config={"longtail": {"check_logits": False}})
    assert record.result.in_answer.finish == "length"
    assert record.result.again.cached == 32
    assert "_blank_unusable_rows_kernel" not in record.names("launch")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_kernel_agrees_with_the_cpu(v100, dtype):
    """More columns than the kernel reads at once, and a request with no rows."""
    logits = torch.randn(8, 8200, generator=torch.manual_seed(0)).to(dtype)
    logits[0, 1:] = logits[6] = -torch.inf
    logits[2, 0] = logits[3, -1] = torch.nan
    logits[7, 8193] = torch.inf
    starts = torch.tensor([0, 1, 4, 4, 7, 8], dtype=torch.int32)
    record = v100.run(rehearsed_logits.blank_on_the_card, logits, starts)
    assert record.problems == []
    assert blank_unusable_rows(logits, starts).tolist() == [0, 2, 0, 3, 1]
    assert record.result == ([0, 2, 0, 3, 1], logits.tolist())


def test_the_host_never_waits_for_the_card(v100):
    record = v100.run(rehearsed_logits.check_while_waiting_is_forbidden)
    assert record.problems == []
    assert record.result == [0, 0, 1]
