"""Models upstream's Triton attention as we model ours, from its sm70 SASS."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.sass_model import bound_loop
from benchmarks.shapes import Model
from tools.base.errors import BuildError
from tools.binaries.sass import disassemble
from tools.rehearsal.mocked_machine import MockedMachine
from tools.sm70.toolkit import find_toolkit
from vllm.longtail.kernels.testing.attention import Batch, Shape
from vllm.longtail.tuning import triton_calls


@dataclass(frozen=True)
class UpstreamEstimate:
    rate: float
    pipe: str
    spills: bool


def run_triton_attention(shape: Shape) -> None:
    batch = Batch(shape, "cuda")
    triton_calls.attend(
        batch.query.contiguous().clone(), *triton_calls.inputs_of(batch)
    )


def triton_attention(
    v100: MockedMachine, model: Model, is_prefill: bool
) -> UpstreamEstimate:
    """FLOPs per second in prefill; bytes of fp16 cache per second in decode."""
    shape = model.attention(1, 32 if is_prefill else 1, 32)
    record = v100.run(run_triton_attention, shape)
    if record.error:
        raise BuildError(f"upstream's Triton attention did not run:\n{record.error}")
    name = "kernel_unified_attention"
    [compiled] = (each for each in record.events["triton"] if each["name"] == name)
    folder, constants = Path(compiled["folder"]), compiled["constants"]
    [kernel] = disassemble(folder / f"{name}.cubin", find_toolkit().cuobjdump)
    warps = json.loads((folder / f"{name}.json").read_text())["num_warps"]

    tile = constants["TILE_SIZE"] * model.head_size
    rows = constants["BLOCK_Q"] * shape.group
    work = 4 * rows * tile if is_prefill else 2 * tile * torch.half.itemsize
    bound = bound_loop(kernel.hot_loop("FFMA"))
    return UpstreamEstimate(
        bound.per_second(work / warps), bound.limiting_pipe, kernel.spills
    )
