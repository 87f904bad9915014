"""The guard's two halves, with upstream's real schedulers and no model."""

import copy
from types import SimpleNamespace

import pytest
import torch

from tests.support.models import save_tiny_qwen3
from vllm import EngineArgs, SamplingParams
from vllm.longtail.guard.logits.failures import explanation
from vllm.longtail.guard.logits.sampling import LogitsCheck, ask_for_zeroed_blocks
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.engine import FinishReason
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 32
PROMPT, OTHER_PROMPT = list(range(100)), list(range(100, 140))


class Greedy:
    def __init__(self, accepted):
        self.accepted = torch.tensor(accepted)

    def __call__(self, logits, batch):
        assert logits.amax(-1).isfinite().all()
        return SimpleNamespace(num_sampled=self.accepted)


def verdicts(logits, row_starts, accepted, is_sharded=False):
    starts = torch.tensor(row_starts, dtype=torch.int32)
    batch = SimpleNamespace(cu_num_logits=starts, num_reqs=len(accepted))
    check = LogitsCheck(is_on=True, is_sharded=is_sharded)
    output = check.sample(Greedy(accepted), logits, batch)
    return [count > 0 for count in output.num_nans.tolist()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("columns", "value", "fails"),
    [
        (slice(-1, None), torch.nan, True),
        (slice(5, 6), torch.inf, True),
        (slice(None), -torch.inf, True),
        (slice(1, None), -torch.inf, False),
        (slice(None), 65504, False),
    ],
)
def test_which_rows_are_unusable(dtype, columns, value, fails):
    logits = torch.ones(3, 1001, dtype=dtype)
    logits[1, columns] = value
    assert verdicts(logits, [0, 1, 2, 3], [1, 1, 1]) == [False, fails, False]
    assert (logits[[0, 2]] == 1).all()


@pytest.mark.parametrize(("accepted", "fails"), [(1, False), (2, True), (3, True)])
def test_a_drafts_row_counts_once_it_is_sampled_from(accepted, fails):
    logits = torch.ones(6, 8)
    logits[3] = torch.nan
    arguments = [0, 2, 5, 6], [2, accepted, 1]
    assert verdicts(logits.clone(), *arguments) == [False, fails, False]
    by_row = verdicts(logits, *arguments, is_sharded=True)
    assert by_row == [False, False, fails, False, False, False]


def test_the_remedy_fits_the_request():
    text_only = {"has_media": False, "has_adapter": False}
    plain = explanation(torch.bfloat16, runs_in_float32=True, **text_only)
    gated_delta = explanation(torch.float16, runs_in_float32=False, **text_only)
    assert "--dtype bfloat16" in gated_delta and "--dtype float32" not in gated_delta
    assert "vllm verify" in plain
    assert "--dtype" not in plain
    full = explanation(
        torch.float16, runs_in_float32=True, has_media=True, has_adapter=True
    )
    for words in ("encoder", "--dtype float32", "LoRA", '{"check_logits": false}'):
        assert words in full


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_qwen3(folder)
    made = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=BLOCK,
        max_num_batched_tokens=2 * BLOCK,
        max_num_seqs=4,
    ).create_engine_config()
    made.cache_config.num_gpu_blocks = 64
    return made


class Steps:
    """Drives a scheduler as the engine does, and plays the worker."""

    def __init__(self, config, window=None):
        spec = AttentionSpec(
            block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float16
        )
        layer = FullAttentionManager.layer_config(spec)
        if window:
            layer = SlidingWindowManager.layer_config(spec, sliding_window=window)
        cache = KVCacheConfig(64, [], [KVCacheGroup.from_layers({"layer": layer})])
        grammars = StructuredOutputManager(config)
        init_none_hash(sha256)
        self.scheduler = AsyncScheduler(config, cache, grammars, BLOCK)

    def add(self, name, prompt):
        parameters = SamplingParams(max_tokens=8, ignore_eos=True)
        hasher = get_request_block_hasher(BLOCK, sha256)
        request = Request(name, prompt, parameters, None, block_hasher=hasher)
        self.scheduler.add_request(request)

    def schedule(self):
        step = self.scheduler.schedule()
        requests = map(self.scheduler.requests.get, step.num_scheduled_tokens)
        return step, [[] if each.is_prefill_chunk else [1] for each in requests]

    def report(self, scheduled, bad=(), **fields):
        """Return the names of the requests that failed."""
        step, tokens = scheduled
        names = list(step.num_scheduled_tokens)
        result = ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=tokens,
            num_nans_in_logits={name: int(name in bad) for name in names},
            **fields,
        )
        by_client = self.scheduler.update_from_output(step, result)
        outputs = [each for batch in by_client.values() for each in batch.outputs]
        assert not any(each.new_token_ids for each in outputs if each.request_id in bad)
        return [o.request_id for o in outputs if o.finish_reason == FinishReason.ERROR]

    def run(self, bad=(), **fields):
        return self.report(self.schedule(), bad, **fields)

    def cached_blocks(self):
        blocks = self.scheduler.kv_cache_manager.block_pool.blocks
        return sum(block.block_hash is not None for block in blocks)


