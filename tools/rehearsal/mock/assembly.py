"""Put the mocks together in a warm process. Importing this does not import torch."""

import gc
import importlib
import os
import pickle
import signal
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from tools.rehearsal import events
from tools.rehearsal.machine import Cards, Machine

_PRELOADED = (
    "vllm.entrypoints.common.cli_args",
    "vllm.entrypoints.llm",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.qwen2_vl",
    "vllm.model_executor.models.qwen3_vl",
    "vllm.model_executor.models.transformers",
    "vllm.compilation.backends",
    "vllm.model_executor.layers.quantization.online.base",
    "transformers.models.qwen2_vl.modeling_qwen2_vl",
)


def prepare_process(machine: Machine) -> None:
    _install_mocks(machine)
    for module in _PRELOADED:
        # A job that needs the module meets the same error, and reports it.
        with suppress(Exception):
            importlib.import_module(module)


def _install_mocks(machine: Machine) -> None:
    # Imported in this order, so that each library meets the mocks below it.
    from tools.rehearsal.mock import site

    site.install(machine, Path.cwd() / "site")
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
    if machine.card.is_hip:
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
        family = machine.card.row.kernel_family
        importlib.import_module("vllm.longtail.kernels").load(family)
        if instruction := machine.card.row.matrix_instruction:
            from tools.kernels.executor import Executor

            Executor().set_matrix_cores(instruction)
        importlib.import_module("tools.rehearsal.mock.tuning").install()
    ops.route_our_kernels()
    compiler.trace_patterns()


def _abandon(failure: threading.ExceptHookArgs) -> None:
    """The engine would wait for the dead thread for ever."""
    events.note("fault", "".join(traceback.format_exception(failure.exc_value)))
    os.killpg(0, signal.SIGKILL)


def run(call: bytes, cards: Cards, events_path: Path) -> tuple[Any, str | None]:
    """In a fork: the result of the pickled call, or its traceback."""
    import torch

    from tools.rehearsal.mock import amd, nvidia, runtime

    events.start(events_path)
    # A job is too short to need collections, and the engine asks for many.
    gc.disable()
    gc.collect = lambda generation=2: 0
    threading.excepthook = _abandon
    runtime.set_card_count(cards.count)
    if cards.free_bytes is not None:
        runtime.set_free_memory(cards.free_bytes)
    (amd if torch.version.hip else nvidia).set_cards(cards)
    try:
        return pickle.loads(call)(), None
    except BaseException:
        return None, traceback.format_exc()
