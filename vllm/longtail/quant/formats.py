"""How each kind of checkpoint stores a quantized matrix, and how to read it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# Seen as [outputs, inputs], whichever way the checkpoint has it.
OUTPUTS, INPUTS = -2, -1


@dataclass(frozen=True)
class Format:
    weight: str  # the names of its tensors
    scales: str
    zeros: str | None = None
    is_transposed: bool = False
    packed_along: int | None = None  # None if each element holds one weight
    # For each of an element's values, the nibble that holds it.
    nibble_order: tuple[int, ...] | None = None
    # Of `weight`. Words hold unsigned integers, int8 signed ones, and uint8 E2M1.
    dtype: torch.dtype = torch.int32
    # The checkpoint spends a byte on each 4-bit weight. They are paired as they load.
    is_packed_on_load: bool = False
    # GPTQ's first version stores each zero point less one.
    zeros_less_one: bool = False
    # AutoGPTQ does so in a way that loses what follows a zero point of 0 in its word.
    may_lose_zeros: bool = False
    group_ids: str = "g_idx"  # each input's group, under activation order
    global_scale: str | None = None  # one for a whole matrix, beside `scales`
    divides_by_global_scale: bool = False
    scale_factor: int = 1  # the true scales over the stored ones


AWQ = Format("qweight", "scales", "qzeros", True, OUTPUTS, (0, 4, 1, 5, 2, 6, 3, 7))
GPTQ_V2 = Format("qweight", "scales", "qzeros", True, INPUTS)
GPTQ_V1 = replace(GPTQ_V2, zeros_less_one=True)
AUTOGPTQ = replace(GPTQ_V1, may_lose_zeros=True)
PACKED = Format(
    "weight_packed", "weight_scale", packed_along=INPUTS, group_ids="weight_g_idx"
)
INT8 = Format("weight", "weight_scale", dtype=torch.int8, group_ids="weight_g_idx")
INT4_IN_BYTES = replace(INT8, packed_along=INPUTS, is_packed_on_load=True)
# Hygon's kernels leave each weight in the high nibble of a byte.
SLIMQUANT = replace(INT8, packed_along=INPUTS, nibble_order=(1, 0), scale_factor=16)
FLOAT8 = Format("weight", "weight_scale", dtype=torch.float8_e4m3fn)
FLOAT8_BLOCKS = replace(FLOAT8, scales="weight_scale_inv")
MXFP4 = Format("weight", "weight_scale", packed_along=INPUTS, dtype=torch.uint8)
MXFP4_PACKED = replace(MXFP4, weight="weight_packed")
NVFP4 = replace(MXFP4, global_scale="weight_scale_2")
NVFP4_PACKED = replace(
    MXFP4_PACKED, global_scale="weight_global_scale", divides_by_global_scale=True
)
_FLOAT8_SCALES = (FLOAT8.scales, FLOAT8_BLOCKS.scales)


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantized."""

    format: Format
    bits: int
    group_size: int | None  # inputs to a scale; None for all of them
    block_rows: int = 1  # outputs to a scale
    is_symmetric: bool = True
    ignored: tuple[str, ...] = ()  # tensors of the checkpoint that we have no use for
    is_ordered: bool = False  # by activation, so that a group's inputs are scattered

    @property
    def is_float8(self) -> bool:
        return self.format.dtype == torch.float8_e4m3fn

    @property
    def is_float4(self) -> bool:
        return self.format.dtype == torch.uint8

    @property
    def is_in_words(self) -> bool:
        """Zero points are then packed too, along the outputs."""
        return self.format.dtype == torch.int32

    @property
    def kernel_format(self) -> str:
        """What the ops call these weights, once they are packed."""
        return f"{'fp' if self.is_float8 or self.is_float4 else 'int'}{self.bits}"

    @property
    def has_zero_points(self) -> bool:
        return self.format.zeros is not None and not self.is_symmetric

    @property
    def values_per_element(self) -> int:
        return 8 * self.format.dtype.itemsize // self.bits

    @property
    def scale_dtype(self) -> torch.dtype:
        """That in which scales wait to be packed. Those of 8-bit weights are often
        below float16's normal range."""
        if self.is_float4:
            return torch.float8_e4m3fn if self.format.global_scale else torch.uint8
        is_narrow = self.bits == 4 or self.format.is_transposed
        return torch.float16 if is_narrow else torch.float32


