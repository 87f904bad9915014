"""The weight-only matrix kernels against dequantize-then-multiply in PyTorch."""

import random

import pytest
import torch

from tests.kernels.checks import assert_within_bound, check_product, guarded
from tests.support.parameters import tiered
from tools.kernels.executor import Order
from vllm.longtail.kernels import matmul
from vllm.longtail.kernels.packing import FORMATS, pack, unpack
from vllm.longtail.kernels.testing.errors import relative_error
from vllm.longtail.kernels.testing.matmul import (
    QUANTIZATIONS,
    DenseProduct,
    ExpertProduct,
    Weights,
)
from vllm.longtail.kernels.testing.seeded import Seeded
from vllm.longtail.kernels.variants import matmul_variants

ROWS_OF_EACH_TILING = [3, 13, 29, 70]
ONE_OF_EACH_FORMAT = ["int4 with zeros", "int8", "nvfp4", "fp8", "fp16"]


def check_dense(weights, rows, with_bias=False, **options):
    return check_product(DenseProduct(weights, rows, with_bias), **options)


def check_experts(weights, ids, second_layer=False, **options):
    product = ExpertProduct(
        weights,
        ids,
        input_per_route=second_layer,
        with_bias=second_layer,
        with_route_weights=second_layer,
    )
    return check_product(product, **options)


def random_routes(tokens, top_k, experts):
    return Seeded().routes(tokens, top_k, experts)


@pytest.mark.parametrize("name", tiered(QUANTIZATIONS, ONE_OF_EACH_FORMAT))
def test_every_variant(device, name):
    for variant in matmul_variants(QUANTIZATIONS[name].format).values():
        shape = variant.columns + 8, 2 * variant.inner + 40
        weights = Weights(name, shape, 64, device)
        rows = max(2, 2 * variant.rows - 1)
        check_dense(weights, rows, with_bias=True, variant=variant.name)


@pytest.mark.parametrize("name", tiered(QUANTIZATIONS, ["int4 with zeros", "fp16"]))
def test_every_variant_with_experts(device, name):
    for variant in matmul_variants(QUANTIZATIONS[name].format).values():
        weights = Weights(name, (3, 40, 192), 64, device)
        ids = random_routes(2 * variant.rows + 2, 2, 4)  # the last expert is absent
        check_experts(weights, ids, second_layer=True, variant=variant.name)


@pytest.mark.parametrize(
    "name", tiered(["int4 with zeros", "mxfp4"], ["int4 with zeros"])
)
def test_every_variant_with_fewer_rows(device, name):
    for variant in matmul_variants(QUANTIZATIONS[name].format).values():
        weights = Weights(name, (40, variant.inner + 40), 64, device)
        for rows in variant.fewer_rows:
            check_dense(weights, rows, variant=variant.name)
            check_dense(weights, rows + 1, variant=variant.name)


def test_variants_have_distinct_names(device):
    names = [n for each in FORMATS for n in torch.ops.longtail.matmul_variants(each)]
    assert len(set(names)) == len(names) >= 20


@pytest.mark.no_card
@pytest.mark.no_matrix_cores
@pytest.mark.parametrize("format", FORMATS)
def test_shapes_choose_just_the_variants_that_are_listed(executor, format):
    """So whatever checks the list has checked all that an engine can launch."""
    default, peer = torch.ops.longtail.default_matmul_variant, torch.empty(0)
    chosen = {
        default(peer, format, rows, columns, inner, *routing)
        for rows in (*range(1, 66), 4096)
        for columns in (256, 5120)
        for inner in (128, 1536, 5120)
        for routing in ((), (4, 2), (256, 8))
    }
    for_timer = {f"{format}_rows16_two_waves"}
    assert chosen == matmul_variants(format).keys() - for_timer


@pytest.mark.no_card
@pytest.mark.parametrize("tokens", [1, 9, 40, 700])
def test_the_default_variant_is_the_one_launched(executor, tokens):
    default = torch.ops.longtail.default_matmul_variant
    dense = DenseProduct(Weights("int4", (4096, 64)), tokens)
    experts = ExpertProduct(Weights("int4", (8, 64, 128)), random_routes(tokens, 2, 8))
    for product, sizes in ((dense, (4096, 64)), (experts, (64, 128, 8, 2))):
        with executor.recording():
            product.run(product.new_output())
        name = default(product.input, "int4", tokens, *sizes)
        assert executor.last_variant(product.op) == name