@pytest.fixture
def steps(config):
    """One block of a finished, healthy request is in the prefix cache."""
    made = Steps(config)
    made.add("earlier", OTHER_PROMPT)
    made.run()
    made.scheduler.finish_requests("earlier", RequestStatus.FINISHED_ABORTED)
    assert made.cached_blocks() == 1
    return made


def test_the_blocks_of_earlier_chunks_leave_the_cache(steps):
    steps.add("bad", PROMPT)
    assert steps.run() == []
    assert steps.cached_blocks() == 3
    assert steps.run({"bad"}) == ["bad"]
    assert steps.cached_blocks() == 1


def test_so_do_those_that_a_sliding_window_has_released(config):
    steps = Steps(config, window=BLOCK)
    steps.add("bad", list(range(200)))
    steps.run()
    steps.run()
    assert steps.cached_blocks() > 0
    assert steps.run({"bad"}) == ["bad"]
    assert steps.cached_blocks() == 0


def test_a_step_in_flight_neither_fails_it_again_nor_empties_the_cache(steps):
    steps.add("bad", PROMPT)
    first, second = steps.schedule(), steps.schedule()
    assert steps.report(first, {"bad"}) == ["bad"]
    assert steps.report(second, {"bad"}) == []
    assert steps.cached_blocks() == 1
    assert not steps.scheduler.non_finite_logits._in_flight


def test_a_request_that_shares_its_blocks_keeps_them_unzeroed(steps):
    steps.add("bad", PROMPT[:40])
    steps.add("sharer", [*PROMPT[:BLOCK], 250])
    scheduled = steps.schedule()
    manager = steps.scheduler.kv_cache_manager
    ((shared, own),) = manager.get_block_ids("bad")
    assert manager.get_block_ids("sharer")[0][0] == shared
    assert steps.report(scheduled, {"bad"}) == ["bad"]
    steps.add("next", [251])
    step, _ = steps.schedule()
    assert step.num_scheduled_tokens == {"sharer": 1, "next": 1}
    assert step.new_block_ids_to_zero == [own]


def test_an_aborted_request_takes_the_whole_cache_with_it(steps):
    steps.add("bad", PROMPT)
    scheduled = steps.schedule()
    steps.scheduler.finish_requests("bad", RequestStatus.FINISHED_ABORTED)
    assert steps.report(scheduled, {"bad"}) == []
    assert steps.cached_blocks() == 0


def test_a_step_from_before_a_weight_update_fails_nobody(steps):
    steps.add("resumed", PROMPT)
    scheduled = steps.schedule()
    assert steps.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert steps.report(scheduled, {"resumed"}) == []
    assert steps.run() == []


@pytest.mark.parametrize(("score", "failed"), [(torch.nan, ["a"]), (-torch.inf, [])])
def test_the_scores_of_a_prompt_are_checked_too(steps, score, failed):
    steps.add("a", [1, 2])
    ids = torch.zeros(1, 1, dtype=torch.int32)
    scores = LogprobsTensors(ids, torch.tensor([[score]]), ids[0])
    assert steps.run(prompt_logprobs_dict={"a": scores}) == failed


def test_blocks_that_a_connector_may_be_filling_are_not_zeroed(config):
    config = copy.copy(config)
    config.kv_transfer_config = object()
    cache = KVCacheConfig(1, [], [])
    ask_for_zeroed_blocks(config, cache)
    assert not cache.needs_kv_cache_zeroing


def share_a_bad_block(steps):
    steps.add("bad", PROMPT[:40])
    steps.add("sharer", [*PROMPT[:BLOCK], 250])
    return steps.schedule(), steps.schedule()


@pytest.mark.parametrize("is_its_own", [False, True])
def test_a_sharer_is_recomputed_and_fails_only_by_itself(steps, is_its_own):
    for step, failed in zip(share_a_bad_block(steps), (["bad"], []), strict=True):
        assert steps.report(step, {"bad", "sharer"}) == failed
    scheduled = steps.schedule()
    assert scheduled[0].num_scheduled_tokens == {"sharer": BLOCK + 1}
    bad = ["sharer"] * is_its_own
    assert steps.report(scheduled, bad) == bad


def test_so_is_one_that_was_preempted_meanwhile(steps):
    scheduled = share_a_bad_block(steps)
    sharer = steps.scheduler.running.pop()
    steps.scheduler._preempt_request(sharer, 0)
    assert [steps.report(each, {"bad", "sharer"}) for each in scheduled] == [
        ["bad"],
        [],
    ]
    assert steps.run() == []
    assert sharer.num_output_tokens == 1