def read_codes(scheme: Scheme, stored: torch.Tensor) -> torch.Tensor:
    """[..., outputs, inputs], with a byte for each weight."""
    matrix = _outputs_first(scheme, stored)
    if (along := scheme.format.packed_along) is None:
        return matrix
    codes = _unpack(scheme, matrix, along)
    return (codes ^ 8).view(torch.int8) - 8 if stored.dtype == torch.int8 else codes


def read_scales(scheme: Scheme, stored: torch.Tensor) -> torch.Tensor:
    """[..., outputs, groups]."""
    return as_numbers(_outputs_first(scheme, stored))


def read_zeros(scheme: Scheme, stored: torch.Tensor) -> torch.Tensor:
    """[..., outputs, groups], as bytes that are signed if the codes are."""
    if not scheme.is_in_words:
        return stored
    if scheme.format.zeros_less_one:
        # Later writers subtract from the whole word, so a zero point of 0 borrows.
        stored = stored + {4: 0x11111111, 8: 0x01010101}[scheme.bits]
    return _unpack(scheme, _outputs_first(scheme, stored), OUTPUTS)


def two_to_a_byte(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., ::2] & 15) | (codes[..., 1::2] << 4)


def has_lost_zeros(scheme: Scheme, stored: torch.Tensor) -> bool:
    """AutoGPTQ's -1 sets every higher bit of the word. Only in the last place is that
    harmless."""
    if not (scheme.format.may_lose_zeros and scheme.has_zero_points):
        return False
    return bool((stored >> (32 - 2 * scheme.bits) == -1).any())


def as_numbers(scales: torch.Tensor) -> torch.Tensor:
    """MXFP4 holds each scale as its exponent's byte (ue8m0), and FP8 may."""
    is_exponent = scales.dtype == torch.uint8
    return (scales.view(torch.float8_e8m0fnu) if is_exponent else scales).float()


def with_numeric_scales(
    weights: Iterable[tuple[str, torch.Tensor]], model: "ModelConfig"
) -> Iterator[tuple[str, torch.Tensor]]:
    """For upstream's FP8 layers. Its 4-bit experts expect their scales as bytes."""
    for name, tensor in weights:
        is_bytes = name.endswith(_FLOAT8_SCALES) and tensor.dtype == torch.uint8
        yield name, as_numbers(tensor) if is_bytes and _is_fp8(name, model) else tensor


def _is_fp8(name: str, model: "ModelConfig") -> bool:
    stored = model.model_arch_config.quantization_config or {}
    experts = stored.get("store_dtype") or stored.get("expert_dtype") or "fp8"
    is_4_bit = experts != "fp8" and ".experts." in name
    return model.quantization == "fp8" and not is_4_bit


def _outputs_first(scheme: Scheme, stored: torch.Tensor) -> torch.Tensor:
    return stored.mT if scheme.format.is_transposed else stored


def _unpack(scheme: Scheme, words: torch.Tensor, along: int) -> torch.Tensor:
    # By bytes, since shifting whole words would take four bytes for each value.
    values = words.movedim(along, -1).unsqueeze(-1).contiguous().view(torch.uint8)
    if scheme.bits == 4:
        values = torch.stack((values & 15, values >> 4), dim=-1).flatten(-2)
    if order := scheme.format.nibble_order:
        values = values[..., list(order)]
    return values.flatten(-2).movedim(-1, along)
