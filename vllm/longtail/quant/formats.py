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
    """Zero points are always packed into words along the outputs."""

    weight: str  # the names of its tensors
    scales: str
    zeros: str | None = None
    is_transposed: bool = False
    packed_along: int | None = None  # None for fp8
    # For each of a word's eight values, the nibble that holds it.
    nibble_order: tuple[int, ...] | None = None
    # GPTQ's first version stores each zero point less one.
    zeros_less_one: bool = False
    # AutoGPTQ does so in a way that loses what follows a zero point of 0 in its word.
    may_lose_zeros: bool = False


AWQ = Format("qweight", "scales", "qzeros", True, OUTPUTS, (0, 4, 1, 5, 2, 6, 3, 7))
GPTQ_V1 = Format("qweight", "scales", "qzeros", True, INPUTS, zeros_less_one=True)
AUTOGPTQ = replace(GPTQ_V1, may_lose_zeros=True)
GPTQ_V2 = Format("qweight", "scales", "qzeros", True, INPUTS)
PACKED = Format("weight_packed", "weight_scale", "weight_zero_point", False, INPUTS)
PACKED_SYMMETRIC = Format("weight_packed", "weight_scale", None, False, INPUTS)
FLOAT8 = Format("weight", "weight_scale")
FLOAT8_BLOCKS = Format("weight", "weight_scale_inv")
_FLOAT8_SCALES = (FLOAT8.scales, FLOAT8_BLOCKS.scales)


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized."""

    format: Format
    bits: int
    group_size: int | None  # inputs to a scale; None for all of them
    block_rows: int = 1  # outputs to a scale
    is_symmetric: bool = True
    ignored: tuple[str, ...] = ()  # tensors of the checkpoint that we have no use for

    @property
    def is_float8(self) -> bool:
        return self.format.packed_along is None

    @property
    def kernel_format(self) -> str:
        """What the ops call these weights, once they are packed."""
        return "fp8" if self.is_float8 else f"int{self.bits}"

    @property
    def has_zero_points(self) -> bool:
        return self.format.zeros is not None and not self.is_symmetric

    @property
    def values_per_word(self) -> int:
        return 32 // self.bits


def read_codes(scheme: Scheme, stored: torch.Tensor) -> torch.Tensor:
    """[..., outputs, inputs], as unsigned bytes or fp8."""
    matrix = _outputs_first(scheme, stored)
    along = scheme.format.packed_along
    return matrix if along is None else _unpack(scheme, matrix, along)


def read_scales(scheme: Scheme, stored: torch.Tensor) -> torch.Tensor:
    """[..., outputs, groups]."""
    return _outputs_first(scheme, stored)


def read_zeros(scheme: Scheme, stored: torch.Tensor) -> torch.Tensor:
    """[..., outputs, groups], as unsigned bytes."""
    if scheme.format.zeros_less_one:
        # Later writers subtract from the whole word, so a zero point of 0 borrows.
        stored = stored + {4: 0x11111111, 8: 0x01010101}[scheme.bits]
    return _unpack(scheme, _outputs_first(scheme, stored), OUTPUTS)


def has_lost_zeros(scheme: Scheme, stored: torch.Tensor) -> bool:
    """AutoGPTQ's -1 sets every higher bit of the word. Only in the last place is that
    harmless."""
    if not (scheme.format.may_lose_zeros and scheme.has_zero_points):
        return False
    return bool((stored >> (32 - 2 * scheme.bits) == -1).any())


def as_numbers(scales: torch.Tensor) -> torch.Tensor:
    """An FP8 checkpoint may hold each scale as its exponent's byte (ue8m0)."""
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
