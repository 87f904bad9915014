"""The check of a card: from the cache, or else run and kept."""

from collections.abc import Callable, Sequence

import torch

from vllm.logger import init_logger
from vllm.longtail import kernels
from vllm.longtail.tuning import card, store
from vllm.longtail.tuning.check import supervisor
from vllm.longtail.tuning.check.case import Kernel, Result
from vllm.longtail.tuning.check.child import Request

logger = init_logger(__name__)


def check_card(
    device: torch.device, wanted: Sequence[Kernel], afresh: bool = False
) -> list[Result]:
    """A result for each wanted kernel. `afresh` discards all that the cache has."""
    described = card.describe(device)
    cache = store.checks(described, card.serial(device))
    known = {result.name: result for result in cache.read()}
    if afresh or any(kernel.name not in known for kernel in wanted):
        with cache.locked() as may_write:
            # Another engine may have checked this card while we waited.
            known = {} if afresh else {result.name: result for result in cache.read()}
            if missing := [kernel for kernel in wanted if kernel.name not in known]:
                logger.info(
                    "Checking %d kernels on %s, once for this card. It takes about a "
                    "minute.",
                    *(len(missing), described.name),
                )
                family = kernels.loaded_family()
                request = Request(
                    family, str(device), described.multiprocessors, missing
                )
                known |= {result.name: result for result in supervisor.run(request)}
                if may_write:
                    unsure = {k.name for k in missing if _may_mend(k, known[k.name])}
                    cache.write([known[name] for name in known if name not in unsure])
    return [known[kernel.name] for kernel in wanted]


def _may_mend(kernel: Kernel, result: Result) -> bool:
    """A library raises for want of a compiler or a file, which the user can install."""
    return kernel.calls_library and str(result.failure).startswith("raised")


def check_on_host(
    wanted: Sequence[Kernel], progress: Callable[[Result], object] = lambda result: None
) -> list[Result]:
    """On the host executor, where the least work will do. Nothing is kept."""
    return supervisor.run(Request(kernels.loaded_family(), "cpu", 1, wanted), progress)


def failures_of(results: Sequence[Result]) -> dict[str, str]:
    return {result.name: result.failure for result in results if result.failure}


def in_words(failures: dict[str, str]) -> str:
    """Those that failed alike are named together."""
    reasons = dict.fromkeys(failures.values())
    return "; ".join(
        f"{', '.join(name for name in failures if failures[name] == reason)} {reason}"
        for reason in reasons
    )
