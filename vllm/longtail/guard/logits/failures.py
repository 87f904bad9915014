"""The scheduler's half of the guard against non-finite logits: fail the request if the
fault is its own, and drop what it left in the prefix cache."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch

from vllm.logger import init_logger
from vllm.longtail.common.models import has_gated_delta
from vllm.longtail.common.switches import flag_to_turn_off
from vllm.longtail.guard.logits.sampling import ask_for_zeroed_blocks, checks_outputs
from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import Request, RequestStatus

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput

logger = init_logger(__name__)


class NonFiniteLogits:
    """Make it before the scheduler's KV cache manager, which reads what it asks for."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._is_on = checks_outputs(scheduler.vllm_config)
        # Of each failed request, the tokens in steps that have not reported yet.
        self._in_flight: Counter[str] = Counter()
        # Those that started on blocks which another request computed.
        self._sharers: WeakSet[Request] = WeakSet()
        ask_for_zeroed_blocks(scheduler.vllm_config, scheduler.kv_cache_config)

    def fail_requests(
        self,
        step: SchedulerOutput,
        result: ModelRunnerOutput,
        outputs: dict[int, list[EngineCoreOutput]],
        to_be_recomputed: Collection[str],
    ) -> None:
        """Call it before the step's tokens are taken, so that they never are."""
        if not self._is_on:
            return
        for new in step.scheduled_new_reqs:
            request = self._scheduler.requests.get(new.req_id)
            if request and new.num_computed_tokens:
                self._sharers.add(request)
        affected = _affected(result).difference(to_be_recomputed, self._in_flight)
        if affected:
            requests = [self._scheduler.requests.get(each) for each in sorted(affected)]
            self._evict(requests)
            for request in filter(_awaits_this_output, requests):
                if self._may_have_inherited(request):
                    self._recompute(request)
                else:
                    outputs[request.client_index].append(self._fail(request))
        if self._in_flight:
            self._in_flight -= Counter(step.num_scheduled_tokens)

    def _evict(self, requests: list[Request | None]) -> None:
        """Blocks are cached when they are scheduled, and nothing says where the NaN
        began, so the whole of each prefix goes. Requests that share a block keep it,
        and their own logits tell whether it is bad."""
        manager = self._scheduler.kv_cache_manager
        cached = [b for b in manager.block_pool.blocks if b.block_hash is not None]
        known = [request for request in requests if request is not None]
        # An aborted request has left no record of which blocks were its own.
        if len(known) == len(requests):
            # By hash, since a preemption or a sliding window may have released them.
            hashes = {each for request in known for each in request.block_hashes}
            cached = [b for b in cached if get_block_hash(b.block_hash) in hashes]
        manager.evict_blocks({block.block_id for block in cached})

    def _may_have_inherited(self, request: Request) -> bool:
        """A kernel may multiply later tokens' values by zero, so a token that overflows
        can spoil the blocks before it, which other requests share."""
        if request.prefix_cache_hit_limit == 0:
            return False
        return request in self._sharers or request.num_preemptions > 0

    def _recompute(self, request: Request) -> None:
        """From its own tokens alone, so that a second failure is its own."""
        request.prefix_cache_hit_limit = 0
        if request.status == RequestStatus.RUNNING:
            self._scheduler.running.remove(request)
            now = time.monotonic()
            self._scheduler._preempt_request(request, now, drop_stale_output=True)
        else:  # preempted since this step was scheduled
            request.drop_stale_output = True

    def _fail(self, request: Request) -> EngineCoreOutput:
        config = self._scheduler.vllm_config
        message = explanation(
            config.model_config.dtype,
            is_pooling=request.pooling_params is not None,
            runs_in_float32=not has_gated_delta(config),
            has_media=bool(request.mm_features),
            has_adapter=request.lora_request is not None,
        )
        logger.error("Request %s failed. %s", request.request_id, message)
        self._in_flight[request.request_id] = request.num_in_flight_tokens
        self._scheduler.finish_requests(
            request.request_id, RequestStatus.FINISHED_ERROR
        )
        return EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            # AsyncLLM raises `error`. LLM has no place for it but the stop reason.
            error=RequestError(code="non_finite_logits", message=message),
            stop_reason=message,
            events=request.take_events(),
            trace_headers=request.trace_headers,
            num_nans_in_logits=1,
        )


def _affected(result: ModelRunnerOutput) -> set[str]:
    """The sampler sees only a prompt's last position. The scores that were asked for at
    the others are on the host by now."""
    scores = [
        *((each, t.logprobs) for each, t in result.prompt_logprobs_dict.items() if t),
        *result.prompt_token_id_logprobs_dict.items(),
    ]
    pooled = zip(result.req_ids, result.pooler_output or (), strict=False)
    return {
        *(each for each, count in (result.num_nans_in_logits or {}).items() if count),
        *(each for each, values in scores if not (values < torch.inf).all()),
        *(
            each
            for each, data in pooled
            if data is not None and not data.isfinite().all()
        ),
    }


def _awaits_this_output(request: Request | None) -> bool:
    if request is None or request.is_finished():
        return False
    # A reset of the prefix cache, as after a weight update, discards steps in flight.
    return not (request.drop_stale_output and request.num_stale_output_tokens > 0)


def explanation(
    dtype: torch.dtype,
    *,
    is_pooling: bool = False,
    runs_in_float32: bool,
    has_media: bool,
    has_adapter: bool,
) -> str:
    values = "outputs" if is_pooling else "logits"
    parts = [f"The model produced non-finite {values} (NaN or infinity)."]
    if dtype == torch.float16:
        where = "the model or its image or audio encoder" if has_media else "the model"
        without_bfloat16 = (
            ", or with --dtype float32 where the card has no bfloat16"
            if runs_in_float32
            else " on a card that has it: its gated-delta layers do not run in float32"
        )
        parts.append(
            f"The likely cause is that a value in {where} outgrew float16. Start with "
            f"--dtype bfloat16{without_bfloat16}."
        )
    else:
        parts.append(
            f"An overflow is unlikely in {str(dtype).removeprefix('torch.')}, so the "
            "likely cause is damaged weights or a faulty kernel. Run `vllm verify` on "
            "the model, with the same flags."
        )
    if has_adapter:
        parts.append("Try the request without its LoRA adapter, too.")
    parts.append(f"To go on regardless: {flag_to_turn_off('check_logits')}")
    return " ".join(parts)