@pytest.mark.no_card
def test_a_named_variant_is_the_one_launched(executor):
    product = DenseProduct(Weights("int8", (32, 32)), 1)
    for name in matmul_variants("int8"):
        product.run(product.new_output(), variant=name)
        assert executor.last_variant("weight_only_matmul") == name


@pytest.mark.parametrize("name", QUANTIZATIONS)
@pytest.mark.parametrize("rows", tiered(ROWS_OF_EACH_TILING, [3]))
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
def test_each_format(device, name, rows, group_size):
    check_dense(Weights(name, (72, 1280), group_size, device), rows, with_bias=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_enough_rows_for_wide_blocks(device, name):
    check_dense(Weights(name, (4104, 168), 64, device), 600, with_bias=True)


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129])
def test_rows_either_side_of_every_tile_edge(device, rows):
    check_dense(Weights("int4 with zeros", (40, 256), 128, device), rows)


@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
@pytest.mark.parametrize(
    "inner", tiered([8, 24, 40, 248, 264, 1016, 1032, 2752], [8, 248, 1032])
)
@pytest.mark.parametrize("rows", [2, 40])
def test_ragged_inner_dimension(device, name, inner, rows):
    check_dense(Weights(name, (24, inner), 128, device), rows)


@pytest.mark.parametrize("seed", tiered(range(30), [0, 1, 2]))
def test_random_matmul(device, seed):
    pick = random.Random(seed)
    shape = (8 * pick.randint(1, 20), 8 * pick.randint(1, 300))
    group_size = pick.choice([32, 64, 128, 256, 1024, None])
    weights = Weights(pick.choice(list(QUANTIZATIONS)), shape, group_size, device, seed)
    check_dense(weights, pick.choice([1, pick.randint(1, 100)]), pick.random() < 0.5)


def test_no_rows(device):
    product = DenseProduct(Weights("int4", (32, 32), device=device), rows=0)
    assert guarded(product.output_shape, device, product.run).numel() == 0


@pytest.mark.parametrize("name", QUANTIZATIONS)
@pytest.mark.parametrize("rows", tiered([3, 70], [3]))
def test_outlier_activations(device, name, rows):
    product = DenseProduct(Weights(name, (64, 512), 128, device), rows)
    product.input[:, ::97] *= 300
    check_product(product)


@pytest.mark.parametrize("name", ["int8", "nvfp4", "mxfp4", "fp8"])
@pytest.mark.parametrize(
    ("magnitude", "outlier"), [(2.0**-12, 60000), (2.0**-6, 8000), (16, 1)]
)
def test_scales_and_activations_at_the_ends_of_their_ranges(
    device, name, magnitude, outlier
):
    """From scales of 1e-6, and global scales of 2e-7, to weights in the hundreds."""
    weights = Weights(name, (40, 512), 128, device, magnitude=magnitude)
    product = DenseProduct(weights, 3)
    product.input[:, 5::197] = outlier
    expected = product.reference(torch.double)
    for variant in (None, *matmul.twin_names(weights.format, for_experts=False)):
        output = product.new_output()
        matmul.linear(*product.arguments(output), variant=variant)
        assert relative_error(output, expected) < 0.002, f"inaccurate {variant}"


@pytest.mark.parametrize(
    ("scales", "global_scale", "group_size"),
    [
        (torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn), 3e-9, 16),
        (torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn), 20.0, 16),
        (torch.arange(90, 115, dtype=torch.uint8).view(torch.float8_e8m0fnu), 1, 32),
    ],
)
def test_fp4_is_exact_for_every_code_and_scale(
    device, scales, global_scale, group_size
):
    """A column has all the scales, and each column has a code of its own."""
    inner = len(scales) * group_size
    codes = torch.arange(16, dtype=torch.uint8)[:, None].expand(16, inner)
    factor = torch.tensor(float(global_scale))
    packed = pack(codes, scales.expand(16, -1), None, "fp4", factor)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    # A row for each group, which lifts its small weights into fp16's range.
    gain = 1.0 if global_scale > 1 else 2.0**15
    x = torch.zeros(len(scales), inner, dtype=torch.half)
    x[range(len(scales)), range(3, inner, group_size)] = gain
    expected = scales.float()[:, None] * torch.cat([values, -values]) * gain * factor
    output = x.new_empty(expected.shape, device=device)
    weights = packed.weight.to(device), packed.scales.to(device), None, group_size
    torch.ops.longtail.weight_only_matmul(output, x.to(device), "fp4", *weights)
    assert torch.equal(output.cpu(), expected.half()), "inaccurate fp4"


