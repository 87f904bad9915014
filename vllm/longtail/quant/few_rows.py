"""Unquantized layers on AMD and Hygon chips.

A decode step multiplies each matrix by a few rows. rocBLAS is reported to do that at a
small part of an MI50's bandwidth, and upstream's own kernels for it need MFMA.

`linear` is the body of upstream's op `rocm_unquantized_gemm`. torch.compile does not
look inside that op, so the choice is made for the rows of each call, and a graph is
captured for one number of rows.
"""

import torch

from vllm.longtail import kernels
from vllm.longtail.common.device import wheel_kernel_families
from vllm.longtail.kernels import matmul

_FAMILY = "gcn"  # the only one that has few_row_matmul
_ALIGNMENT = 16


def replaces_rocm_gemm() -> bool:
    """The cpu wheel reaches the op only through `on_host_executor`."""
    return _FAMILY in wheel_kernel_families()


def on_host_executor(
    layer: torch.nn.Module,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    return torch.ops.vllm.rocm_unquantized_gemm(x, weight, bias)


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    if not (_takes_input(x) and takes_weights(weight, bias)):
        return torch.nn.functional.linear(x, weight, bias)
    kernels.load(_FAMILY)
    rows = x.reshape(-1, x.size(-1))
    if not _is_aligned(rows):
        rows = rows.clone(memory_format=torch.contiguous_format)
    output = x.new_empty(*x.shape[:-1], len(weight))
    products = output.view(-1, len(weight))
    matmul.linear(products, rows, "fp16", weight, None, None, 0, bias)
    return output


def takes_weights(weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    takes_bias = bias is None or (
        (bias.dtype, bias.shape, bias.stride()) == (torch.half, weight.shape[:1], (1,))
    )
    is_half = weight.dtype == torch.half
    return is_half and weight.numel() > 0 and _is_aligned(weight) and takes_bias


def _takes_input(x: torch.Tensor) -> bool:
    return x.dtype == torch.half and 0 < x.numel() <= matmul.MOST_FEW_ROWS * x.size(-1)


def _is_aligned(matrix: torch.Tensor) -> bool:
    row_bytes = matrix.size(-1) * matrix.element_size()
    is_on_boundaries = matrix.data_ptr() % _ALIGNMENT == row_bytes % _ALIGNMENT == 0
    return matrix.dim() == 2 and matrix.is_contiguous() and is_on_boundaries
