"""Triton's driver. Every kernel is really compiled for the card and held to its limits;
a launch then runs the kernel's source in Triton's interpreter."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tools.rehearsal import events
from tools.rehearsal.machine import Card
from tools.rehearsal.mock import graphs, interpreter, memory
from tools.rehearsal.mock.runtime import constant, nothing, replace

_NOT_TRIED = [float("inf")] * 3
# A launcher's arguments between the grid and the kernel's own.
_LAUNCH_HEADER = 6


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._function: JITFunction = source.fn

    def __call__(self, x: int, y: int, z: int, *arguments: Any) -> None:
        arguments = arguments[_LAUNCH_HEADER:]
        name = self._function.__name__
        for tensor in memory.tensors_in(arguments):
            if tensor.numel() and memory.card_of(tensor) is None:
                raise ValueError(f"the Triton kernel {name} was given a host tensor")
        events.note("launch", name)
        graphs.launch(partial(interpreter.run, self._function, (x, y, z), arguments))


def _driver(card: Card) -> SimpleNamespace:
    properties = {
        "max_shared_mem": card.shared_memory_bytes,
        "multiprocessor_count": card.multiprocessors,
        "max_num_regs": 65536,
        "warpSize": card.warp_size,
    }
    return SimpleNamespace(
        get_current_target=constant(GPUTarget(*card.triton_target, card.warp_size)),
        get_current_device=torch.cuda.current_device,
        get_current_stream=constant(0),
        get_active_torch_device=lambda: torch.device("cuda", memory.selected_card),
        get_device_interface=constant(torch.cuda),
        get_benchmarker=constant(_benchmark),
        launcher_cls=_Launcher,
        utils=SimpleNamespace(
            get_device_properties=constant(properties),
            # The module, the function, registers, spills and the most threads.
            load_binary=constant((1, 1, 32, 0, 1024)),
            unload_module=nothing,
        ),
    )


def _benchmark(call: Any, quantiles: Any) -> list[float]:
    with interpreter.paused():
        call()
    return [1.0] * len(quantiles)


def _take_first_fit(bench: Any) -> Any:
    """Autotuning stops at a configuration that fits: there is nothing to time."""

    def bench_until_one_fits(self: Any, *args: Any, config: Any, **meta: Any) -> Any:
        # `nargs` is a new dict for each round of tuning.
        if getattr(self, "_fitted", None) is self.nargs:
            return _NOT_TRIED
        timings = bench(self, *args, config=config, **meta)
        if timings != _NOT_TRIED:
            self._fitted = self.nargs
        return timings

    return bench_until_one_fits


def _note_compilation(card: Card, src: Any, metadata: Any, **event: Any) -> None:
    files = event["metadata_group"]
    ir = next(Path(path) for name, path in files.items() if name.endswith(".ttir"))
    types = set(re.findall(r"(?:\b|(?<=\dx))(?:bf16|f8E\w+)\b", ir.read_text()))
    names = src.fn.arg_names
    events.note(
        "triton",
        metadata["name"],
        constants={names[path[0]]: value for path, value in src.constants.items()},
        shared_memory=metadata["shared"],
        missing_types=sorted(types.intersection(card.missing_triton_types)),
        folder=ir.parent,
    )


def install(card: Card) -> None:
    triton.runtime.driver.set_active(_driver(card))
    # Inductor would ask the card, whose chip may be one that this Triton does not know.
    architecture = staticmethod(constant(card.triton_target[1]))
    replace(CudaInterface, get_compute_capability=architecture)
    triton.knobs.compilation.listener = partial(_note_compilation, card)
    replace(Autotuner, _bench=_take_first_fit(Autotuner._bench))