@pytest.mark.parametrize(("format", "middle"), [("int4", 8), ("int8", 128)])
def test_signed_codes_are_packed_as_their_unsigned_ones(format, middle):
    codes = torch.arange(-middle, middle).repeat(8, 4).to(torch.int8)
    scales, zeros = torch.ones(8, 1), torch.arange(-4, 4, dtype=torch.int8)[:, None]
    for points in (None, zeros):
        packed = pack(codes, scales, points, format)
        tensors = packed.weight, packed.scales, packed.zeros
        values = unpack(format, *tensors, codes.size(1), *codes.shape)
        assert torch.equal(values, codes.half() - (0 if points is None else points))


def test_sums_pass_fp16s_range_on_the_way(device):
    codes = torch.full((32, 2048), 15, dtype=torch.uint8, device=device)
    codes[:, 1024:] = 1
    packed = pack(codes, torch.ones(32, 1, device=device), None, "int4")
    x = torch.full((1, 2048), 1024.0, dtype=torch.half, device=device)
    x[0, 0] += 1
    output = x.new_empty(1, 32)
    torch.ops.longtail.weight_only_matmul(
        output, x, "int4", packed.weight, packed.scales, None, 2048
    )
    assert (output == 7).all()


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_dequantization_is_exact(device, name):
    weights = Weights(name, (64, 128), 32, device)
    identity = torch.eye(128, dtype=torch.half, device=device)
    output = identity.new_empty(128, 64)
    torch.ops.longtail.weight_only_matmul(output, identity, *weights.arguments)
    assert torch.equal(output, weights.dequantized().half().T)


@pytest.mark.parametrize("name", QUANTIZATIONS)
@pytest.mark.parametrize("tokens", tiered([1, 2, 17, 40, 90], [1, 17]))
@pytest.mark.parametrize("second_layer", [False, True])
def test_experts(device, name, tokens, second_layer):
    weights = Weights(name, (6, 40, 192), 64, device)
    check_experts(weights, random_routes(tokens, 2, 6), second_layer)


@pytest.mark.exhaustive
def test_experts_in_wide_blocks(device):
    check_experts(Weights("int4", (4, 4096, 64), 32, device), random_routes(300, 2, 4))


@pytest.mark.parametrize("tokens", tiered([1, 5, 70], [1, 5]))
def test_many_experts_that_are_mostly_idle(device, tokens):
    check_experts(
        Weights("int4", (128, 32, 64), 32, device), random_routes(tokens, 8, 128)
    )


@pytest.mark.parametrize("expert", [0, 7, 15])
def test_every_token_chooses_one_expert(device, expert):
    check_experts(
        Weights("fp16", (16, 32, 64), device=device), torch.full((75, 1), expert)
    )


@pytest.mark.parametrize("tokens", [1, 3, 60])
def test_routes_to_absent_experts_get_zeros(device, tokens):
    """As under expert parallelism, and in the padding of a CUDA graph."""
    ids = random_routes(tokens, 6, 9) - 2
    weights = Weights("int4", (5, 32, 64), 32, device)
    output = check_experts(weights, ids, second_layer=True)
    assert not output[((ids < 0) | (ids >= 5)).flatten()].any()


def test_expert_offsets_past_32_bits(device):
    small = DenseProduct(Weights("fp16", (64, 512), device=device), rows=1)
    experts = 2**16 + 2
    large = torch.empty(experts, 64, 512, dtype=torch.half, device=device)
    large[-1] = small.weights.tensors[0]
    ids = torch.tensor([[experts - 1]], dtype=torch.int32, device=device)
    output, weights = small.new_output(), ("fp16", large, None, None, 0)
    torch.ops.longtail.expert_matmul(output, small.input, *weights, ids)
    assert_within_bound(output, small.reference, "last expert")


@pytest.mark.parametrize("rows", ROWS_OF_EACH_TILING)
def test_matmul_reruns_are_bit_equal(device, rows):
    first, second = (
        check_dense(Weights("int4", (64, 2048), 64, device), rows) for _ in range(2)
    )
    assert torch.equal(first, second)


