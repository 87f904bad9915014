"""The process in which the card is mocked. It imports the engine once, then runs each
job that it reads in a fork of itself. theatre.py starts it."""

import gc
import importlib
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from tools.rehearsal import journal
from tools.rehearsal.machine import Machine
from tools.rehearsal.mocked_machine import Job

_PRELOADED = (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.qwen2_vl",
    "vllm.compilation.backends",
    "transformers.models.qwen2_vl.modeling_qwen2_vl",
)
# Only a hang should reach this.
_JOB_SECONDS = 1800


def mock_machine(machine: Machine, folder: Path) -> None:
    # Imported in this order, so that each library meets the mocks below it.
    from tools.rehearsal.mock import site

    site.install(machine, folder / "site")
    from tools.rehearsal.mock import ops, runtime, tensors

    runtime.install(machine.card, machine.wheel)
    from tools.rehearsal.mock import (
        amd,
        bfloat16,
        collectives,
        compiler,
        nvidia,
        sleep,
        triton_driver,
    )

    triton_driver.install(machine.card)
    compiler.install()
    ops.install(machine.wheel)
    tensors.install()
    if machine.card.gcn_arch_name:
        bfloat16.install()
        amd.install(machine)
    else:
        nvidia.install(machine.card)
        nvidia.install_virtual_memory()
    collectives.install()
    sleep.install()
    # A new interpreter would not have the mocks.
    runtime.replace(
        "vllm.model_executor.models.registry", _run_in_subprocess=lambda call: call()
    )
    with suppress(ModuleNotFoundError):  # the unpatched tree has no kernels of ours
        family = "gcn" if machine.card.gcn_arch_name else "volta"
        importlib.import_module("vllm.longtail.kernels").load(family)
    ops.route_our_kernels()
    compiler.trace_patterns()


def _abandon(failure: threading.ExceptHookArgs) -> None:
    """The engine would wait for the dead thread for ever."""
    journal.note("fault", "".join(traceback.format_exception(failure.exc_value)))
    os.killpg(0, signal.SIGKILL)


def perform(job: Job) -> None:
    """Run in a fork, whose output goes to the job's log."""
    import torch

    from tools.rehearsal.mock import amd, nvidia, runtime

    log = os.open(job.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    signal.alarm(_JOB_SECONDS)
    threading.excepthook = _abandon
    journal.start(job.journal)
    tempfile.tempdir = str(job.folder)
    os.environ.update(job.environment)
    runtime.set_card_count(job.cards.count)
    if job.cards.free_bytes is not None:
        runtime.set_free_memory(job.cards.free_bytes)
    (amd if torch.version.hip else nvidia).set_cards(job.cards)
    outcome: tuple[Any, str | None]
    try:
        outcome = pickle.loads(job.call)(), None
    except BaseException:
        outcome = None, traceback.format_exc()
    job.outcome.write_bytes(pickle.dumps(outcome))


def run_in_fork(job: Job) -> int:
    if not (child := os.fork()):
        try:
            os.setsid()
            perform(job)
            sys.stdout.flush()
        finally:
            os._exit(0)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # the engine's other processes


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # With the engine loaded, each collection takes a second. A job is short enough.
    gc.disable()
    gc.collect = lambda generation=2: 0
    mock_machine(*pickle.load(requests))
    for module in _PRELOADED:
        # A job that needs the module meets the same error, and reports it.
        with suppress(Exception):
            importlib.import_module(module)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            pickle.dump(run_in_fork(pickle.load(requests)), replies)


if __name__ == "__main__":
    main()
