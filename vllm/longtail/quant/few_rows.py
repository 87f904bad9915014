"""Unquantized layers on AMD and Hygon chips.

A decode step multiplies each matrix by a few rows. rocBLAS is reported to do that at a
small part of an MI50's bandwidth, and upstream's own kernels for it need MFMA.

`linear` is the body of upstream's op `rocm_unquantized_gemm`. torch.compile does not
look inside that op, so the choice is made for the rows of each call, and a graph is
captured for one number of rows.
"""

import torch

from vllm.longtail import kernels
from vllm.longtail.common.device import current_chip, wheel_kernel_families

_FAMILY = "gcn"  # the only one that has few_row_matmul
_MOST_ROWS = 16
# Past this many, upstream too leaves a chip with matrix cores to its BLAS library.
_MOST_ROWS_BESIDE_MATRIX_CORES = 5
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
    if not _takes(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)
    kernels.load(_FAMILY)
    rows = x.reshape(-1, x.size(-1))
    if not _is_aligned(rows):
        rows = rows.clone(memory_format=torch.contiguous_format)
    output = x.new_empty(*x.shape[:-1], len(weight))
    torch.ops.longtail.few_row_matmul(output.view(-1, len(weight)), rows, weight, bias)
    return output


def _takes(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    chip = current_chip()
    has_matrix_cores = chip is not None and chip.has_matrix_cores
    most_rows = _MOST_ROWS_BESIDE_MATRIX_CORES if has_matrix_cores else _MOST_ROWS
    takes_bias = bias is None or (
        (bias.dtype, bias.shape, bias.stride()) == (torch.half, weight.shape[:1], (1,))
    )
    return (
        0 < x.numel() <= most_rows * x.size(-1)
        and x.dtype == weight.dtype == torch.half
        and weight.numel() > 0
        and _is_aligned(weight)
        and takes_bias
    )


def _is_aligned(matrix: torch.Tensor) -> bool:
    row_bytes = matrix.size(-1) * matrix.element_size()
    is_on_boundaries = matrix.data_ptr() % _ALIGNMENT == row_bytes % _ALIGNMENT == 0
    return matrix.dim() == 2 and matrix.is_contiguous() and is_on_boundaries