@pytest.mark.no_card
@pytest.mark.parametrize("rows", ROWS_OF_EACH_TILING)
def test_matmul_thread_order_changes_no_bit(executor, rows):
    def run():
        dense = check_dense(Weights("int4", (32, 3200), 64), rows)
        return dense, check_experts(
            Weights("int8", (3, 32, 64)), random_routes(rows, 2, 3)
        )

    forward = run()
    for order in (Order.REVERSE, Order.SHUFFLED):
        executor.reset(order)
        assert all(map(torch.equal, run(), forward)), f"inaccurate in {order!r}"


def test_matmul_opcheck(device):
    dense, experts = (
        Weights("int4 with zeros", shape, 32, device)
        for shape in ((32, 64), (3, 32, 64))
    )
    for product in (
        DenseProduct(dense, 4),
        ExpertProduct(experts, random_routes(4, 2, 3)),
    ):
        product.input = product.input.clone()  # opcheck takes NaN != NaN for a mutation
        op = getattr(torch.ops.longtail, product.op).default
        results = torch.library.opcheck(op, product.arguments(product.new_output()))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda t: t[:1], "input has 2 rows, but output has 1"),
        (0, lambda t: t[:, :32], "weight must have size 1 in dimension 0, not 2"),
        (1, lambda t: t.float(), "input must have dtype Half"),
        (1, lambda t: t[:, :60], "input's width must be a multiple of 8, not 60"),
        (2, lambda _: "fp16", "fp16 weights take no scales"),
        (2, lambda _: "int8", "weight must have dtype Byte, not Int"),
        (2, lambda _: "fp4", "scales must have dtype Short, not Half"),
        (2, lambda _: "int3", f"format must be one of {', '.join(FORMATS)}, not int3"),
        (3, lambda t: t.view(torch.uint8), "weight must have dtype Int, not Byte"),
        (4, lambda t: None, "quantized weights need scales"),
        (5, lambda t: t.int(), "zeros must have dtype Byte"),
        (6, lambda n: 48, "group_size must be a power of two from 32"),
        (6, lambda n: 64, "scales must have size 2 in dimension 1, not 4"),
        (8, lambda _: "int8_rows8", "variant must be one of int4_.*, not int8_rows8"),
    ],
)
def test_bad_matmul_argument_is_named(device, index, spoil, message):
    product = DenseProduct(Weights("int4 with zeros", (64, 128), 32, device), 2)
    arguments = [*product.arguments(product.new_output()), None]
    arguments[index] = spoil(arguments[index])
    with pytest.raises(RuntimeError, match=message):
        torch.ops.longtail.weight_only_matmul(*arguments)


@pytest.mark.parametrize(
    ("code", "scale", "message"),
    [
        (torch.nan, 1.0, "hold NaN"),
        (1.0, 300.0, "too large"),
        (1.0, torch.nan, "is NaN"),
    ],
)
def test_packing_refuses_what_would_come_out_wrong(code, scale, message):
    codes = torch.full((8, 32), code).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=message):
        pack(codes, torch.full((8, 1), scale), None, "fp8")


@pytest.mark.parametrize(
    ("code", "scale", "global_scale", "message"),
    [
        (16, 1.0, 1.0, "does not fit the 4 bits"),
        (1, torch.nan, 1.0, "is NaN"),
        (1, 1.0, torch.inf, "too large"),
        (1, 2.0**14, 1.0, "too large"),
        (1, -1.0, 1.0, "negative"),
        (1, 1.1, 1.0, "E4M3 or E8M0"),
    ],
)
def test_packing_refuses_fp4_that_would_come_out_wrong(
    code, scale, global_scale, message
):
    codes = torch.full((8, 32), code, dtype=torch.uint8)
    with pytest.raises(ValueError, match=message):
        pack(codes, torch.full((8, 2), scale), None, "fp4", torch.tensor(global_scale))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_fp4_padding_is_zero(dtype):
    """Whole columns of the lowest scale, which for E8M0 is 2^-127."""
    nothing = torch.zeros(8, 32, dtype=torch.uint8)
    packed = pack(nothing, nothing[:, :2].view(dtype), None, "fp4")
    assert not unpack("fp4", packed.weight, packed.scales, None, 16, 8, 32).any()


def test_fp4_takes_only_its_own_groups(device):
    product = DenseProduct(Weights("nvfp4", (32, 64), device=device), 1)
    product.weights.group_size = 64
    with pytest.raises(RuntimeError, match="must be 16 or 32 for fp4 weights, not 64"):
        product.run(product.new_output())
