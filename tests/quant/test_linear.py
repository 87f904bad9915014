"""Upstream's linear layers on our kernel, whole and sharded."""

import pytest
import torch

from tests.quant.layers import (
    as_rank,
    assert_close,
    finish,
    load,
    random_matrix,
    read_config,
    sum_over_ranks,
)
from tests.quant.recipes import (
    AWQ,
    FP8,
    GPTQ,
    AutoRound,
    ModelOpt,
    OrderedCompressed,
    SlimQuant,
    compressed_fp8,
    packed,
    preset,
)
from tests.support.parameters import tiered
from tools.kernels.executor import Executor
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
    record_metadata_for_reloading,
)
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

RECIPES = {
    **{f"awq-{size}": AWQ(size) for size in (32, 64, 96, 128, -1)},
    **{
        f"{version}-{bits}-bit-{size}-{symmetric=}": GPTQ(
            bits, size, symmetric, version
        )
        for version, size in (("gptq", 128), ("gptq", -1), ("gptq_v2", 32))
        for bits in (4, 8)
        for symmetric in (True, False)
    },
    **{
        f"w{bits}a16-{size}-{symmetric=}": packed(bits, size, symmetric)
        for size in (32, 64, 128, None)
        for bits in (4, 8)
        for symmetric in (True, False)
    },
    **{f"fp8-{each}": FP8(each) for each in ("tensor", "channel", "block")},
    "fp8-static": FP8("tensor", "static"),
    "compressed-fp8-tensor": compressed_fp8("tensor", "static"),
    "compressed-fp8-channel": compressed_fp8("channel", "dynamic"),
    "compressed-fp8-block": compressed_fp8("block"),
    **{name.lower(): preset(name) for name in ("NVFP4", "MXFP4", "W8A8", "W4A8")},
    "w8a8-per-tensor": preset("W8A8", strategy="tensor"),
    "w4a8-zero-points": preset("W4A8", symmetric=False),
    **{f"modelopt-{a}": ModelOpt(a) for a in ("NVFP4", "MXFP4", "FP8", "FP8_PB_WO")},
    **{
        packing: AutoRound(packing)
        for packing in ("auto_round", "auto_round:auto_gptq", "auto_round:auto_awq")
    },
    "slimquant": SlimQuant(8),
    "desc-act": GPTQ(4, 128, symmetric=False, desc_act=True),
    "desc-act-8-bit": GPTQ(8, 32, desc_act=True),
    "actorder-group": OrderedCompressed(packed(4, 64)),
}
# One for each layout and width, and for each way in which a shard meets its groups.
DISTINCT = (
    *("awq-96", "awq-128", "awq--1"),
    "gptq-4-bit-128-symmetric=True",
    "gptq-8-bit--1-symmetric=False",
    "gptq_v2-4-bit-32-symmetric=False",
    *("w4a16-128-symmetric=False", "w8a16-None-symmetric=True"),
    *("fp8-static", "fp8-channel", "fp8-block"),
    *("compressed-fp8-tensor", "compressed-fp8-channel", "compressed-fp8-block"),
    *("nvfp4", "mxfp4", "w8a8", "w4a8-zero-points", "modelopt-NVFP4"),
    *("modelopt-FP8_PB_WO", "auto_round", "desc-act", "actorder-group"),
)
each_recipe = pytest.mark.parametrize(
    "recipe", tiered(RECIPES.values(), [RECIPES[n] for n in DISTINCT]), ids=RECIPES
)
INPUTS = 384


def replicated(recipe, stored, outputs, inputs=INPUTS):
    config = read_config(recipe.config())
    layer = ReplicatedLinear(inputs, outputs, "bias" in stored, quant_config=config)
    load(layer, stored)
    return finish(layer)


@each_recipe
@pytest.mark.parametrize("ranks", tiered([1, 2, 4], [1, 4]))
def test_row_shards_add_up_though_they_cut_groups(recipe, ranks):
    stored, weight = recipe.quantize(random_matrix(160, INPUTS))
    bias, x = torch.randn(160).half(), torch.randn(2, INPUTS).half()

    def build(rank):
        layer = RowParallelLinear(
            INPUTS, 160, quant_config=read_config(recipe.config())
        )
        layer.reduce_results = False
        load(layer, stored | {"bias": bias})
        finish(layer)
        return lambda: layer(x.chunk(ranks, dim=1)[rank])[0]

    assert_close(sum_over_ranks(ranks, build), x.float() @ weight.T + bias)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "w8a8"])
@pytest.mark.parametrize("size", [0.002, 30])
def test_small_and_large_scales_under_outliers(name, size):
    """Rows of 0.002 give int8 scales below fp16's normal range."""
    stored, weight = RECIPES[name].quantize(random_matrix(64, INPUTS) * size)
    x = torch.randn(2, INPUTS).index_fill(1, torch.tensor([3, 200]), 3000).half()
    with as_rank():
        layer = replicated(RECIPES[name], stored, 64)
        assert_close(layer(x)[0], x.float() @ weight.T)


