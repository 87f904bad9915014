"""What `vllm tune` runs in each worker, once the weights are loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.longtail.common.complaints import told_as_raised
from vllm.longtail.tuning import card, checking, model, ranks, startup, store
from vllm.longtail.tuning.card import Card
from vllm.longtail.tuning.check import catalogue
from vllm.longtail.tuning.check.case import Result
from vllm.longtail.tuning.timing import attention_trials, gated_delta_trials, limits
from vllm.longtail.tuning.timing.limits import Limits
from vllm.longtail.tuning.timing.search import Timing, decide
from vllm.longtail.tuning.timing.timer import Timer
from vllm.longtail.tuning.timing.trial import Trial

logger = init_logger(__name__)

# Reported, though no choice rests on them: a coding agent's decodes, drafts and short
# turns on a long context, and a batch of decodes as (sequences, context).
_AGENT_TOKENS, _LONG_CONTEXT = (1, 5, 9, 16, 100), 131072
_BATCH = 32, 1024


@dataclass(frozen=True)
class Case:
    timing: Timing
    twin: str | None
    limit_seconds: float | None
    failure: str | None = None  # why it has no times


@dataclass(frozen=True)
class Findings:
    """One rank's. Only the first of each tensor-parallel group has cases."""

    rank: int
    card: Card | None  # None for the host executor
    checks: list[Result]
    cache: str | None = None  # the folder, if the timings are in it
    limits: Limits | None = None
    attention_backends: tuple[str, ...] = ()
    cases: tuple[Case, ...] = ()


@torch.inference_mode()
def search(worker: Any) -> Findings:
    config, described = worker.vllm_config, card.describe(worker.device)
    wanted = catalogue.for_card(model.needs(config))
    findings = Findings(
        worker.rank, described, checking.check_card(worker.device, wanted)
    )
    if not ranks.is_first():
        return findings
    timer = startup.new_timer(config)
    try:
        card_limits = limits.measure(timer)
    except Exception as error:
        logger.warning("The card's limits were not measured.", exc_info=error)
        card_limits = None
    trials = [*model.matrix_trials(worker), *_attention_trials(config)]
    trials += _gated_delta_trials(config)
    progress = tqdm(trials, "Timing", unit="case", position=worker.rank, mininterval=1)
    cases = [_case(trial, timer, card_limits) for trial in progress]
    cases.sort(key=lambda case: (case.timing.shape, case.timing.rows))
    cache = store.timings(described)
    is_kept = _keep(cache, [case.timing for case in cases if not case.failure])
    return replace(
        findings,
        cache=str(cache.path.parent) if is_kept else None,
        limits=card_limits,
        attention_backends=model.attention_backends(config),
        cases=tuple(cases),
    )


def _attention_trials(config: VllmConfig) -> Iterator[Trial]:
    long_context = min(_LONG_CONTEXT, config.model_config.max_model_len)
    sequences, context = _BATCH
    for shape in model.attention_shapes(config):
        for tokens in model.row_counts(config.scheduler_config.max_num_batched_tokens):
            yield attention_trials.trial(shape, tokens, attention_trials.USUAL_CONTEXT)
        if long_context > attention_trials.USUAL_CONTEXT:
            for tokens in _AGENT_TOKENS:
                yield attention_trials.trial(shape, tokens, long_context)
        if config.scheduler_config.max_num_seqs >= sequences:
            yield attention_trials.trial(shape, 1, context, sequences)


def _gated_delta_trials(config: VllmConfig) -> Iterator[Trial]:
    for shape in model.gated_delta_shapes(config):
        for tokens in model.row_counts(config.scheduler_config.max_num_batched_tokens):
            yield gated_delta_trials.trial(shape, tokens)


def _case(trial: Trial, timer: Timer, card_limits: Limits | None) -> Case:
    limit = card_limits.seconds(trial) if card_limits else None
    try:
        return Case(decide(trial, timer, times_twin=True), trial.twin, limit)
    except Exception as error:
        reason, _ = told_as_raised(error)
        return Case(Timing(trial.shape, trial.rows), trial.twin, limit, reason)
    finally:
        torch.cuda.empty_cache()


def _keep(cache: store.Store[Timing], timings: list[Timing]) -> bool:
    with cache.locked() as may_write:
        known = {(timing.shape, timing.rows): timing for timing in cache.read()}
        for timing in timings:
            key = timing.shape, timing.rows
            # A variant that was wrong has not been tried again, and must stay out.
            wrong = known[key].wrong if key in known else ()
            known[key] = replace(timing, wrong=(*wrong, *timing.wrong))
        return may_write and cache.write(list(known.values()))
