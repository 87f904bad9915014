"""Divide this machine's cards among the jobs of `vllm verify --jobs`."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from vllm import envs
from vllm.longtail.common.isolation import Limits, Stopped, run_isolated
from vllm.longtail.hardware.table import installed_target
from vllm.longtail.verify.share import Share

if TYPE_CHECKING:
    from vllm.longtail.doctor.facts import Driver

Item = TypeVar("Item")

_DRIVER_SECONDS = 120
# Of the host's memory, for all jobs of the cpu wheel together.
_HOST_MEMORY = 0.8


def divide_machine(jobs: int) -> list[Share]:
    """Raises ArgumentError if there are too few cards."""
    if jobs == 1:
        return [Share()]
    target = installed_target()
    if envs.VLLM_TARGET_DEVICE == "cpu" or (target and target.name == "cpu"):
        return divide_cores(jobs, sorted(os.sched_getaffinity(0)))
    # In a child, since a driver may hang, and its state must not reach the engines.
    limits = Limits(_DRIVER_SECONDS, memory_bytes=None)
    ((_, driver),) = run_isolated(_read_driver, [""], 1, limits)
    if isinstance(driver, Stopped):
        raise _refusal(jobs, "the driver does not list its cards. Run `vllm doctor`")
    return divide_cards(jobs, driver)


def _read_driver(_: str) -> "Driver":
    from vllm.longtail.doctor.gather import read_driver

    return read_driver()


def divide_cores(jobs: int, cores: Sequence[int]) -> list[Share]:
    if jobs > len(cores):
        raise _refusal(jobs, f"each job needs a core, and there are {len(cores)}")
    flags = (f"--gpu-memory-utilization={_HOST_MEMORY / jobs:.4f}",)
    return [Share(cores=part, flags=flags) for part in _equal_parts(cores, jobs)]


def divide_cards(jobs: int, driver: "Driver") -> list[Share]:
    from vllm.longtail.doctor import amd, nvidia

    vendor = nvidia if driver.vendor == "NVIDIA" else amd
    selection = vendor.select(driver.cards, os.environ)
    variable, visible = selection.variable, selection.visible
    if jobs > len(visible):
        given = f" under {variable}={selection.value}" if selection.value else ""
        cause = f"each job needs a card, and {len(visible)} can be seen{given}"
        raise _refusal(jobs, cause)
    # A job on the display's card would fail one model after another.
    chips = {card.architecture for card in driver.cards if card.index in visible}
    if len(chips) > 1 and (selection.in_bus_order or not selection.value):
        cause = f"the cards differ ({', '.join(sorted(chips))})"
        raise _refusal(jobs, f"{cause}. Name cards of one kind in {variable}")
    names = [str(index) for index in visible]
    if selection.value:
        typed = dict.fromkeys(selection.value.replace(" ", "").split(","))
        names = list(typed)[: len(visible)]
    # Under HIP, upstream refuses a CUDA_VISIBLE_DEVICES that says otherwise.
    twin = ("CUDA_VISIBLE_DEVICES",) if variable == "HIP_VISIBLE_DEVICES" else ()
    return [Share(part, (variable, *twin)) for part in _equal_parts(names, jobs)]


def _equal_parts(items: Sequence[Item], count: int) -> list[tuple[Item, ...]]:
    """Neighbours stay together, as they have the fastest links."""
    size = len(items) // count
    return [tuple(items[n * size : (n + 1) * size]) for n in range(count)]


def _refusal(jobs: int, cause: str) -> argparse.ArgumentError:
    return argparse.ArgumentError(None, f"--jobs {jobs}: {cause}")
