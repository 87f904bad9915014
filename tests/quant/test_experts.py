"""Upstream's expert layers on our kernel, whole and sharded."""

from collections import Counter

import pytest
import torch
from torch.nn.functional import silu

from tests.quant.layers import as_rank, assert_close, build_experts, finish
from tests.quant.layers import random_matrix as matrix
from tests.quant.recipes import AWQ, FP8, GPTQ, compressed_fp8, packed
from tests.support.parameters import tiered
from vllm.config import ParallelConfig
from vllm.longtail.kernels import matmul
from vllm.longtail.quant import backends

pytestmark = pytest.mark.slow

EXPERTS, HIDDEN, WIDTH = 4, 128, 384
# An idle expert, a busy one, and a token of padding.
ROUTES = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 0], [-1, -1]])
RECIPES = {
    "fp16": None,
    "awq": AWQ(128),
    "gptq-4-bit": GPTQ(4, 128),
    "gptq-8-bit-per-channel": GPTQ(8, -1, symmetric=False),
    "w4a16": packed(4, 128),
    "w4a16-zero-points": packed(4, 32, symmetric=False),
    "w8a16-per-channel": packed(8),
    "fp8-per-tensor": FP8("tensor", "static"),
    "fp8-blocks": FP8("block"),
    "compressed-fp8": compressed_fp8("channel", "dynamic"),
}
SHAPES = {
    "gate_proj": (WIDTH, HIDDEN),
    "up_proj": (WIDTH, HIDDEN),
    "down_proj": (HIDDEN, WIDTH),
}


class Checkpoint:
    def __init__(self, recipe, has_bias=False):
        self.recipe, self.tensors, self._projections = recipe, {}, {}
        for expert in range(EXPERTS):
            for projection, shape in SHAPES.items():
                weight = matrix(*shape).half().float() * (expert + 1)
                stored = {"weight": weight}
                if recipe:
                    stored, weight = recipe.quantize(weight)
                    stored.pop("g_idx", None)
                if has_bias:
                    stored["bias"] = torch.randn(shape[0]).half().float()
                name = f"{expert}.{projection}"
                self.tensors |= {f"{name}.{k}": v for k, v in stored.items()}
                self._projections[name] = weight, stored.get("bias")

    def expert(self, index, x):
        def project(name, rows):
            return torch.nn.functional.linear(
                rows, *self._projections[f"{index}.{name}_proj"]
            )

        return project("down", silu(project("gate", x)) * project("up", x))

    def mixture(self, x, weights):
        """What ROUTES should give, less its token of padding."""
        rows = [
            sum(w * self.expert(int(e), row) for w, e in zip(ws, es, strict=True))
            for row, ws, es in zip(x.float(), weights, ROUTES[:-1], strict=False)
        ]
        return torch.stack(rows)

    def load(self, top_k, **options):
        fields = self.recipe and self.recipe.config()
        layer = build_experts(fields, EXPERTS, top_k, HIDDEN, WIDTH, **options)
        assert list(layer.load_weights(self.tensors.items()))
        return finish(layer)

    def run(self, x, weights, routes, **options):
        layer = self.load(routes.size(1), **options)
        return layer.quant_method.apply(layer, x, weights, routes, None, None).float()


def assert_shards_add_up(checkpoint, ranks, parallel=None, **options):
    x, weights = torch.randn(len(ROUTES), HIDDEN).half(), torch.rand(ROUTES.shape)
    total = 0
    for rank in range(ranks):
        with as_rank(rank, ranks, parallel_config=parallel or ParallelConfig()):
            total += checkpoint.run(x, weights, ROUTES, **options)
    assert_close(total[:-1], checkpoint.mixture(x, weights))
    assert not total[-1].any()


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("ranks", tiered([1, 4], [4]))
def test_tensor_parallel_shards_add_up_though_they_cut_groups(name, ranks):
    assert_shards_add_up(Checkpoint(RECIPES[name]), ranks)


@pytest.mark.parametrize("name", ["fp16", "awq", "fp8-blocks"])
def test_expert_parallel_ranks_add_up(name):
    parallel = ParallelConfig()
    parallel.enable_expert_parallel = True
    assert_shards_add_up(Checkpoint(RECIPES[name]), 2, parallel)


@pytest.mark.parametrize(
    ("name", "declared"), [("fp16", True), ("w4a16", True), ("gptq-4-bit", False)]
)
def test_biases_are_added_once(name, declared):
    assert_shards_add_up(Checkpoint(RECIPES[name], has_bias=True), 2, has_bias=declared)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_a_layer_sorts_once_and_has_no_zeroing_pass(monkeypatch, dtype):
    monkeypatch.setattr(backends, "scaled_dtypes", lambda: (torch.bfloat16,))
    checkpoint = Checkpoint(AWQ(128))
    x, weights = torch.randn(len(ROUTES), HIDDEN).to(dtype), torch.rand(ROUTES.shape)
    with as_rank(dtype=dtype):
        layer = checkpoint.load(ROUTES.size(1))
        with torch.profiler.profile() as profile:
            found = layer.quant_method.apply(layer, x, weights, ROUTES, None, None)
    calls = Counter(event.name for event in profile.events())
    assert (calls["longtail::sort_routes"], calls["longtail::expert_matmul"]) == (1, 2)
    assert calls["aten::zero_"] == 0
    assert_close(found[:-1], checkpoint.mixture(x, weights), 0.03)
    assert not found[-1].any()


@pytest.mark.parametrize(
    "variants", [("int4_rows64_wide", "int4_rows8"), ("int4_torch", "int4_rows16")]
)
def test_the_products_may_take_different_variants(monkeypatch, variants):
    up, down = variants
    monkeypatch.setattr(
        matmul, "choose", lambda shape, *_: up if shape.inner == HIDDEN else down
    )
    assert_shards_add_up(Checkpoint(AWQ(128)), 1)


def test_a_route_weight_on_the_input_is_not_applied_again():
    checkpoint, routes = Checkpoint(AWQ(128)), ROUTES[:-1, :1]
    x, weights = torch.randn(len(routes), HIDDEN).half(), torch.rand(routes.shape)
    with as_rank():
        found = checkpoint.run(x, weights, routes, apply_router_weight_on_input=True)
    pairs = zip(routes, x * weights, strict=True)
    assert_close(found, torch.stack([checkpoint.expert(int(e), r) for e, r in pairs]))
