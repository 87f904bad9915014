"""The codes and scales of NVFP4 and MXFP4, in the bits that csrc/quant/formats.h reads.

A group's scale is split in two. Its byte has an fp16's exponent and three bits of
mantissa, which hold both E4M3 and E8M0, and each column's largest is near fp16's. The
rest is one fp32 scale for the column, which kernels apply to the finished sum.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

Tensor = torch.Tensor

_LARGEST = 6
# A code's bits read as its value over this.
_CODE_FACTOR = 2.0**14
_TOP_EXPONENT = 15
_EXPONENT_BITS = 0x7F800000
_SCALE_SHIFT = 7
# Of an fp32 that is also such a byte.
_UNUSED_MANTISSA = 0x000FFFFF
# Below this a column is as good as zero, and dividing by it would leave float32.
_SMALLEST_SCALE = 2.0**-100
# For each of the four codes in 16 bits, the lowest bit of its magnitude, and its sign.
_PLACES = ((9, 15), (6, 12), (3, 14), (0, 13))


class Scales(NamedTuple):
    pairs: Tensor  # [..., columns, pairs of groups], of int16
    columns: Tensor  # [..., columns], of fp32


def split_scales(scales: Tensor, global_scales: Tensor | float) -> Scales:
    """`scales` is [..., columns, groups], of fp32 and not negative."""
    largest = scales.amax(dim=-1)
    weights = largest * global_scales * _LARGEST
    if not weights.half().isfinite().all():
        raise ValueError(
            "a quantization scale is NaN, or gives weights too large for float16, in "
            "which our kernels compute. Use another quantization of this model."
        )
    if (scales.view(torch.int32) & _UNUSED_MANTISSA)[scales >= _SMALLEST_SCALE].any():
        raise ValueError("the scales of fp4 weights must be E4M3 or E8M0 numbers")
    bits = largest.clamp(min=_SMALLEST_SCALE).view(torch.int32)
    unit = (bits & _EXPONENT_BITS).view(torch.float32) / 2**_TOP_EXPONENT
    halves = (scales / unit[..., None]).half()
    data = (halves.view(torch.int16) >> _SCALE_SHIFT).to(torch.uint8)
    pairs = _viewed_as(pad(data, (0, data.size(-1) % 2)), torch.int16)
    return Scales(pairs, unit * _CODE_FACTOR * global_scales)


def group_scales(pairs: Tensor) -> Tensor:
    """[..., groups] in fp16, with a spare one if their number is odd."""
    data = _viewed_as(pairs, torch.uint8)
    return data.short().bitwise_left_shift_(_SCALE_SHIFT).view(torch.half)


def encode(codes: Tensor) -> Tensor:
    """From a code in each byte to the bytes of their words."""
    pairs = codes.unflatten(-1, (-1, 4, 2))  # [..., word, pair, half]
    halves = torch.zeros_like(pairs[..., 0, :], dtype=torch.int16)
    for pair, (magnitude, sign) in zip(pairs.unbind(-2), _PLACES, strict=True):
        halves |= (pair & 7).short() << magnitude | (pair >> 3).short() << sign
    return _viewed_as(halves.flatten(-2), torch.uint8)


def decode(data: Tensor) -> Tensor:
    """From those bytes to the fp16 numbers that the kernels read them as."""
    halves = _viewed_as(data, torch.int16).unflatten(-1, (-1, 2))
    pairs = [
        (halves << 9 - magnitude) & 0x0E00 | (halves << 15 - sign) & -0x8000
        for magnitude, sign in _PLACES
    ]
    return torch.stack(pairs, dim=-2).flatten(-3).view(torch.half)


def _viewed_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """By way of one dimension, since one of size 1 may have any stride."""
    return tensor.contiguous().view(-1).view(dtype).view(*tensor.shape[:-1], -1)
