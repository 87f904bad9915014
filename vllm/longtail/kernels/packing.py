"""Quantized weights as csrc/quant/params.h lays them out, and back."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from vllm.longtail.kernels import fp4

Tensor = torch.Tensor

PANEL_COLUMNS = 32
_STEP_SIZE = 32
_PIECE_BYTES = 16
_COLUMN_SCALE_ROWS = 2
# The kernels read an 8-bit code as its value over this.
_BYTE_FACTOR = 256
_FLOAT8_NAN = 0x7F
# For each quantized format, the dtype of its codes and that of its packed weights.
_DTYPES = {
    "int4": (torch.uint8, torch.int32),
    "int8": (torch.uint8, torch.uint8),
    "fp4": (torch.uint8, torch.int32),
    "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fn),
}
FORMATS = (*_DTYPES, "fp16")
_MIDDLE_CODES = {"int4": 8, "int8": 128}


@dataclass(frozen=True)
class PackedWeights:
    weight: Tensor
    scales: Tensor
    zeros: Tensor | None


def pack(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    format: str,
    global_scales: Tensor | None = None,
) -> PackedWeights:
    """Pack weights whose value is (code - zero) * scale.

    `codes` is [..., columns, inner], with one in each byte. `scales` and `zeros` are
    [..., columns, groups]. Integer codes and their zeros are both unsigned or both
    signed. With no zeros, the middle code stands for 0. NVFP4's `global_scales`
    broadcast to [..., columns], and multiply the weights too.
    """
    code_dtype, packed_dtype = _DTYPES[format]
    if codes.dtype == torch.int8 and format in _MIDDLE_CODES:
        codes = codes.view(torch.uint8) + _MIDDLE_CODES[format]
        zeros = None if zeros is None else zeros.short() + _MIDDLE_CODES[format]
    if codes.dtype != code_dtype:
        raise ValueError(f"cannot pack {format} weights held as {codes.dtype}")
    if global_scales is not None and format != "fp4":
        raise ValueError(f"{format} weights take no global scales")
    if zeros is not None and not 0 <= zeros.min().item() <= zeros.max().item() <= 255:
        raise ValueError("a zero point is outside 0 to 255: the checkpoint is damaged")

    data = _encode(codes.view(torch.uint8), format)
    weight = _by_panel(data).unflatten(-1, (-1, _PIECE_BYTES)).transpose(-3, -2)
    return PackedWeights(
        weight.contiguous().view(packed_dtype),
        _pack_fp4_scales(scales.float(), global_scales)
        if format == "fp4"
        else _pack_half_scales(scales.float(), format),
        None if zeros is None else _by_panel(zeros.byte()).mT.contiguous(),
    )


def _encode(codes: Tensor, format: str) -> Tensor:
    """The bytes of each column, in whole steps."""
    if format == "fp8" and ((codes & _FLOAT8_NAN) == _FLOAT8_NAN).any():
        raise ValueError("the fp8 weights hold NaN. Download the checkpoint again.")
    if format in ("int4", "fp4") and (codes > 15).any():
        raise ValueError(
            f"a weight does not fit the 4 bits of {format}. Check the number of bits "
            "in the quantization_config of config.json."
        )
    codes = pad(codes, (0, -codes.shape[-1] % _STEP_SIZE))
    if format == "fp4":
        return fp4.encode(codes)
    return _two_to_a_byte(codes) if format == "int4" else codes


def _pack_half_scales(scales: Tensor, format: str) -> Tensor:
    halves = (scales * (1 if format == "int4" else _BYTE_FACTOR)).half()
    if not halves.isfinite().all():
        raise ValueError(
            "a quantization scale is NaN, or too large for float16, in which our "
            "kernels compute. Use another quantization of this model."
        )
    return _by_panel(halves).mT.contiguous()


def _pack_fp4_scales(scales: Tensor, global_scales: Tensor | None) -> Tensor:
    if (scales < 0).any():
        raise ValueError("an fp4 scale is negative: the checkpoint is damaged")
    factors = 1.0 if global_scales is None else global_scales.float()
    pairs, columns = fp4.split_scales(scales.abs(), factors)
    first_rows = _by_panel(columns[..., None])[..., 0].contiguous().view(torch.int16)
    first_rows = first_rows.unflatten(-1, (_COLUMN_SCALE_ROWS, PANEL_COLUMNS))
    return torch.cat([first_rows, _by_panel(pairs).mT], dim=-2).contiguous()


def unpack(
    format: str,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    columns: int,
    inner: int,
) -> Tensor:
    """[..., columns, inner] in fp16, as the `dequantize` op writes them."""
    data = weight.view(torch.uint8).transpose(-3, -2).flatten(-2).flatten(-3, -2)
    if format == "fp4":
        first_rows = scales[..., :_COLUMN_SCALE_ROWS, :].flatten(-3).contiguous()
        pairs = _by_column(scales[..., _COLUMN_SCALE_ROWS:, :])
        values = _scaled(fp4.decode(data), fp4.group_scales(pairs), None, group_size)
        values *= first_rows.view(torch.float32)[..., None]
    elif format == "fp8":
        # The sign, exponent and mantissa go to their places in an fp16.
        bits = data.view(torch.int8).short().bitwise_left_shift_(7)
        values = bits.bitwise_and_(~0x4000).view(torch.half)
        values = _scaled(values, _by_column(scales), None, group_size)
    else:
        values = (_one_to_a_byte(data) if format == "int4" else data).half()
        if zeros is None:
            values -= _MIDDLE_CODES[format]
        points = None if zeros is None else _by_column(zeros)
        if format == "int8":
            values /= _BYTE_FACTOR
            points = None if points is None else points.half() / _BYTE_FACTOR
        values = _scaled(values, _by_column(scales), points, group_size)
    return values[..., :columns, :inner]


def _scaled(
    values: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int
) -> Tensor:
    """In place, unless the last group is short."""
    groups = scales.size(-1)
    if groups > 1 and (missing := groups * group_size - values.size(-1)):
        values = pad(values, (0, missing))
    grouped = values.unflatten(-1, (groups, -1))
    if zeros is not None:
        grouped -= zeros[..., None]
    grouped *= scales[..., None]
    return values


def _by_column(per_group: Tensor) -> Tensor:
    """[..., panel, n, column] as [..., columns, n]."""
    return per_group.mT.flatten(-3, -2)


def _one_to_a_byte(data: Tensor) -> Tensor:
    words = data.unflatten(-1, (-1, 2, 2)).mT  # [..., word, quad, half]
    return torch.stack([words & 15, words >> 4], dim=-2).flatten(-4)


def _two_to_a_byte(codes: Tensor) -> Tensor:
    """Each word's nibbles get elements 0, 2, 4, 6, 1, 3, 5, 7."""
    words = codes.unflatten(-1, (-1, 2, 2, 2))  # element = 4 * quad + 2 * nibble + half
    packed = words[..., 0, :] | (words[..., 1, :] << 4)  # [..., word, quad, half]
    return packed.mT.flatten(-3)


def _by_panel(matrix: Tensor) -> Tensor:
    """[..., columns, n] as [..., panel, column, n], padded with zeros."""
    padded = pad(matrix, (0, 0, 0, -matrix.shape[-2] % PANEL_COLUMNS))
    return padded.unflatten(-2, (-1, PANEL_COLUMNS))
