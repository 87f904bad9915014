"""Upstream's expert layers on our kernel, whole and sharded."""

from collections import Counter

import pytest
import torch
from torch.nn.functional import silu
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

from tests.quant.checkpoints import as_gpt_oss
from tests.quant.layers import (
    as_given,
    as_rank,
    assert_close,
    build_experts,
    finish,
    sum_over_ranks,
)
from tests.quant.layers import random_matrix as matrix
from tests.quant.recipes import (
    AWQ,
    FP8,
    GPTQ,
    AutoRound,
    Mixed,
    ModelOpt,
    OrderedCompressed,
    SlimQuant,
    compressed_fp8,
    packed,
    preset,
)
from tests.support.parameters import tiered
from vllm.config import ParallelConfig
from vllm.longtail.kernels import matmul
from vllm.longtail.quant import backends
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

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
    "nvfp4": ModelOpt("NVFP4"),
    "mxfp4-and-w8a8": Mixed(preset("W8A8"), preset("MXFP4")),
    "w4a8-and-nvfp4": Mixed(preset("NVFP4"), preset("W4A8")),
    "slimquant": SlimQuant(),
    "auto-round": AutoRound("auto_round:auto_awq"),
    "dynamic-rule": Mixed(GPTQ(8, 32), GPTQ(4, 128)),
    "desc-act": GPTQ(4, 64, symmetric=False, desc_act=True),
    "actorder-group": OrderedCompressed(packed(4, 64)),
}
SHAPES = {
    "gate_proj": (WIDTH, HIDDEN),
    "up_proj": (WIDTH, HIDDEN),
    "down_proj": (HIDDEN, WIDTH),
}


