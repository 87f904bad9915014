"""torch.compile. It is shown "cuda" tensors, so inductor writes the Triton kernels that
it would write for the card; they are compiled and run like any others."""

import dataclasses
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch._dynamo.aot_compile
import torch._inductor.compile_fx
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime.triton_heuristics import (
    CachingAutotuner,
    StaticTritonCompileResult,
)
from torch._inductor.scheduler import Scheduler
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from tools.rehearsal.mock import memory
from tools.rehearsal.mock.runtime import constant, nothing, replace
from tools.rehearsal.mock.tensors import CardTensors

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

_guards: Any = torch._C._dynamo.guards


def unmocked(function: Callable[..., Any]) -> Callable[..., Any]:
    """For work that is not the card's. Tracing, for one, works on fake tensors, and
    would take our mode for part of the model."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(_get_current_function_mode(), CardTensors):
            return function(*args, **kwargs)
        with _pop_mode_temporarily():
            return function(*args, **kwargs)

    return call


def _caching_in(folder: str, compile_fx: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM gives inductor a cache for each model's path, and no path comes twice."""

    @wraps(compile_fx)
    def call(*args: Any, **kwargs: Any) -> Any:
        os.environ[_CACHE_VARIABLE] = folder
        return compile_fx(*args, **kwargs)

    return call


def _describing_the_card(describe: Callable[..., Any]) -> Callable[..., Any]:
    def describe_tensor(self: Any, tensor: torch.Tensor, **options: Any) -> Any:
        description = describe(self, tensor, **options)
        if (card := memory.card_of(tensor)) is None:
            return description
        return dataclasses.replace(description, device=torch.device("cuda", card))

    return describe_tensor


def _allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    tensor = _guards._empty_strided_cpu(size, stride, dtype)
    memory.mark_uninitialized(tensor)
    return memory.place(tensor)


def _prefer_few_programs(self: Any, launcher: Any, *args: Any, **kwargs: Any) -> float:
    return 1 / launcher.config.kwargs.get("XBLOCK", 1)


def install() -> None:
    for module, name in (
        (torch._dynamo.convert_frame, "_compile"),
        (torch._dynamo.aot_compile, "aot_compile_fullgraph"),
        (torch._inductor.compile_fx, "compile_fx"),
    ):
        replace(module, **{name: unmocked(getattr(module, name))})
    inductor = torch._inductor.compile_fx
    kept = _caching_in(os.environ[_CACHE_VARIABLE], inductor.compile_fx)
    replace(inductor, compile_fx=kept)
    replace(_guards.RootGuardManager, add_torch_function_mode_stack_guard=nothing)
    replace(_guards, _empty_strided_cuda=_allocate)
    describe = _describing_the_card(MetaTensorDescriber.describe_tensor)
    replace(MetaTensorDescriber, describe_tensor=describe)
    # Without these, even a fake tensor needs CUDA's driver.
    replace(FakeTensorMode, avoid_device_init=True)
    replace("torch._subclasses.fake_tensor", init_gpu_context=nothing)
    # Launch through Triton's driver, not straight through CUDA's.
    replace("torch._inductor.runtime.triton_helpers", set_driver_to_gpu=nothing)
    # Not by inductor's setting, which the threads that load a cached model do not see.
    replace(StaticTritonCompileResult, can_statically_launch=staticmethod(nothing))
    torch._inductor.config.compile_threads = 1
    # Folding makes real tensors on the card, as for DeepSeek's router on AMD's chips.
    replace(joint_graph, constant_fold_uniform_value=nothing)
    # There is nothing to time: every candidate is compiled, and one is taken.
    replace(CachingAutotuner, bench=_prefer_few_programs)
    replace(PythonWrapperCodegen, generate_and_run_autotune_block=nothing)
    replace(Scheduler, speedup_by_combo_kernel=constant(True))


@unmocked
def trace_patterns() -> None:
    """Inductor does this on first use, in a way that needs a card in inference mode."""
    joint_graph.lazy_init(torch.device("cuda", 0))
