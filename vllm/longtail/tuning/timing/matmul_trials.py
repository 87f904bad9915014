"""Trials of the matrix products, on a model's own weights."""

from collections.abc import Sequence
from functools import partial

import torch

from vllm.longtail.kernels import matmul
from vllm.longtail.kernels.matmul import Matrix
from vllm.longtail.kernels.testing.seeded import Seeded
from vllm.longtail.tuning.timing.trial import Call, Trial

Tensor = torch.Tensor

_SEEDED_ROWS = 61


def trial(layers: Sequence[Matrix], tokens: int) -> Trial:
    """`layers` have one shape, and take turns."""
    first, shape = layers[0], layers[0].shape
    rows = tokens * max(1, shape.top_k)
    stored: float = sum(t.nbytes for t in first.arguments if isinstance(t, Tensor))
    if shape.experts:  # the share of them that uniform routes reach
        stored *= 1 - (1 - min(1, shape.top_k / shape.experts)) ** tokens
    inputs = rows if first.has_input_per_route else tokens
    candidates = matmul.candidates(shape)
    twins = matmul.twin_names(shape.format, bool(shape.experts), shape.dtype)
    twin = next((name for name in twins if name in candidates), None)
    # Of two twins only the faster can win, and that of experts never does.
    variants = [name for name in candidates if name not in twins]
    if twin and not (shape.experts and variants):
        variants.append(twin)
    return Trial(
        shape=str(shape),
        rows=tokens,
        flops=2 * rows * shape.columns * shape.inner,
        bytes=stored + 2 * (inputs * shape.inner + rows * shape.columns),
        rotated_bytes=stored,
        variants=tuple(variants),
        built_in=matmul.built_in(shape, tokens, first.weight),
        twin=twin,
        prepare=partial(_prepare, layers, candidates, tokens, inputs),
    )


def _prepare(
    layers: Sequence[Matrix], variants: list[str], tokens: int, inputs: int, calls: int
) -> dict[str, Call]:
    shape = layers[0].shape
    random = Seeded(str(layers[0].weight.device))
    # Repeated, since drawing a long prompt's on the CPU takes longer than timing it.
    rows = random.normal(min(inputs, _SEEDED_ROWS), shape.inner).to(shape.dtype)
    x = rows.repeat(-(-inputs // len(rows)), 1)[:inputs]
    output = x.new_empty(tokens * max(1, shape.top_k), shape.columns)
    # With expert parallelism, a rank may have fewer experts than a token chooses.
    choices = max(shape.experts, shape.top_k)
    routes = [random.routes(tokens, shape.top_k, choices) for _ in range(calls)]
    routes = [ids.masked_fill(ids >= shape.experts, -1) for ids in routes]

    def call(variant: str, turn: int) -> Tensor:
        weights = layers[turn % len(layers)].arguments
        if shape.experts:
            matmul.experts(output, x, *weights, routes[turn], variant=variant)
        else:
            matmul.linear(output, x, *weights, variant=variant)
        return output

    return {variant: partial(call, variant) for variant in variants}