class Checkpoint:
    def __init__(self, recipe, has_bias=False):
        self.recipe, self.tensors, self.projections = recipe, {}, {}
        for expert in range(EXPERTS):
            for projection, shape in SHAPES.items():
                weight = matrix(*shape).half().float() * (expert + 1)
                stored = {"weight": weight}
                if isinstance(recipe, Mixed):
                    stored, weight = recipe.recipe_for(projection).quantize(weight)
                elif getattr(recipe, "desc_act", False):
                    seeded = torch.Generator().manual_seed(expert)
                    places = torch.randperm(shape[1], generator=seeded)
                    stored, weight = recipe.quantize(weight, places)
                elif recipe:
                    stored, weight = recipe.quantize(weight)
                if has_bias:
                    stored["bias"] = torch.randn(shape[0]).half().float()
                name = f"{expert}.{projection}"
                self.tensors |= {f"{name}.{k}": v for k, v in stored.items()}
                self.projections[name] = weight, stored.get("bias")

    def expert(self, index, x):
        def project(name, rows):
            return torch.nn.functional.linear(
                rows, *self.projections[f"{index}.{name}_proj"]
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
        assert list(layer.load_weights(as_given(layer, self.tensors)))
        return finish(layer)

    def run(self, x, weights, routes, **options):
        layer = self.load(routes.size(1), **options)
        return layer.quant_method.apply(layer, x, weights, routes, None, None).float()


def assert_shards_add_up(checkpoint, ranks, parallel=None, **options):
    x, weights = torch.randn(len(ROUTES), HIDDEN).half(), torch.rand(ROUTES.shape)

    def build(rank):
        layer = checkpoint.load(ROUTES.size(1), **options)
        return lambda: layer.quant_method.apply(layer, x, weights, ROUTES, None, None)

    total = sum_over_ranks(ranks, build, parallel_config=parallel or ParallelConfig())
    assert_close(total[:-1], checkpoint.mixture(x, weights))
    assert not total[-1].any()


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("ranks", tiered([1, 4], [4]))
def test_tensor_parallel_shards_add_up_though_they_cut_groups(name, ranks):
    assert_shards_add_up(Checkpoint(RECIPES[name]), ranks)


@pytest.mark.parametrize("name", ["fp16", "awq", "fp8-blocks", "nvfp4", "desc-act"])
def test_expert_parallel_ranks_add_up(name):
    parallel = ParallelConfig()
    parallel.enable_expert_parallel = True
    assert_shards_add_up(Checkpoint(RECIPES[name]), 2, parallel)


@pytest.mark.parametrize(
    ("name", "declared"),
    [("fp16", True), ("w4a16", True), ("gptq-4-bit", False), ("desc-act", False)],
)
def test_biases_are_added_once(name, declared):
    assert_shards_add_up(Checkpoint(RECIPES[name], has_bias=True), 2, has_bias=declared)


def test_stacked_fp8_experts_with_one_scale_each():
    """As transformers saves them, where gate and up share a tensor and its scale."""
    recipe, checkpoint = FP8("tensor", "static"), Checkpoint(None)
    checkpoint.recipe, checkpoint.tensors = recipe, {}
    for stack, names in (("gate_up", ["gate", "up"]), ("down", ["down"])):
        stored = []
        for expert in range(EXPERTS):
            keys = [f"{expert}.{name}_proj" for name in names]
            weight = torch.cat([checkpoint.projections[key][0] for key in keys])
            parts, values = recipe.quantize(weight)
            stored.append(parts)
            for key, each in zip(keys, values.chunk(len(keys)), strict=True):
                checkpoint.projections[key] = each, None
        scales = torch.stack([each["weight_scale"] for each in stored])
        checkpoint.tensors |= {
            f"{stack}_proj": torch.stack([each["weight"] for each in stored]),
            f"{stack}_proj_scale_inv": scales.view(-1, 1, 1),
            f"{stack}_proj_activation_scale": torch.ones(EXPERTS),
        }
    assert_shards_add_up(checkpoint, 2)


def test_gate_and_up_must_share_an_activation_order():
    checkpoint = Checkpoint(RECIPES["desc-act"])
    checkpoint.tensors["1.up_proj.g_idx"] = checkpoint.tensors["2.up_proj.g_idx"]
    with as_rank(), pytest.raises(ValueError, match="differ in activation order"):
        checkpoint.load(2)


def test_gpt_oss_where_the_last_rank_has_fewer_groups():
    """Three groups on two ranks. Gate and up alternate, and are clamped."""
    width, options = 96, {"has_bias": True, "activation": "swigluoai"}
    *up, up_values = as_gpt_oss(torch.randn(EXPERTS, HIDDEN, 2 * width) / 2)
    *down, down_values = as_gpt_oss(torch.randn(EXPERTS, width, HIDDEN) / 10)
    up_bias, down_bias = (torch.randn(EXPERTS, n).half() for n in (2 * width, HIDDEN))
    x, weights = torch.randn(len(ROUTES), HIDDEN).half(), torch.rand(ROUTES.shape)
    stacks = {"w13": (*up, up_bias), "w2": (*down, down_bias)}

    def build(rank):
        sizes = EXPERTS, 2, HIDDEN, width
        config = {"quant_method": "mxfp4"}
        layer = build_experts(
            config, *sizes, routed_experts_cls=GptOssRoutedExperts, **options
        )
        for prefix, tensors in stacks.items():
            for suffix, stack in zip(
                ("weight", "weight_scale", "bias"), tensors, strict=True
            ):
                parameter = getattr(layer, name := f"{prefix}_{suffix}")
                for expert, tensor in enumerate(stack):
                    shard = f"gpt_oss_{prefix}"
                    parameter.weight_loader(parameter, tensor, name, shard, expert)
        finish(layer)
        return lambda: layer.quant_method.apply(layer, x, weights, ROUTES, None, None)

    reference = GptOssExperts(
        GptOssConfig(
            num_local_experts=EXPERTS,
            hidden_size=HIDDEN,
            intermediate_size=width,
            experts_implementation="eager",
        )
    )
    reference.load_state_dict(
        {"gate_up_proj": up_values, "gate_up_proj_bias": up_bias}
        | {"down_proj": down_values, "down_proj_bias": down_bias}
    )
    expected = reference(x[:-1].float(), ROUTES[:-1], weights[:-1])
    assert_close(sum_over_ranks(2, build)[:-1], expected)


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
