"""Times our kernels on a card, beside torch's and, if vLLM is installed, upstream's.

python -m benchmarks.timings [--library _C.so]
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import shapes, stock_calls
from benchmarks.shapes import Model
from benchmarks.tables import markdown_table
from tools.kernels import build, installed
from tools.kernels.batch import Batch
from tools.kernels.weights import Weights

Call = Callable[[], object]
_HEADER = ("work", "ours", "", "stock vLLM", "", "torch, fp16", "")


@dataclass(frozen=True)
class Case:
    name: str
    work: float  # FLOPs or bytes, as our kernel needs them
    unit: str
    ours: Call
    # Each prepares its inputs, and returns the call to time.
    stock: Callable[[], Call] | None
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
        (lambda: stock_calls.triton_attention(batch)) if is_half else None,
        sdpa if is_half else None,
    )


def matmul_case(model: Model, matrix: str, rows: int) -> Case:
    columns, inner = model.mlp_matrices[matrix]
    experts = (model.experts,) if model.experts else ()
    weights = Weights(
        "int4 with zeros", (*experts, columns, inner), shapes.GROUP_SIZE, "cuda"
    )
    x = weights.normal(rows, inner)
    routes, matrices = rows, 1
    if experts:
        ids = weights.normal(rows, model.experts).topk(model.top_k).indices.int()
        routes, matrices = ids.numel(), len(ids.unique())
    arguments = (x.new_empty(routes, columns), x, *weights.arguments)

    def ours() -> None:
        if experts:
            torch.ops.longtail.expert_matmul(*arguments, ids)
        else:
            torch.ops.longtail.weight_only_matmul(*arguments)

    def cublas() -> Call:
        dense = weights.dequantized().half()
        return lambda: x @ dense.T

    is_few = rows <= max(shapes.FEW_ROWS)
    return Case(
        f"{model.name} 4-bit {matrix}, {rows} rows",
        matrices * columns * inner / 2 if is_few else 2 * routes * columns * inner,
        "GB/s" if is_few else "TFLOP/s",
        ours,
        None if experts else lambda: stock_calls.triton_matmul(x, columns),
        None if experts else cublas,
    )


def few_row_case(model: Model, matrix: str, rows: int) -> Case:
    columns, inner = model.mlp_matrices[matrix]
    weights = Weights("fp16", (columns, inner), device="cuda")
    x, dense = weights.normal(rows, inner), weights.dequantized().half()
    output = x.new_empty(rows, columns)
    return Case(
        f"{model.name} fp16 {matrix}, {rows} rows",
        columns * inner * dense.itemsize,
        "GB/s",
        lambda: torch.ops.longtail.few_row_matmul(output, x, dense, None),
        None,
        lambda: lambda: torch.nn.functional.linear(x, dense),
    )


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
            if hasattr(torch.ops.longtail, "few_row_matmul") and not model.experts:
                yield from (few_row_case(model, matrix, n) for n in shapes.FEW_ROWS)


def median_seconds(call: Call) -> float:
    """By CUDA events, with the L2 cache flushed before each run."""
    from triton.testing import do_bench

    return do_bench(call, return_mode="median") / 1e3


def time_case(
    case: Case, with_stock: bool, timer: Callable[[Call], float] = median_seconds
) -> Sequence[str]:
    def cells(call: Call) -> list[str]:
        seconds = timer(call)
        rate = case.work / seconds / (1e9 if case.unit == "GB/s" else 1e12)
        return [f"{seconds * 1e6:.0f} us", f"{rate:.1f} {case.unit}"]

    row = [case.name, *cells(case.ours)]
    for prepare in (case.stock if with_stock else None, case.plain):
        try:
            row += cells(prepare()) if prepare else ["", ""]
        except Exception as error:  # a rival that cannot run here is a result too
            row += ["failed", type(error).__name__]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timings")
    parser.add_argument("--library", type=Path, help="time this _C.so; build none")
    torch.ops.load_library(parser.parse_args().library or build.build_for_card())
    with_stock = installed.has_gpu_engine()
    print(
        markdown_table(_HEADER, [time_case(case, with_stock) for case in all_cases()])
    )
    if not with_stock:
        print("\nStock vLLM was not timed. `make dev` installs it.")


if __name__ == "__main__":
    main()
