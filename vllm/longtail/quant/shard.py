"""One rank's part of a quantized matrix: its shapes, and the scales that it needs.

Tensor parallelism may cut through a group or a block of scales, and fused layers may
join matrices in the middle of a block. So scales are repeated as they load, onto a grid
that no cut crosses: one row for each output, and groups that divide the shard.

Under activation order a rank's inputs would hold an uneven part of every group. So such
a matrix is split by its outputs instead, and the ranks exchange their inputs.
"""

import math
from dataclasses import dataclass, replace

import torch

from vllm.longtail.quant.formats import OUTPUTS, Scheme
from vllm.utils.math_utils import cdiv

_SIZE_MULTIPLE = 8
_SMALLEST_GROUP, _SMALLEST_FLOAT4_GROUP = 32, 16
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


def unsupported_group(
    stored: int | None, inputs: int, all_inputs: int, smallest: int = _SMALLEST_GROUP
) -> str | None:
    group = kernel_group_size(stored, inputs, all_inputs)
    if group == inputs or group >= smallest:
        return None
    if stored and stored % smallest:
        return (
            f"its groups of {stored} are not a multiple of {smallest}. "
            "Use a checkpoint with groups of 32, 64 or 128"
        )
    return (
        f"each rank has {inputs} of its inputs, which is not a multiple of "
        f"{smallest}. {_SMALLER_SHARDS}"
    )


@dataclass(frozen=True)
class Shard:
    name: str
    scheme: Scheme
    output_sizes: tuple[int, ...]  # of the matrices that it fuses
    inputs: int
    all_outputs: int  # the most that one tensor of the checkpoint has
    all_inputs: int
    ranks_with_all_inputs: int = 1  # more, once it is split by outputs instead

    def with_whole_groups(self) -> "Shard":
        ranks = self.all_inputs // self.inputs
        if not self.scheme.is_ordered or ranks == 1:
            return self
        return replace(
            self,
            output_sizes=(self.outputs // ranks,),
            inputs=self.all_inputs,
            ranks_with_all_inputs=ranks,
        )

    @property
    def is_split_by_outputs(self) -> bool:
        return self.ranks_with_all_inputs > 1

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
        scheme, ranks = self.scheme, self.ranks_with_all_inputs
        if ranks > 1 and self.all_outputs % ranks:
            return f"its {self.all_outputs} outputs do not divide among {ranks} ranks"
        shares_words = scheme.is_in_words and (
            scheme.format.zeros or scheme.format.packed_along == OUTPUTS
        )
        smallest = _SMALLEST_FLOAT4_GROUP if scheme.is_float4 else _SMALLEST_GROUP
        sides = self.inputs, self.outputs, *(self.output_sizes if shares_words else ())
        return unsupported_size(*sides) or unsupported_group(
            scheme.group_size, self.inputs, self.all_inputs, smallest
        )

    def expand_groups(self, stored: torch.Tensor) -> torch.Tensor:
        """Repeat a checkpoint's scales or zero points, before they are sharded."""
        scheme = self.scheme
        stored_size = scheme.group_size or self.all_inputs
        expected = cdiv(self.all_inputs, stored_size)
        if not scheme.is_in_words:
            stored = self._by_output(stored, expected)
        dim = -2 if scheme.format.is_transposed else -1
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

    def expand_global_scale(self, scale: torch.Tensor) -> torch.Tensor:
        """So that a rank gets one for each output, whichever side is cut."""
        ranks = self.all_inputs // self.inputs
        return scale.reshape(1, 1).expand(self.all_outputs, ranks)

    def _by_output(self, scales: torch.Tensor, groups: int) -> torch.Tensor:
        if scales.numel() == 1:
            return scales.reshape(1, 1).expand(self.all_outputs, groups)
        if scales.dim() < 2:
            return scales.reshape(-1, 1)
        if scales.dim() == 4:  # ModelOpt's blocks
            scales = scales[:, 0, :, 0]
        if self.scheme.block_rows > 1:
            scales = scales.repeat_interleave(self.scheme.block_rows, dim=-2)
        return scales[..., : self.all_outputs, :]
