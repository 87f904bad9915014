"""One rank's part of a quantized matrix: its shapes, and the scales that it needs.

Tensor parallelism may cut through a group or a block of scales, and fused layers may
join matrices in the middle of a block. So scales are repeated as they load, onto a grid
that no cut crosses: one row for each output, and groups that divide the shard.
"""

import math
from dataclasses import dataclass

import torch

from vllm.longtail.quant.formats import OUTPUTS, Scheme, as_numbers
from vllm.utils.math_utils import cdiv

_SIZE_MULTIPLE = 8
_SMALLEST_GROUP = 32
_SMALLER_SHARDS = "If tensor parallelism cuts it so, lower --tensor-parallel-size"


def unsupported_size(*sizes: int) -> str | None:
    for size in sizes:
        if size % _SIZE_MULTIPLE:
            return (
                f"it has a side of {size}, which is not a multiple of "
                f"{_SIZE_MULTIPLE}. {_SMALLER_SHARDS}"
            )
    return None


def kernel_group_size(stored: int | None, inputs: int, all_inputs: int) -> int:
    """The largest group that the kernel takes and that lies within a stored one."""
    group = min(stored or all_inputs, all_inputs)
    if inputs < all_inputs:
        group = math.gcd(group, inputs)
    return group if group == inputs else group & -group


def unsupported_group(stored: int | None, inputs: int, all_inputs: int) -> str | None:
    group = kernel_group_size(stored, inputs, all_inputs)
    if group == inputs or group >= _SMALLEST_GROUP:
        return None
    if stored and stored % _SMALLEST_GROUP:
        return (
            f"its groups of {stored} are not a multiple of {_SMALLEST_GROUP}. "
            "Use a checkpoint with groups of 32, 64 or 128"
        )
    return (
        f"each rank has {inputs} of its inputs, which is not a multiple of "
        f"{_SMALLEST_GROUP}. {_SMALLER_SHARDS}"
    )


@dataclass(frozen=True)
class Shard:
    name: str
    scheme: Scheme
    output_sizes: tuple[int, ...]  # of the matrices that it fuses
    inputs: int
    all_outputs: int  # the most that one tensor of the checkpoint has
    all_inputs: int

    @property
    def outputs(self) -> int:
        return sum(self.output_sizes)

    @property
    def group_size(self) -> int:
        return kernel_group_size(self.scheme.group_size, self.inputs, self.all_inputs)

    @property
    def groups(self) -> int:
        return cdiv(self.inputs, self.group_size)

    def unsupported_reason(self) -> str | None:
        """Why the kernels cannot take it, and the remedy."""
        layout = self.scheme.format
        shares_words = layout.zeros or layout.packed_along == OUTPUTS
        return unsupported_size(
            self.inputs, self.outputs, *(self.output_sizes if shares_words else ())
        ) or unsupported_group(self.scheme.group_size, self.inputs, self.all_inputs)

    def expand_groups(self, stored: torch.Tensor) -> torch.Tensor:
        """Repeat a checkpoint's scales or zero points, before they are sharded."""
        scheme = self.scheme
        if scheme.is_float8:
            stored = self._by_output(as_numbers(stored))
        dim = -2 if scheme.format.is_transposed else -1
        stored_size = scheme.group_size or self.all_inputs
        expected = cdiv(self.all_inputs, stored_size)
        if stored.dim() < 2 or stored.size(dim) != expected:
            raise ValueError(
                f"{self.name} has scales or zero points of shape {list(stored.shape)}, "
                f"but its quantization_config means {expected} groups to an output. "
                "Correct the group size in config.json."
            )
        if stored_size == self.group_size:
            return stored
        starts = torch.arange(0, self.all_inputs, self.group_size, device=stored.device)
        return stored.index_select(dim, starts // stored_size)

    def _by_output(self, scales: torch.Tensor) -> torch.Tensor:
        if self.scheme.group_size is None and scales.numel() == 1:
            return scales.reshape(1, 1).expand(self.all_outputs, 1)
        if scales.dim() < 2:
            return scales.reshape(-1, 1)
        rows = scales.repeat_interleave(self.scheme.block_rows, dim=-2)
        return rows[..., : self.all_outputs, :]
