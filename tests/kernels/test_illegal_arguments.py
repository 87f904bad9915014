"""Whatever is passed to an op, it returns or raises. The process lives."""

import faulthandler
import multiprocessing
import random
from contextlib import suppress

import pytest
import torch

from vllm.longtail import kernels
from vllm.longtail.kernels.packing import FORMATS
from vllm.longtail.kernels.testing.attention import Batch, Shape, as_latent
from vllm.longtail.kernels.testing.matmul import (
    QUANTIZATIONS,
    DenseProduct,
    ExpertProduct,
    FewRowProduct,
    Weights,
)

# Only the executor checks the values in a table, and a card's context cannot be forked.
pytestmark = pytest.mark.no_card

EXTREMES = (0, -1, 3, 2**30, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63))
DTYPES = (torch.float, torch.half, torch.int32, torch.int64, torch.uint8, torch.bool)
PAIRS = 300


def attention_calls(shape):
    ops, batch = torch.ops.longtail, Batch(shape)
    output, tokens = torch.zeros_like(batch.query), len(batch.query)
    key, value = (batch.normal(tokens, shape.kv_heads, shape.head_size) for _ in "kv")
    unpaged = (batch.query, key, value, batch.query_start_loc, 40, *batch.scoring())
    stored = (key, value, torch.arange(tokens), batch.k_scale, batch.v_scale)
    yield ops.paged_attention, batch.arguments(output)
    sums = torch.zeros(shape.heads, tokens)
    yield ops.varlen_attention, (output, *unpaged, batch.query_start_loc, sums)
    yield ops.write_kv_cache, (batch.kv_cache, *stored)


def legal_calls():
    ops, small = torch.ops.longtail, {"head_size": 8, "kv_heads": 2}
    yield from attention_calls(Shape(((1, 20), (2, 3)), **small))
    extras = {"alibi": True, "sinks": torch.half, "spans": ((1, 3),), "window": 8}
    yield from attention_calls(
        Shape(((17, 17), (1, 2)), cache_dtype=torch.float8_e4m3fn, **small | extras)
    )
    latent = Batch(as_latent(Shape(((2, 3),)), 8, 8))
    yield (
        ops.latent_attention,
        latent.arguments(torch.zeros(latent.output_shape).half()),
    )
    products = []
    for name in QUANTIZATIONS:
        dense, experts = Weights(name, (8, 64), 32), Weights(name, (3, 8, 64), 32)
        extras = {"with_bias": True, "with_route_weights": True}
        products.append(DenseProduct(dense, 2, with_bias=True))
        products.append(ExpertProduct(experts, torch.eye(2), **extras))
    if kernels.loaded_family() == "gcn":
        products.append(FewRowProduct(Weights("fp16", (8, 64)), 2, with_bias=True))
    for product in products:
        yield getattr(ops, product.op), product.arguments(product.new_output())


def spoiled(value):
    """Each way to replace one argument, by name."""
    if isinstance(value, bool):
        return {"not": not value}
    if isinstance(value, int):
        return {str(each): each for each in EXTREMES}
    if isinstance(value, str):
        return {repr(each): each for each in (*FORMATS, "")}
    if isinstance(value, float):
        return {each: float(each) for each in ("nan", "inf", "-1", "0")}
    ways = {"None": None, "scalar": torch.tensor(1.0), "empty": torch.empty(0)}
    if value is None:
        return ways
    ways |= {str(dtype): value.float().to(dtype) for dtype in DTYPES}
    ways |= {"meta": value.to("meta"), "flat": value.flatten(), "deeper": value[None]}
    ways["one element"] = value.new_zeros(()).expand(value.shape)
    for dim, size in enumerate(value.shape):
        for length in (0, 1, size - 1):
            ways[f"{length} in {dim}"] = value.narrow(dim, 0, length).clone()
        ways[f"offset in {dim}"] = value.narrow(dim, 1, size - 1)
        ways[f"twice in {dim}"] = value.repeat_interleave(2, dim)
        ways[f"{dim} last"] = value.movedim(dim, -1)
    if value.dtype in (torch.int32, torch.int64):
        for each in torch.tensor(EXTREMES).to(value.dtype).tolist():
            ways[f"all {each}"] = torch.full_like(value, each)
            for place in (0, -1):
                ways[f"{each} at {place}"] = changed = value.contiguous().clone()
                changed.view(-1)[place] = each
    return ways


def illegal_calls():
    """Every single change, and some pairs of them."""
    generator, legal = random.Random(0), list(legal_calls())
    for op, arguments in legal:
        op(*arguments)
        changes = [
            (place, *way)
            for place, value in enumerate(arguments)
            for way in spoiled(value).items()
        ]
        # Sizes must agree, so the emptiest call changes several arguments alike.
        alike = [[c for c in changes if c[1] == f"0 in {dim}"] for dim in range(3)]
        pairs = [generator.sample(changes, 2) for _ in range(PAIRS // len(legal))]
        for chosen in (*([each] for each in changes), *alike, *pairs):
            given = dict(enumerate(arguments)) | {p: value for p, _, value in chosen}
            yield f"{op} {[each[:2] for each in chosen]}", op, list(given.values())


def try_from(calls, position):
    faulthandler.disable()
    for _, op, arguments in calls[position.value :]:
        with suppress(RuntimeError):
            op(*arguments)
        position.value += 1


def test_no_argument_ends_the_process(library):
    context, calls = multiprocessing.get_context("fork"), list(illegal_calls())
    position, fatal = context.Value("i", 0), []
    while position.value < len(calls):
        process = context.Process(target=try_from, args=(calls, position))
        process.start()
        process.join()
        if process.exitcode:
            fatal.append(calls[position.value][0])
            position.value += 1
    assert len(calls) > 2000
    assert not fatal, "\n".join(fatal)
