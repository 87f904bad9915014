"""Registers `torch.ops.vllm.weight_only_linear`. torch.compile does not look inside an
op, so its cache cannot freeze the choice of a variant."""

import torch

from vllm.longtail.kernels import matmul
from vllm.longtail.quant import headroom
from vllm.utils.torch_utils import direct_register_custom_op


def _multiply(
    rows: torch.Tensor,
    columns: int,
    format: str,
    weight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    group_size: int,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None = None,
) -> torch.Tensor:
    """`gain` is headroom.py's, for bf16 rows whose kernels have failed on this card."""

    def product(rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        output, packed = _new_output(rows, columns), (weight, scales, zeros)
        matmul.linear(output, rows.contiguous(), format, *packed, group_size, bias)
        return output

    if gain is None or matmul.takes(rows.dtype, format, for_experts=False):
        return product(rows, bias)
    return headroom.linear(product, rows, gain, bias)


def _new_output(rows: torch.Tensor, columns: int, *unused: object) -> torch.Tensor:
    return rows.new_empty(rows.size(0), columns)


direct_register_custom_op("weight_only_linear", _multiply, fake_impl=_new_output)
