"""Times every variant of our kernels on a card, beside its twin and the card's limit.

python -m benchmarks.timings [--library _C.so]

The trials, the comparison and the timer are those of `vllm tune`. The weights are
seeded, so no model and no engine is needed.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import shapes
from benchmarks.shapes import Model
from tools.kernels import build, installed
from vllm.longtail import kernels
from vllm.longtail.kernels import attention, gated_delta
from vllm.longtail.kernels.matmul import Matrix
from vllm.longtail.kernels.testing.matmul import Weights
from vllm.longtail.tuning.timing import (
    attention_trials,
    gated_delta_trials,
    limits,
    matmul_trials,
)
from vllm.longtail.tuning.timing.search import decide
from vllm.longtail.tuning.timing.timer import Timer
from vllm.longtail.tuning.timing.trial import Trial

_HEADER = ("shape", "rows", "built in", "us", "fastest", "us", "twin, us", "limit, us")


def attention_of(model: Model, with_triton: bool) -> Iterator[Trial]:
    shape = attention.Shape(model.head_size, model.heads, model.kv_heads)
    # (new tokens, cached tokens, sequences)
    batches = [(shapes.PREFILL_TOKENS, 0, 1)]
    batches += [(1, keys, sequences) for sequences, keys in shapes.DECODE_BATCHES]
    if model in shapes.RANKS:
        batches += [(*each, 1) for each in (*shapes.SHORT_TURNS, *shapes.VERIFICATIONS)]
    for batch in batches:
        yield attention_trials.trial(shape, *batch, with_triton)
    yield attention_trials.trial(shape._replace(float8_cache=True), *batches[1])


def gated_delta_of(model: Model, with_triton: bool) -> Iterator[Trial]:
    if isinstance(model, shapes.Hybrid) and kernels.loaded_family() == "volta":
        shape = gated_delta.Shape(model.delta_key_heads, model.delta_value_heads)
        turns = sorted({new for new, _ in shapes.SHORT_TURNS})
        for tokens in (*turns, shapes.AGENT_PREFILL_TOKENS):
            yield gated_delta_trials.trial(shape, tokens, with_triton)


def matmuls_of(model: Model) -> Iterator[Trial]:
    all_rows = sorted({*shapes.FEW_ROWS, *shapes.MIDDLE_ROWS, *shapes.MANY_ROWS})
    experts = (model.experts,) if model.experts else ()
    for name, sizes in model.mlp_matrices.items():
        weights = Weights(shapes.INT4, (*experts, *sizes), shapes.GROUP_SIZE, "cuda")
        is_down = bool(experts) and name == "down"
        yield from _trials(
            Matrix(sizes[0], sizes[1], *weights.arguments, model.top_k, is_down),
            all_rows,
        )
        # Only the kernels for AMD's and Hygon's chips take dense fp16 weights.
        if kernels.loaded_family() == "gcn" and not experts:
            weights = Weights("fp16", sizes, device="cuda")
            yield from _trials(
                Matrix(sizes[0], sizes[1], *weights.arguments), shapes.FEW_ROWS
            )


def _trials(matrix: Matrix, all_rows: Sequence[int]) -> Iterator[Trial]:
    """Copies stand for a model's layers. Experts differ by their routes."""
    copies = 1 if matrix.top_k else matmul_trials.trial([matrix], 1).calls
    layers = [matrix._replace(weight=matrix.weight.clone()) for _ in range(copies)]
    return (matmul_trials.trial(layers, rows) for rows in all_rows)


def row_of(trial: Trial, timer: Timer, card: limits.Limits) -> list[str]:
    timing = decide(trial, timer, times_twin=True)
    if timing.wrong:
        raise SystemExit(f"{timing.wrong} disagree with the twin at {trial.shape}.")

    def microseconds(name: str | None) -> str:
        return f"{timing.seconds[name] * 1e6:.1f}" if name in timing.seconds else ""

    fastest = min(trial.variants, key=lambda name: timing.seconds.get(name, torch.inf))
    return [
        *(trial.shape, str(trial.rows)),
        *(trial.built_in, microseconds(trial.built_in), fastest, microseconds(fastest)),
        *(microseconds(trial.twin), f"{card.seconds(trial) * 1e6:.1f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timings")
    parser.add_argument("--library", type=Path, help="time this _C.so; build none")
    torch.ops.load_library(parser.parse_args().library or build.build_for_card())
    with_triton, timer = installed.has_gpu_engine(), Timer()
    card = limits.measure(timer)
    print(
        f"The card copies {card.bytes_per_second / 1e9:.0f} GB/s, and multiplies large "
        f"fp16 matrices at {card.flops_per_second / 1e12:.1f} TFLOP/s."
    )
    for model in (
        *(m for m in shapes.MODELS if m not in shapes.HYBRIDS),
        *shapes.RANKS,
    ):
        rows = []
        for trials in (
            attention_of(model, with_triton),
            gated_delta_of(model, with_triton),
            matmuls_of(model),
        ):
            rows += [row_of(trial, timer, card) for trial in trials]
        table = tabulate(rows, _HEADER, "github", disable_numparse=True)
        print(f"\n{model.name}\n\n{table}", flush=True)
    if not with_triton:
        print("\nTriton's kernels were not timed. `make dev` installs them.")


if __name__ == "__main__":
    main()
