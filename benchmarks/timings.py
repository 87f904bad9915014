"""Times our kernels on a card, beside torch's and, if vLLM is installed, upstream's.

python -m benchmarks.timings [--library _C.so]
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tabulate import tabulate
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import shapes, upstream_calls
from benchmarks.shapes import Model
from tools.kernels import build, installed
from vllm.longtail import kernels
from vllm.longtail.kernels.testing.attention import Batch
from vllm.longtail.kernels.testing.matmul import (
    DenseProduct,
    ExpertProduct,
    FewRowProduct,
    Weights,
)

Call = Callable[[], object]
_HEADER = ("work", "ours", "", "upstream vLLM", "", "torch, fp16", "")


@dataclass(frozen=True)
class Case:
    name: str
    work: float  # FLOPs or bytes, as our kernel needs them
    unit: str
    ours: Call
    # Each prepares its inputs, and returns the call to time.
    upstream: Callable[[], Call] | None
    plain: Callable[[], Call] | None


def attention_case(
    model: Model,
    sequences: int,
    tokens: int,
    keys: int,
    dtype: torch.dtype = torch.half,
) -> Case:
    shape = replace(model.attention(sequences, tokens, keys), cache_dtype=dtype)
    batch = Batch(shape, "cuda")
    arguments = batch.arguments(batch.query.new_empty(batch.query.shape))

    def sdpa() -> Call:
        key, value = (
            torch.stack(each).transpose(1, 2) for each in (batch.keys, batch.values)
        )
        if tokens == 1:  # a KV head's query heads as rows, so that it is read once
            query = batch.query.reshape(sequences, shape.kv_heads, shape.group, -1)
        else:
            query = batch.query.unflatten(0, (sequences, tokens)).transpose(1, 2)
            key, value = (
                each.repeat_interleave(shape.group, 1) for each in (key, value)
            )
        query, key, value = (each.contiguous() for each in (query, key, value))
        return lambda: scaled_dot_product_attention(
            query, key, value, is_causal=tokens > 1
        )

    cached = sequences * keys * model.kv_heads * 2 * model.head_size * dtype.itemsize
    flops = 2 * sequences * tokens * keys * model.heads * model.head_size  # causal
    is_half = dtype == torch.half
    return Case(
        f"{model.name} {'decode' if tokens == 1 else 'prefill'}, {sequences} x {keys}"
        + ("" if is_half else ", fp8"),
        cached if tokens == 1 else flops,
        "GB/s" if tokens == 1 else "TFLOP/s",
        lambda: torch.ops.longtail.paged_attention(*arguments),
        (lambda: upstream_calls.triton_attention(batch)) if is_half else None,
        sdpa if is_half else None,
    )


def matmul_case(model: Model, matrix: str, rows: int) -> Case:
    columns, inner = model.mlp_matrices[matrix]
    experts = (model.experts,) if model.experts else ()
    weights = Weights(
        shapes.INT4, (*experts, columns, inner), shapes.GROUP_SIZE, "cuda"
    )
    product: DenseProduct
    if experts:
        ids = weights.routes(rows, model.top_k, model.experts)
        product, matrices = ExpertProduct(weights, ids), len(ids.unique())
    else:
        product, matrices = DenseProduct(weights, rows), 1
    x, routes = _contiguous_input(product), product.output_shape[0]

    def cublas() -> Call:
        dense = weights.dequantized().half()
        return lambda: x @ dense.T

    is_few = rows <= max(shapes.FEW_ROWS)
    return Case(
        f"{model.name} 4-bit {matrix}, {rows} rows",
        matrices * columns * inner / 2 if is_few else 2 * routes * columns * inner,
        "GB/s" if is_few else "TFLOP/s",
        _call_of(product),
        None if experts else lambda: upstream_calls.triton_matmul(x, columns),
        None if experts else cublas,
    )


def few_row_case(model: Model, matrix: str, rows: int) -> Case:
    columns, inner = model.mlp_matrices[matrix]
    weights = Weights("fp16", (columns, inner), device="cuda")
    product, dense = FewRowProduct(weights, rows), weights.tensors[0]
    x = _contiguous_input(product)
    return Case(
        f"{model.name} fp16 {matrix}, {rows} rows",
        columns * inner * dense.itemsize,
        "GB/s",
        _call_of(product),
        None,
        lambda: lambda: torch.nn.functional.linear(x, dense),
    )


def _contiguous_input(product: DenseProduct) -> torch.Tensor:
    """As the engine passes it, and as the kernels that ours is set beside need it."""
    product.input = product.input.contiguous()
    return product.input


def _call_of(product: DenseProduct) -> Call:
    op = getattr(torch.ops.longtail, product.op)
    arguments = product.arguments(product.new_output())
    return lambda: op(*arguments)


def all_cases() -> Iterator[Case]:
    for model in (*shapes.MODELS, shapes.MINERU_VISION):
        yield attention_case(model, 1, shapes.PREFILL_TOKENS, shapes.PREFILL_TOKENS)
    for model in shapes.MODELS:
        for sequences, keys in shapes.DECODE_BATCHES:
            yield attention_case(model, sequences, 1, keys)
        yield attention_case(
            model, 1, 1, shapes.DECODE_BATCHES[0][1], torch.float8_e4m3fn
        )
    for model in shapes.MODELS:
        for matrix in model.mlp_matrices:
            for rows in (*shapes.FEW_ROWS, *shapes.MANY_ROWS):
                yield matmul_case(model, matrix, rows)
            # Only the kernels for AMD's and Hygon's chips have this op.
            if kernels.loaded_family() == "gcn" and not model.experts:
                yield from (few_row_case(model, matrix, n) for n in shapes.FEW_ROWS)


def median_seconds(call: Call) -> float:
    """By CUDA events, with the L2 cache flushed before each run."""
    from triton.testing import do_bench

    return do_bench(call, return_mode="median") / 1e3


def time_case(
    case: Case, with_upstream: bool, timer: Callable[[Call], float] = median_seconds
) -> Sequence[str]:
    def cells(call: Call) -> list[str]:
        seconds = timer(call)
        rate = case.work / seconds / (1e9 if case.unit == "GB/s" else 1e12)
        return [f"{seconds * 1e6:.0f} us", f"{rate:.1f} {case.unit}"]

    row = [case.name, *cells(case.ours)]
    for prepare in (case.upstream if with_upstream else None, case.plain):
        try:
            row += cells(prepare()) if prepare else ["", ""]
        except Exception as error:  # a library that cannot run here is a result too
            row += ["failed", type(error).__name__]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timings")
    parser.add_argument("--library", type=Path, help="time this _C.so; build none")
    torch.ops.load_library(parser.parse_args().library or build.build_for_card())
    with_upstream = installed.has_gpu_engine()
    rows = [time_case(case, with_upstream) for case in all_cases()]
    print(tabulate(rows, _HEADER, "github", disable_numparse=True))
    if not with_upstream:
        print("\nUpstream vLLM was not timed. `make dev` installs it.")


if __name__ == "__main__":
    main()
