"""Whether the card runs a model's layers, the tensors fill them, and they fit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vllm.longtail.checkpoint.headers import Header
from vllm.longtail.checkpoint.loader_hooks import renaming_of

from . import memory
from .engine import Engine
from .failures import CannotTellError, RefusedError
from .verdict import Cause, Estimate, Findings, Refusal, Status

# A shorter limit is not worth suggesting.
_USEFUL_LENGTH = 2048
_LENGTH_STEP = 1024
_FEW_REQUESTS = 16
_CARD_COUNTS = (2, 4, 8, 16, 32, 64)
_CARDS_IN_A_MACHINE = 8
# These report repairs, which a check lists by itself.
_REPAIR_LOGGERS = ("vllm.longtail.checkpoint.log", "vllm.longtail.tokenizer.hooks")


def check_layers(engine: Engine, tensors: Header) -> Findings:
    findings = Findings()
    with _noting_warnings(findings):
        try:
            findings.estimate = _start(engine, tensors, findings)
        except RefusedError as error:
            findings.refusal = error.refusal
        except CannotTellError as error:
            findings.unchecked.append(f"its layers, tensors and KV cache: {error}")
            if tensors and not engine.args.quantization:
                findings.estimate = memory.estimate_from_headers(
                    tensors, engine.config()
                )
    if (estimate := findings.estimate) and not estimate.fits:
        cause = Cause.KV_CACHE_SIZE if estimate.longest_request else Cause.WEIGHTS_SIZE
        reason = f"it needs an estimated {estimate}"
        findings.refusal = Refusal(Status.TOO_LARGE, cause, reason)
        findings.would_fit = list(_flags_that_fit(engine, estimate))
    return findings


def _start(engine: Engine, tensors: Header, findings: Findings) -> Estimate:
    """Build and load each pipeline stage. With no tensors, only build."""
    estimates = []
    for stage in range(engine.args.pipeline_parallel_size):
        config = engine.config()
        with engine.built(config, stage) as model:
            try:
                if tensors:
                    engine.load(model, config, tensors)
            except CannotTellError as error:
                findings.unchecked.append(f"its tensors: {error}")
                tensors = {}
            findings.add(Findings(repairs=renaming_of(model).repairs))
            estimates.append(memory.estimate(model, config))
    return min(estimates, key=_to_spare)


def _to_spare(estimate: Estimate) -> tuple[int, int]:
    taken = estimate.weights_bytes + (estimate.kv_cache_bytes or 0)
    return estimate.longest_request, -taken


def _flags_that_fit(engine: Engine, asked: Estimate) -> Iterator[list[str]]:
    """The fewest cards for a shorter length, and then the fewest for the whole.

    The engine has built the model under each.
    """
    has_shorter, settled = False, 0
    for cards, flags in _trials(engine, asked):
        is_hopeless = asked.weights_bytes * asked.cards / cards > asked.usable_bytes
        if is_hopeless or cards == settled:
            continue
        with suppress(RefusedError, CannotTellError):
            trial = engine.with_flags(**flags)
            found = _start(trial, {}, Findings()) if flags else asked
            if found.fits:
                yield _as_words(flags)
                return
            if found.longest_request >= _USEFUL_LENGTH and not has_shorter:
                length = found.longest_request // _LENGTH_STEP * _LENGTH_STEP
                yield _as_words(flags | {"max_model_len": length})
                has_shorter = True
            # Other layouts of so many cards are for a model that refuses this one.
            settled = cards if has_shorter or cards > asked.cards else 0


def _trials(engine: Engine, asked: Estimate) -> Iterator[tuple[int, dict[str, int]]]:
    """Each with its number of cards."""
    yield asked.cards, {}
    if (engine.args.max_num_seqs or _FEW_REQUESTS + 1) > _FEW_REQUESTS:
        yield asked.cards, {"max_num_seqs": _FEW_REQUESTS}
    for cards in _CARD_COUNTS if engine.machine.card else ():
        for width in (_CARDS_IN_A_MACHINE, 4, 2, 1):
            if asked.cards < cards >= width:
                stages = cards // width
                flags = {"tensor_parallel_size": width}
                if stages > 1 or engine.args.pipeline_parallel_size > 1:
                    flags["pipeline_parallel_size"] = stages
                yield cards, flags


def _as_words(flags: dict[str, int]) -> list[str]:
    pairs = ((f"--{name.replace('_', '-')}", str(n)) for name, n in flags.items())
    return [word for pair in pairs for word in pair]


@contextmanager
def _noting_warnings(findings: Findings) -> Iterator[None]:
    """Ours say that a model is untried on the card, or will be slow there."""

    class Noter(logging.Handler):
        def emit(self, record: Any) -> None:
            if record.name not in _REPAIR_LOGGERS:
                findings.add(Findings(notes=[record.getMessage()]))

    logger, handler = logging.getLogger("vllm.longtail"), Noter(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
