"""The matrix ops again, by unpacking the weights and calling cuBLAS or rocBLAS.

They take the ops' own arguments. They keep no copy of the weights and never wait for
the card, so they work in CUDA graphs.
"""

from collections.abc import Callable
from functools import partial

import torch

from vllm.longtail.kernels.packing import PANEL_COLUMNS, unpack

Tensor = torch.Tensor
# Called with format, weight, scales, zeros, group size, columns and inner size.
Unpack = Callable[[str, Tensor, Tensor, Tensor | None, int, int, int], Tensor]

# Weights unpacked at a time. Either way, the workspace is about 64 MiB.
_VALUES_BY_KERNEL = 32 << 20
_VALUES_BY_TORCH = 16 << 20


def linear(
    output: Tensor,
    input: Tensor,
    format: str,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    group_size: int,
    bias: Tensor | None = None,
    *,
    with_our_kernel: bool = False,
) -> None:
    """`with_our_kernel` unpacks in one pass, where torch takes about six."""
    if scales is None:
        _multiply(output, input, weight, bias)
        return
    inner = input.size(1)
    dequantize: Unpack = (
        partial(_dequantize, input.dtype) if with_our_kernel else unpack
    )
    values = _VALUES_BY_KERNEL if with_our_kernel else _VALUES_BY_TORCH
    for columns, panels in _slices(output.size(1), inner, values):
        part = output[:, columns]
        packed = weight[panels], scales[panels], _select(zeros, panels)
        _multiply(
            part,
            input,
            dequantize(format, *packed, group_size, part.size(1), inner).to(
                input.dtype
            ),
            _select(bias, columns),
        )


def experts(
    output: Tensor,
    input: Tensor,
    format: str,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    group_size: int,
    expert_ids: Tensor,
    route_weights: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    """Slow, since only the card knows which rows an expert has. It is a fallback."""
    ids = expert_ids.flatten().long()
    if not len(ids):
        return
    exists = (ids >= 0) & (ids < len(weight))
    ids = ids * exists
    rows = input[:, None].expand(-1, len(ids) // len(input), -1).flatten(0, 1)
    multiply = _by_route if len(ids) <= len(weight) else _by_expert
    products = rows.new_empty(output.shape)
    multiply(products, rows, ids, format, weight, scales, zeros, group_size)
    if bias is not None:
        products += bias.index_select(0, ids)
    if route_weights is not None:
        products = products * route_weights.view(-1, 1)
    output.copy_(torch.where(exists[:, None], products, 0))


def _by_route(
    products: Tensor,
    rows: Tensor,
    ids: Tensor,
    format: str,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    group_size: int,
) -> None:
    """Gather each route's matrix."""
    width, inner = products.size(1), rows.size(1)
    routes_at_once = max(1, _VALUES_BY_TORCH // (width * inner))
    for first in range(0, len(ids), routes_at_once):
        routes = slice(first, first + routes_at_once)
        for columns, panels in _slices(width, inner, _VALUES_BY_TORCH):
            part, chosen = products[routes, columns], ids[routes]
            if scales is None:
                matrices = weight[:, columns].index_select(0, chosen)
            else:
                matrices = unpack(
                    format,
                    weight.view(torch.uint8)[:, panels].index_select(0, chosen),
                    scales[:, panels].index_select(0, chosen),
                    None if zeros is None else zeros[:, panels].index_select(0, chosen),
                    *(group_size, part.size(1), inner),
                ).to(rows.dtype)
            part.copy_(torch.bmm(rows[routes, None], matrices.mT)[:, 0])


def _by_expert(
    products: Tensor,
    rows: Tensor,
    ids: Tensor,
    format: str,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    group_size: int,
) -> None:
    """Multiply every row by every expert, and keep the products that were asked for."""
    product = rows.new_empty(products.shape)
    for expert in range(len(weight)):
        packed = weight[expert], _select(scales, expert), _select(zeros, expert)
        linear(product, rows, format, *packed, group_size)
        torch.where((ids == expert)[:, None], product, products, out=products)


def _slices(columns: int, inner: int, values: int) -> list[tuple[slice, slice]]:
    """Runs of whole panels that hold at most `values`, as columns and as panels."""
    step = max(1, values // (inner * PANEL_COLUMNS))
    return [
        (slice(at * PANEL_COLUMNS, (at + step) * PANEL_COLUMNS), slice(at, at + step))
        for at in range(0, -(-columns // PANEL_COLUMNS), step)
    ]


def _select(tensor: Tensor | None, index: slice | int) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _dequantize(
    dtype: torch.dtype,
    format: str,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    columns: int,
    inner: int,
) -> Tensor:
    matrix = scales.new_empty(columns, inner, dtype=dtype)
    torch.ops.longtail.dequantize(matrix, format, weight, scales, zeros, group_size)
    return matrix


def _multiply(
    output: Tensor, rows: Tensor, matrix: Tensor, bias: Tensor | None
) -> None:
    if bias is None:
        torch.mm(rows, matrix.T, out=output)
    else:
        torch.addmm(bias, rows, matrix.T, out=output)
