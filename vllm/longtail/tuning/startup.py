"""A worker's two steps round the loading of its weights: the check, and the timing."""

import time
from typing import Any

import torch

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.longtail import kernels
from vllm.longtail.common.device import chip_kernel_family, wheel_kernel_families
from vllm.longtail.common.switches import is_on
from vllm.longtail.kernels import choices
from vllm.longtail.tuning import card, checking, model, ranks, store
from vllm.longtail.tuning.check import catalogue
from vllm.longtail.tuning.check.case import Kernel
from vllm.longtail.tuning.check.supervisor import CardFaultError
from vllm.longtail.tuning.timing.search import Timing, decide, disagreements
from vllm.longtail.tuning.timing.timer import Timer
from vllm.longtail.tuning.timing.trial import Trial

logger = init_logger(__name__)

_TIMING_SECONDS = 20.0
_PLEASE_REPORT = "Please attach the output of `vllm doctor --json` to an issue."


def has_our_kernels(worker: Any) -> bool:
    """Not on the cpu wheel, whose host executor `vllm tune` checks on request."""
    is_ours = chip_kernel_family() in wheel_kernel_families()
    return is_ours and worker.device.type == "cuda"


def check_kernels(worker: Any) -> None:
    """Before any layer is made, and so before any chooses its kernels."""
    from vllm.v1.attention.selector import _cached_get_attn_backend

    config: VllmConfig = worker.vllm_config
    if not has_our_kernels(worker):
        return
    # An earlier engine of this process may have left its own.
    choices.reset()
    _cached_get_attn_backend.cache_clear()
    if not is_on(config, "check_kernels"):
        return
    kernels.load(chip_kernel_family())
    wanted = catalogue.for_card(model.needs(config))
    # One rank's failure binds all, so that they run the same kernels.
    by_rank = ranks.gather(config, _failures_on(worker.device, wanted))
    failures = {name: what for each in by_rank for name, what in each.items()}
    choices.add_failures(failures)
    if reason := choices.failure(*(k.name for k in wanted if k.is_required)):
        raise RuntimeError(f"vLLM cannot run on this card: {reason}.")
    if failures and worker.rank == 0:
        found_by = ", ".join(str(rank) for rank, each in enumerate(by_rank) if each)
        logger.warning(
            "Some kernels failed their check on the card (rank %s), and those that "
            "passed serve in their place: %s. %s",
            *(found_by, checking.in_words(failures), _PLEASE_REPORT),
        )


def time_kernels(worker: Any) -> None:
    """Once the weights are loaded, and before memory is profiled or a graph is made."""
    config: VllmConfig = worker.vllm_config
    if not has_our_kernels(worker) or envs.VLLM_BATCH_INVARIANT:
        return
    # A challenger that has not been checked is not worth its risk.
    if not (is_on(config, "tune_kernels") and is_on(config, "check_kernels")):
        return
    timings = ranks.from_first(lambda: _timings_or_none(worker))
    for timing in timings:
        if timing.chosen:
            choices.add_timed(timing.shape, timing.rows, timing.chosen)
    found = disagreements(timings).items()
    wrong = {name: what for name, what in found if not choices.has_failed(name)}
    choices.add_failures(wrong)
    if wrong and ranks.is_first():
        logger.warning(
            "Some kernels are wrong on this model's weights, and others serve in their "
            "place: %s. %s",
            *(checking.in_words(wrong), _PLEASE_REPORT),
        )


def new_timer(config: VllmConfig) -> Timer:
    """Those who turn graphs off may have a card on which they fail."""
    return Timer(in_graphs=not config.model_config.enforce_eager)


def has_weights_on_host(config: VllmConfig) -> bool:
    """Their times would be those of the bus, and would spoil the cache."""
    offload = config.offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)


def _failures_on(device: torch.device, wanted: list[Kernel]) -> dict[str, str]:
    try:
        failures = checking.failures_of(checking.check_card(device, wanted))
        return failures | disagreements(store.timings(card.describe(device)).read())
    except CardFaultError:
        raise
    except Exception as error:
        # A fault of the check says nothing against the kernels.
        logger.warning(
            "The kernels could not be checked, and serve unchecked. `vllm verify` "
            "tests a model's answers. Please attach this to an issue.",
            exc_info=error,
        )
        return {}


def _timings_or_none(worker: Any) -> list[Timing]:
    try:
        return _timings(worker)
    except Exception as error:
        _warn_of_timer(error)
        return []


def _timings(worker: Any) -> list[Timing]:
    """Those of this model's shapes. A stored one is never replaced, so starts agree."""
    config, trials = worker.vllm_config, model.matrix_trials(worker)
    cache = store.timings(card.describe(worker.device))

    def untimed(known: list[Timing]) -> list[Trial]:
        keys = {(timing.shape, timing.rows) for timing in known}
        return [trial for trial in trials if (trial.shape, trial.rows) not in keys]

    known = cache.read()
    # An entry with no times may be one that another engine is timing just now.
    is_final = not untimed([timing for timing in known if timing.seconds])
    if not (is_final or has_weights_on_host(config)):
        with cache.locked() as may_write:
            known = cache.read()
            blanks = [Timing(trial.shape, trial.rows) for trial in untimed(known)]
            # Written first: if timing kills this process, the next start leaves it out.
            # And what cannot be kept is not timed, or no two starts would agree.
            if blanks and may_write and cache.write([*known, *blanks]):
                new = _time_within_budget(untimed(known), config)
                cache.write([*known, *new, *blanks[len(new) :]])
                known += new
    shapes = {trial.shape for trial in trials}
    shapes |= {str(shape) for shape in model.attention_shapes(config)}
    shapes |= {str(shape) for shape in model.gated_delta_shapes(config)}
    return [timing for timing in known if timing.shape in shapes]


@torch.inference_mode()
def _time_within_budget(trials: list[Trial], config: VllmConfig) -> list[Timing]:
    """The timings of the first so many."""
    timings: list[Timing] = []
    deadline = time.monotonic() + _TIMING_SECONDS
    logger.info(
        "Timing kernels for this model's shapes, for up to %g s.", _TIMING_SECONDS
    )
    try:
        timer = new_timer(config)
        for trial in trials:
            if time.monotonic() >= deadline:
                break
            try:
                timings.append(decide(trial, timer))
            except torch.OutOfMemoryError:
                timings.append(Timing(trial.shape, trial.rows))
            # The pools of the graphs would otherwise count as the model's memory.
            torch.cuda.empty_cache()
    except Exception as error:
        _warn_of_timer(error)
    timed = sum(bool(timing.seconds) for timing in timings)
    logger.info(
        "Timed %d of %d cases, and found a faster kernel for %d.%s",
        *(timed, len(trials), sum(bool(timing.chosen) for timing in timings)),
        " `vllm tune` times the rest." * (timed < len(trials)),
    )
    return timings


def _warn_of_timer(error: Exception) -> None:
    logger.warning(
        "Timing the kernels failed, so the built-in choices serve. Please attach this "
        "to an issue.",
        exc_info=error,
    )
