"""The check of each matmul variant and twin, in dense layers and with experts."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from vllm.longtail.kernels import matmul
from vllm.longtail.kernels.testing.matmul import (
    QUANTIZATIONS,
    DenseProduct,
    ExpertProduct,
    Weights,
)
from vllm.longtail.kernels.variants import (
    DTYPES,
    Variant,
    matmul_variants,
    uses_matrix_cores,
)
from vllm.longtail.tuning.check.case import (
    DEQUANTIZE,
    LIBRARY_TOLERANCE,
    TOLERANCE,
    Case,
    Kernel,
)

_GROUPS = {"int4": "4-bit matmul", "int8": "8-bit matmul"}
# Blocks for each multiprocessor, and how many of them lie side by side.
_ROUNDS, _MOST_ACROSS = 2, 4
_EXPERTS, _TOP_K = 5, 2
# Rounding an output to bf16 alone can take up all of fp16's tolerance.
_BFLOAT16_COARSENESS = 4


def kernels(format: str, for_experts: bool) -> Iterator[Kernel]:
    for dtype in DTYPES:
        if variants := matmul_variants(format, dtype):
            yield from _kernels(format, for_experts, dtype, variants.values())


def _kernels(
    format: str, for_experts: bool, dtype: torch.dtype, variants: Iterable[Variant]
) -> Iterator[Kernel]:
    cases = partial(_expert_cases if for_experts else _dense_cases, format, dtype)
    coarseness = _BFLOAT16_COARSENESS if dtype == torch.bfloat16 else 1
    for variant in variants:
        op = "experts" if for_experts else "linear"
        yield Kernel(
            matmul.checked_name(variant.name, for_experts),
            # If the matrix instruction crashes, the dot products are not given up too.
            "matrix_cores" if uses_matrix_cores(variant.name) else op,
            partial(cases, variant, coarseness * TOLERANCE),
        )
    for twin in matmul.twin_names(format, for_experts, dtype):
        sizes = Variant(twin, rows=8, columns=64, inner=128)
        yield Kernel(
            matmul.checked_name(twin, for_experts),
            "torch" if twin == matmul.torch_twin(format, dtype) else DEQUANTIZE,
            partial(cases, sizes, coarseness * LIBRARY_TOLERANCE),
            calls_library=True,
        )


def _quantizations(format: str) -> tuple[str, str]:
    """The richest and the plainest: with zero points and not, or NVFP4 and MXFP4."""
    names = [name for name, kind in QUANTIZATIONS.items() if kind.format == format]
    return names[-1], names[0]


def _dense_cases(
    format: str,
    dtype: torch.dtype,
    variant: Variant,
    tolerance: float,
    multiprocessors: int,
) -> Iterator[Case]:
    group = _GROUPS.get(format, f"{format} matmul")
    case = partial(_case, partial(matmul.linear, variant=variant.name), tolerance)
    dense = partial(DenseProduct, dtype=dtype)
    richest, plainest = _quantizations(format)
    # Whole tiles and a ragged one, in each dimension.
    across = min(multiprocessors, _MOST_ACROSS)
    down = _ROUNDS * multiprocessors // across if multiprocessors > 1 else 1
    inner = 2 * variant.inner + 40
    weights = Weights(richest, (across * variant.columns + 8, inner), group_size=32)
    yield case(group, dense(weights, (down + 1) * variant.rows - 1, with_bias=True))
    # Part of one tile, with the largest groups that the format has.
    weights = Weights(plainest, (40, variant.inner + 32))
    yield case(group, dense(weights, max(1, variant.rows - 11)))
    for rows in variant.fewer_rows:
        yield case(group, dense(weights, rows))
    if variant.min_split_inner:
        # So few blocks that they split the inner dimension, and add_splits runs.
        weights = Weights(richest, (40, 2 * variant.min_split_inner + 40), 128)
        yield case(group, dense(weights, variant.rows, with_bias=True))
    if matmul.is_few_row(variant.name):
        weights = Weights(format, (across * variant.columns + 3, inner))
        yield case("few-row matmul", dense(weights, variant.rows))


def _expert_cases(
    format: str,
    dtype: torch.dtype,
    variant: Variant,
    tolerance: float,
    multiprocessors: int,
) -> Iterator[Case]:
    call = partial(matmul.experts, variant=variant.name)
    case = partial(_case, call, tolerance, "expert matmul")
    routed = partial(ExpertProduct, dtype=dtype)
    richest, plainest = _quantizations(format)
    # An expert has more routes than a tile holds, and one is on another rank.
    weights = Weights(richest, (_EXPERTS, 40, 128), group_size=64)
    tokens = max(2, multiprocessors // _TOP_K) * variant.rows + 2
    ids = weights.routes(tokens, _TOP_K, 3 if multiprocessors == 1 else _EXPERTS)
    ids[1, 1] = -1
    yield case(routed(weights, ids, True, True, with_route_weights=True))
    # One token is not sorted.
    weights = Weights(plainest, (_EXPERTS, variant.columns + 8, variant.inner + 40))
    for tokens in (1, 2):
        yield case(routed(weights, weights.routes(tokens, _TOP_K, _EXPERTS)))


def _case(
    call: Callable[..., None], tolerance: float, group: str, product: DenseProduct
) -> Case:
    output, *arguments = product.arguments(product.new_output())
    expected = product.reference(torch.float32)
    return Case(group, call, output, tuple(arguments), expected, tolerance)
