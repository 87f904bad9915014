"""One call of a kernel, and how its output is judged."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from vllm.longtail.kernels.testing.errors import relative_error

Tensor = torch.Tensor

# Of the largest output in a row. fp16 rounds each weight and output by 0.0005.
TOLERANCE = 0.004
# cuBLAS may add partial sums in fp16, and Triton's kernels round between their steps.
LIBRARY_TOLERANCE = 0.02

# The op of the twins that have a kernel of ours in front of the library.
DEQUANTIZE = "dequantize"

_RUNS = 3
_BORDER_BYTES, _BORDER_BYTE = 4096, 0xA5


@dataclass(frozen=True)
class Case:
    """All is made on the CPU, so that a broken library cannot fail a kernel of ours."""

    group: str  # the row of `vllm doctor` that it counts towards
    call: Callable[..., object]  # takes `output` and then `arguments`, on the card
    output: Tensor  # as it is before the call
    arguments: tuple[object, ...]
    expected: Tensor
    tolerance: float = TOLERANCE


@dataclass(frozen=True)
class Kernel:
    name: str
    op: str  # the kernels of an op are given up together, if they keep crashing
    # Given the number of multiprocessors to fill. Picklable, for the child.
    cases: Callable[[int], Iterator[Case]]
    # A library compiles or loads code at a first call, and need not repeat its bits.
    calls_library: bool = False
    # Whether no model can be served without it.
    is_required: bool = False

    @property
    def is_last_resort(self) -> bool:
        return self.calls_library and self.op != DEQUANTIZE


@dataclass(frozen=True)
class Error:
    group: str
    error: float | None  # None if the output is not finite
    tolerance: float


@dataclass(frozen=True)
class Result:
    name: str
    failure: str | None  # ends a sentence whose subject is the kernel
    errors: tuple[Error, ...] = ()
    printed: tuple[str, ...] = ()  # where native code names the cause of a crash


def check(
    kernel: Kernel,
    device: str,
    multiprocessors: int,
    watch: Callable[[bool], None] = lambda is_launching: None,
) -> Result:
    """`watch` learns when the card is given work, and when it has finished."""
    errors, failure = [], None
    for case in kernel.cases(multiprocessors):
        watch(True)
        framed = _run(case, device)
        watch(False)
        error = relative_error(_inside(framed[0], case.output), case.expected)
        errors.append(
            Error(case.group, error if math.isfinite(error) else None, case.tolerance)
        )
        if error > case.tolerance:
            failure = "gave wrong results"
        elif not all(map(_has_its_borders, framed)):
            failure = failure or "wrote outside its output"
        elif not kernel.calls_library and not all(map(framed[0].equal, framed[1:])):
            failure = failure or "gave other bits on a later run"
        elif any(
            relative_error(_inside(each, case.output), case.expected) > case.tolerance
            for each in framed[1:] * kernel.calls_library
        ):
            failure = "gave wrong results"
    return Result(kernel.name, failure, tuple(errors))


def _run(case: Case, device: str) -> list[Tensor]:
    """The output's bytes between two borders, after each run."""
    arguments = [
        _moved(each, device) if isinstance(each, Tensor) else each
        for each in case.arguments
    ]
    border = torch.full([_BORDER_BYTES], _BORDER_BYTE, dtype=torch.uint8)
    inside = case.output.contiguous().view(torch.uint8).flatten()
    before = torch.cat([border, inside, border])
    runs = [before.to(device, copy=True) for _ in range(_RUNS)]
    for framed in runs:
        case.call(_inside(framed, case.output), *arguments)
    return [framed.cpu() for framed in runs]


def _inside(framed: Tensor, like: Tensor) -> Tensor:
    return framed[_BORDER_BYTES:-_BORDER_BYTES].view(like.dtype).view(like.shape)


def _has_its_borders(framed: Tensor) -> bool:
    borders = torch.cat([framed[:_BORDER_BYTES], framed[-_BORDER_BYTES:]])
    return bool((borders == _BORDER_BYTE).all())


def _moved(tensor: Tensor, device: str) -> Tensor:
    """With its strides, and with what lies between its rows."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return storage.to(device).view(tensor.dtype).as_strided(*layout)