def test_a_shard_may_halve_an_mxfp4_group():
    stored, weight = RECIPES["mxfp4"].quantize(random_matrix(32, 96))
    x = torch.randn(2, 48).half()
    with as_rank(1, 2):
        config = read_config(RECIPES["mxfp4"].config())
        layer = RowParallelLinear(
            96, 32, False, quant_config=config, reduce_results=False
        )
        load(layer, stored)
        assert_close(finish(layer)(x)[0], x.float() @ weight[:, 48:].T)


def test_fused_matrices_with_activation_orders_of_their_own():
    recipe, x, weights = RECIPES["desc-act"], torch.randn(2, INPUTS).half(), []
    with as_rank():
        config = read_config(recipe.config())
        layer = MergedColumnParallelLinear(INPUTS, [64, 40], quant_config=config)
        layer.bias.normal_()
        for shard, outputs in enumerate([64, 40]):
            matrix = random_matrix(outputs, INPUTS)
            stored, weight = recipe.quantize(matrix, torch.randperm(INPUTS))
            load(layer, stored, shard)
            weights.append(weight)
        found, _ = finish(layer)(x)
    assert_close(found, x.float() @ torch.cat(weights).T + layer.bias)


def test_fp8_with_one_weight_scale_inv_as_transformers_names_it():
    recipe = FP8("tensor", "static")
    stored, weight = recipe.quantize(random_matrix(32, INPUTS))
    stored["weight_scale_inv"] = stored.pop("weight_scale")
    stored["activation_scale"] = stored.pop("input_scale")
    with as_rank():
        layer = replicated(recipe, stored, 32)
        assert_close(get_and_maybe_dequant_weights(layer, torch.half), weight)


