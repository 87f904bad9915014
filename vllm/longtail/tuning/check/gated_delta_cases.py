"""The check of each gated-delta variant, and of upstream's Triton kernels."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from vllm.longtail.kernels import gated_delta, loaded_family
from vllm.longtail.kernels.testing.gated_delta import DeltaBatch, DeltaShape
from vllm.longtail.tuning.check.case import LIBRARY_TOLERANCE, Case, Kernel

Tensor = torch.Tensor

_GROUP = "gated delta"
_LENGTHS, _CHECKPOINTS = (70, 5), (64, 0)


def kernels() -> Iterator[Kernel]:
    if loaded_family() == "volta":
        for variant in gated_delta.variants():
            yield Kernel(variant, _GROUP, partial(_ours, variant))


def twins() -> Iterator[Kernel]:
    if loaded_family() == "volta":
        name = gated_delta.TRITON
        yield Kernel(name, name, _tritons, calls_library=True)


def _ours(variant: str, multiprocessors: int) -> Iterator[Case]:
    # The widest variant then has two blocks for each multiprocessor.
    key_heads = math.ceil(multiprocessors / 4)
    batch = DeltaBatch(DeltaShape(_LENGTHS, key_heads, 2 * key_heads))
    blank, expected = batch.new_result(), batch.reference()
    op = partial(torch.ops.longtail.gated_delta_prefill, variant=variant)
    arguments = blank.final_state, *batch.arguments
    yield Case(_GROUP, op, blank.output, arguments, expected.output)

    def write_states(states: Tensor, output: Tensor, *inputs: object) -> None:
        op(output, states[0], *inputs[:-1], states[1], inputs[-1])

    checkpoints = batch.reference(most_tokens=_CHECKPOINTS[0]).final_state
    checkpoints[1] = torch.nan
    offsets = torch.tensor(_CHECKPOINTS, dtype=torch.int32)
    yield Case(
        *(_GROUP, write_states, torch.full((2, *batch.state_shape), torch.nan)),
        (blank.output, *batch.arguments, offsets),
        torch.stack([expected.final_state, checkpoints]),
    )


def _tritons(multiprocessors: int) -> Iterator[Case]:
    from vllm.longtail.gated_delta.twin import triton_prefill

    def write_output(output: Tensor, *arguments: object) -> None:
        output.copy_(triton_prefill(*arguments)())  # type: ignore[arg-type]

    batch = DeltaBatch(DeltaShape(_LENGTHS, 2, 4))
    yield Case(
        *("Triton gated delta", write_output, batch.new_result().output),
        *(batch.arguments, batch.reference().output, LIBRARY_TOLERANCE),
    )
