"""Quantized weights as csrc/quant/params.h lays them out, and back."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

PANEL_COLUMNS = 32
_STEP_SIZE = 32
_PIECE_BYTES = 16
# The kernel reads an E4M3 byte as its value over this.
_FLOAT8_FACTOR = 256
_FLOAT8_NAN = 0x7F
# For each quantized format, the dtype of its codes and that of its packed weights.
_DTYPES = {
    "int4": (torch.uint8, torch.int32),
    "int8": (torch.uint8, torch.uint8),
    "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fn),
}
FORMATS = (*_DTYPES, "fp16")


@dataclass(frozen=True)
class PackedWeights:
    weight: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None


def pack(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, format: str
) -> PackedWeights:
    """Pack weights whose value is (code - zero) * scale.

    `codes` is [..., columns, inner], of unsigned bytes or float8_e4m3fn. `scales` and
    `zeros` are [..., columns, groups]. With no zeros, the middle code stands for 0.
    """
    is_float8 = format == "fp8"
    code_dtype, packed_dtype = _DTYPES[format]
    if codes.dtype != code_dtype:
        raise ValueError(f"cannot pack {format} weights held as {codes.dtype}")
    data = codes.view(torch.uint8)
    if is_float8 and ((data & _FLOAT8_NAN) == _FLOAT8_NAN).any():
        raise ValueError("the fp8 weights hold NaN. Download the checkpoint again.")
    half_scales = (scales.float() * (_FLOAT8_FACTOR if is_float8 else 1)).half()
    if not half_scales.isfinite().all():
        raise ValueError(
            "a quantization scale is NaN, or too large for float16, in which our "
            "kernels compute. Use another quantization of this model."
        )
    if zeros is not None and not 0 <= zeros.min().item() <= zeros.max().item() <= 255:
        raise ValueError("a zero point is outside 0 to 255: the checkpoint is damaged")

    data = pad(data, (0, -data.shape[-1] % _STEP_SIZE))
    if format == "int4":
        data = _two_to_a_byte(data)
    weight = _by_panel(data).unflatten(-1, (-1, _PIECE_BYTES)).transpose(-3, -2)
    return PackedWeights(
        weight.contiguous().view(packed_dtype),
        _by_panel(half_scales).mT.contiguous(),
        None if zeros is None else _by_panel(zeros.byte()).mT.contiguous(),
    )


def unpack(
    format: str,
    weight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    group_size: int,
    columns: int,
    inner: int,
) -> torch.Tensor:
    """[..., columns, inner] in fp16, with just the values that the kernels multiply."""
    data = weight.view(torch.uint8).transpose(-3, -2).flatten(-2).flatten(-3, -2)
    if format == "fp8":
        # The sign, exponent and mantissa go to their places in an fp16.
        bits = data.view(torch.int8).short().bitwise_left_shift_(7)
        values = bits.bitwise_and_(~0x4000).view(torch.half)
    else:
        values = (_one_to_a_byte(data) if format == "int4" else data).half()

    groups = scales.size(-2)
    if groups > 1 and (missing := groups * group_size - values.size(-1)):
        values = pad(values, (0, missing))
    grouped = values.unflatten(-1, (groups, -1))
    if zeros is not None:
        grouped -= zeros.mT.flatten(-3, -2)[..., None]
    elif format != "fp8":
        grouped -= 8 if format == "int4" else 128
    grouped *= scales.mT.flatten(-3, -2)[..., None]
    return values[..., :columns, :inner]


def _one_to_a_byte(data: torch.Tensor) -> torch.Tensor:
    words = data.unflatten(-1, (-1, 2, 2)).mT  # [..., word, quad, half]
    return torch.stack([words & 15, words >> 4], dim=-2).flatten(-4)


def _two_to_a_byte(codes: torch.Tensor) -> torch.Tensor:
    """Each word's nibbles get elements 0, 2, 4, 6, 1, 3, 5, 7."""
    words = codes.unflatten(-1, (-1, 2, 2, 2))  # element = 4 * quad + 2 * nibble + half
    packed = words[..., 0, :] | (words[..., 1, :] << 4)  # [..., word, quad, half]
    return packed.mT.flatten(-3)


def _by_panel(matrix: torch.Tensor) -> torch.Tensor:
    """[..., columns, n] as [..., panel, column, n], padded with zeros."""
    padded = pad(matrix, (0, 0, 0, -matrix.shape[-2] % PANEL_COLUMNS))
    return padded.unflatten(-2, (-1, PANEL_COLUMNS))