@each_recipe
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (3, 4)])
def test_each_fused_matrix_keeps_its_own_scales(recipe, rank, ranks):
    """With four ranks, each holds a copy of one of the two KV heads."""
    x, expected = torch.randn(2, INPUTS).half(), []
    with as_rank(rank, ranks):
        config = read_config(recipe.config())
        layer = QKVParallelLinear(INPUTS, 40, 4, 2, False, quant_config=config)
        for shard, heads, size in (("q", 4, 1), ("k", 2, 5), ("v", 2, 0.3)):
            stored, weight = recipe.quantize(random_matrix(heads * 40, INPUTS) * size)
            load(layer, stored, shard)
            parts = min(ranks, heads)
            expected.append(x.float() @ weight.chunk(parts)[rank * parts // ranks].T)
        outputs = finish(layer)(x)[0].split([each.size(1) for each in expected], dim=1)
    for found, wanted in zip(outputs, expected, strict=True):
        assert_close(found, wanted)


@each_recipe
def test_matrices_that_the_checkpoint_has_fused(recipe):
    stored, weight = recipe.quantize(random_matrix(2 * 80, INPUTS))
    x = torch.randn(2, INPUTS).half()
    with as_rank(1, 2):
        config = read_config(recipe.config())
        layer = MergedColumnParallelLinear(INPUTS, [80, 80], False, quant_config=config)
        load(layer, stored)
        rows = torch.cat([weight[40:80], weight[120:]])
        assert_close(finish(layer)(x)[0], x.float() @ rows.T)


@pytest.mark.parametrize(
    ("recipe", "fields", "vocabulary"),
    [
        (AWQ(64), {"lm_head": True}, 128),
        (GPTQ(4, 64), {"lm_head": True}, 128),
        (compressed_fp8("tensor"), {"ignore": []}, 104),  # which upstream pads
        (preset("NVFP4"), {"ignore": []}, 104),
        (GPTQ(4, 64, desc_act=True), {"lm_head": True}, 128),
    ],
)
def test_a_quantized_output_head(recipe, fields, vocabulary):
    stored, weight = recipe.quantize(random_matrix(vocabulary, INPUTS))
    x, fields = torch.randn(2, INPUTS).half(), recipe.config() | fields
    for group in fields.get("config_groups", {}).values():
        group["targets"] = ["lm_head"]
    with as_rank(1, 2):
        config = read_config(fields)
        head = ParallelLMHead(vocabulary, INPUTS, quant_config=config, prefix="lm_head")
        head.quant_config = config
        load(head, stored)
        logits = finish(head).quant_method.apply(head, x)
    assert_close(logits[:, : vocabulary - 64], x.float() @ weight[64:].T)


@pytest.mark.parametrize("recipe", [AWQ(64), GPTQ(4, 64)])
def test_an_output_head_that_cannot_be_padded_is_refused(recipe):
    with as_rank(0, 1):
        config = read_config(recipe.config() | {"lm_head": True})
        with pytest.raises(ValueError, match="vocabulary of 104 needs padding"):
            ParallelLMHead(104, INPUTS, quant_config=config, prefix="lm_head")


def test_a_zero_point_of_zero_in_gptq_v1():
    """Less one, it has borrowed from its neighbour in the word."""
    recipe, matrix = GPTQ(4, 128, symmetric=False), random_matrix(32, INPUTS)
    matrix[::3] = matrix[::3].abs()
    stored, weight = recipe.quantize(matrix)
    with as_rank():
        layer = replicated(recipe, stored, 32)
        assert_close(get_and_maybe_dequant_weights(layer, torch.half), weight)


@each_recipe
def test_only_the_packed_weights_stay_in_memory(recipe):
    stored, _ = recipe.quantize(random_matrix(128, INPUTS))
    with as_rank():
        layer = replicated(recipe, stored, 128)
    scheme = layer.quant_method.scheme
    groups = layer.quant_method.kernel.shard.groups
    # A scale keeps the bytes into which a trainer's update is loaded.
    per_group = scheme.scale_dtype.itemsize + scheme.has_zero_points
    needed = 128 * (INPUTS * scheme.bits // 8 + groups * per_group)
    needed += 4 * INPUTS * scheme.is_ordered
    needed += 4 * 128 * scheme.is_float4
    owners = layer, layer.quant_method, layer.quant_method.kernel
    others = [v for o in owners for v in vars(o).values() if torch.is_tensor(v)]
    held = sum(t.untyped_storage().nbytes() for t in [*layer.parameters(), *others])
    assert held == needed


@pytest.mark.parametrize(
    "recipe",
    [
        *(AWQ(64), GPTQ(4, 64), FP8("tensor", "static")),
        *(RECIPES[name] for name in ("nvfp4", "w4a8", "desc-act")),
    ],
)
def test_reloaded_weights_keep_their_addresses(recipe):
    """As a trainer's update must, for CUDA graphs to stay valid."""
    old, _ = recipe.quantize(random_matrix(64, INPUTS))
    new, weight = recipe.quantize(random_matrix(64, INPUTS))
    x = torch.randn(2, INPUTS).half()
    with as_rank():
        config = read_config(recipe.config())
        layer = ReplicatedLinear(INPUTS, 64, False, quant_config=config)
        record_metadata_for_reloading(layer)
        load(layer, old)
        addresses = [each.data_ptr() for each in finish(layer).parameters()]
        initialize_layerwise_reload(layer)
        load(layer, new)
        finalize_layerwise_reload(layer, None)
        assert [each.data_ptr() for each in layer.parameters()] == addresses
        assert_close(layer(x)[0], x.float() @ weight.T)


@pytest.mark.parametrize(
    "recipe",
    [
        *(GPTQ(4, 64), packed(4, 64), FP8("tensor", "static")),
        *(RECIPES[name] for name in ("nvfp4", "mxfp4", "w4a8-zero-points", "desc-act")),
    ],
)
def test_dummy_weights_run(recipe):
    with as_rank():
        config = read_config(recipe.config())
        layer = ReplicatedLinear(INPUTS, 64, False, quant_config=config)
        for name, parameter in layer.named_parameters():
            initialize_single_dummy_weight(parameter, name=name)
        assert finish(layer)(torch.ones(1, INPUTS))[0].isfinite().all()


@pytest.mark.parametrize(
    "recipe", [AWQ(32), packed(8), FP8("tensor"), FP8("block"), preset("NVFP4")]
)
@pytest.mark.parametrize("size", [1, 300])
def test_float32_activations_cannot_overflow(recipe, size):
    stored, weight = recipe.quantize(random_matrix(64, INPUTS) * size)
    # The worst case for an output is an input that points along a row of weights.
    x = torch.cat([torch.randn(4, INPUTS), weight[:2], weight[:1].sign()])
    x *= torch.tensor([1e-9, 1, 1e4, 1e9, 1, 1e6, 6e4])[:, None]
    bias = torch.zeros(64).index_fill(0, torch.tensor(5), 1e-12)
    with as_rank(dtype=torch.float32):
        layer = replicated(recipe, stored | {"bias": bias}, 64)
        output, _ = layer(x)
        assert torch.equal(layer(torch.zeros(1, INPUTS))[0][0], bias)
    assert output.dtype == torch.float32
    assert output.abs().max() > torch.finfo(torch.half).max
    assert_close(output, x @ weight.T + bias)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_one_compiled_graph_serves_any_number_of_rows(dtype):
    stored, _ = AWQ(64).quantize(random_matrix(64, INPUTS))
    with as_rank(dtype=dtype), torch._dynamo.config.patch(error_on_recompile=True):
        torch.compiler.reset()
        layer = replicated(AWQ(64), stored, 64)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        for rows in (300, 2, 9):
            x = torch.randn(rows, INPUTS)
            torch._dynamo.mark_dynamic(x, 0)
            executor = Executor()
            executor.reset()
            assert torch.equal(compiled(x)[0], layer(x)[0])
            assert executor.launches("weight_only_matmul") == 2
