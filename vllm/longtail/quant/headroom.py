"""Lets a float32 or bfloat16 model use the float16 kernels, with no overflow.
On the matrix cores of AMD's and Hygon's chips, bfloat16 has kernels of its own instead.

An output is at most the length of the input row times that of a row of weights. Each
input row is divided by a power of two that brings this bound within float16, and the
result is multiplied by it again. Both steps are exact.
"""

from collections.abc import Callable

import torch

from vllm.longtail.quant.shard import Shard

_LIMIT = 2.0**15
_EXPONENT_BITS = 0x7F800000
_LARGEST_CODES = {"fp4": 6, "fp8": 448, "int4": 2**4, "int8": 2**8}
# Below this a row is as good as zero, and its factor would leave float32.
_SMALLEST_BOUND = 2.0**-100


def largest_gain(shard: Shard, scales: torch.Tensor) -> torch.Tensor:
    """A bound on the length of any row of weights. At least 1, for the input's sake."""
    largest_code = _LARGEST_CODES[shard.scheme.kernel_format]
    length = scales.norm(dim=-1).max()
    return (length * largest_code * shard.group_size**0.5).clamp(min=1)


def row_factors(rows: torch.Tensor, gain: torch.Tensor | float) -> torch.Tensor:
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
    bound = (lengths * gain).clamp(min=_SMALLEST_BOUND)
    power_below = (bound.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return power_below * (2 / _LIMIT)


def linear(
    multiply_halves: Callable[[torch.Tensor], torch.Tensor],
    rows: torch.Tensor,
    gain: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    factors = row_factors(rows, gain)
    output = multiply_halves((rows / factors).half()) * factors
    return (output if bias is None else output + bias).to(rows.dtype)
