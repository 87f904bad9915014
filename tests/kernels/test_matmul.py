"""The weight-only matrix kernels against dequantize-then-multiply in PyTorch."""

import random

import pytest
import torch

from tools.kernels.executor import Order
from tools.kernels.weights import FORMATS, Weights
from vllm.longtail.kernels.packing import pack

GUARD = 7.0
ROWS_OF_EACH_TILING = [3, 13, 29, 70]


def guarded(rows, columns, device, write):
    arena = torch.full((rows + 2, columns + 16), GUARD, dtype=torch.half, device=device)
    output = arena[1:-1, 8:-8]
    write(output)
    result = output.clone()
    output.fill_(GUARD)
    assert (arena == GUARD).all(), "the kernel wrote outside its output"
    return result


def assert_accurate(output, compute, values):
    """At most twice the error of fp16 weights and an fp16 result, against fp32."""
    exact = compute(values)
    allowed = 2 * (compute(values.half().float()).half() - exact).abs().max()
    error = (output - exact).abs().max()
    assert allowed.isfinite(), "the inputs overflow fp16"
    assert error <= allowed, f"inaccurate: {error} > {allowed}"


def inputs_for(weights, rows, inner):
    """With NaN just past each row, where a ragged last step must not look."""
    wide = weights.normal(rows, inner + 8)
    wide[:, inner:] = torch.nan
    return wide[:, :inner]


def check_dense(weights, rows, with_bias=False, spoil=None):
    values = weights.dequantized()
    columns, inner = values.shape
    x = inputs_for(weights, rows, inner)
    if spoil:
        spoil(x)
    bias = weights.normal(columns) if with_bias else None
    op = torch.ops.longtail.weight_only_matmul
    output = guarded(
        rows, columns, x.device, lambda out: op(out, x, *weights.arguments, bias)
    )
    assert_accurate(
        output, lambda w: x.float() @ w.T + (bias if with_bias else 0), values
    )
    return output


def check_experts(weights, ids, per_route=False, weighted=False):
    values = weights.dequantized()
    experts, columns, inner = values.shape
    ids = ids.to(values.device, torch.int32)
    x = inputs_for(weights, ids.numel() if per_route else len(ids), inner)
    factors = weights.normal(*ids.shape).float() if weighted else None
    bias = weights.normal(experts, columns) if weighted else None

    def write(output):
        torch.ops.longtail.expert_matmul(
            output, x, *weights.arguments, ids, factors, bias
        )

    def compute(values):
        rows = (
            x.float() if per_route else x.float().repeat_interleave(ids.shape[1], dim=0)
        )
        result = torch.full((len(rows), columns), GUARD, device=x.device)
        for expert in range(experts):
            routes = ids.flatten() == expert
            result[routes] = rows[routes] @ values[expert].T
            if weighted:
                result[routes] = (result[routes] + bias[expert]) * factors.view(-1, 1)[
                    routes
                ]
        return result

    output = guarded(ids.numel(), columns, x.device, write)
    assert_accurate(output, compute, values)
    return output


def random_routes(tokens, top_k, experts, seed=0):
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(seed))
    return scores.topk(top_k).indices


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rows", ROWS_OF_EACH_TILING)
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
def test_each_format(device, name, rows, group_size):
    check_dense(Weights(name, (72, 1280), group_size, device), rows, with_bias=True)


@pytest.mark.parametrize("name", FORMATS)
def test_enough_rows_for_wide_blocks(device, name):
    check_dense(Weights(name, (4104, 168), 64, device), 600, with_bias=True)


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129])
def test_rows_either_side_of_every_tile_edge(device, rows):
    check_dense(Weights("int4 with zeros", (40, 256), 128, device), rows)


@pytest.mark.parametrize("name", ["int4 with zeros", "int8", "fp8", "fp16"])
@pytest.mark.parametrize("inner", [8, 24, 40, 248, 264, 1016, 1032, 2752])
@pytest.mark.parametrize("rows", [2, 40])
def test_ragged_inner_dimension(device, name, inner, rows):
    check_dense(Weights(name, (24, inner), 128, device), rows)


@pytest.mark.parametrize("seed", range(30))
def test_random_matmul(device, seed):
    pick = random.Random(seed)
    shape = (8 * pick.randint(1, 20), 8 * pick.randint(1, 300))
    group_size = pick.choice([32, 64, 128, 256, 1024, None])
    weights = Weights(pick.choice(list(FORMATS)), shape, group_size, device, seed)
    check_dense(weights, pick.choice([1, pick.randint(1, 100)]), pick.random() < 0.5)


def test_no_rows(device):
    weights = Weights("int4", (32, 32), device=device)
    x = weights.normal(0, 32)
    op = torch.ops.longtail.weight_only_matmul
    assert (
        guarded(0, 32, device, lambda out: op(out, x, *weights.arguments)).numel() == 0
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rows", [3, 70])
def test_outlier_activations(device, name, rows):
    def spoil(x):
        x[:, ::97] *= 300

    check_dense(Weights(name, (64, 512), 128, device), rows, spoil=spoil)


def test_sums_pass_fp16s_range_on_the_way(device):
    codes = torch.full((32, 2048), 15, dtype=torch.uint8, device=device)
    codes[:, 1024:] = 1
    packed = pack(codes, torch.ones(32, 1, device=device), None, bits=4)
    x = torch.full((1, 2048), 1024.0, dtype=torch.half, device=device)
    x[0, 0] += 1
    output = x.new_empty(1, 32)
    torch.ops.longtail.weight_only_matmul(
        output, x, packed.weight, packed.scales, None, 2048
    )
    assert (output == 7).all()


@pytest.mark.parametrize("name", FORMATS)
def test_dequantization_is_exact(device, name):
    weights = Weights(name, (64, 128), 32, device)
    identity = torch.eye(128, dtype=torch.half, device=device)
    output = identity.new_empty(128, 64)
    torch.ops.longtail.weight_only_matmul(output, identity, *weights.arguments)
    assert torch.equal(output, weights.dequantized().half().T)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tokens", [1, 2, 17, 40, 90])
@pytest.mark.parametrize("second_layer", [False, True])
def test_experts(device, name, tokens, second_layer):
    weights = Weights(name, (6, 40, 192), 64, device)
    check_experts(weights, random_routes(tokens, 2, 6), second_layer, second_layer)


def test_experts_in_wide_blocks(device):
    check_experts(Weights("int4", (4, 4096, 64), 32, device), random_routes(300, 2, 4))


@pytest.mark.parametrize("tokens", [1, 5, 70])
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
def test_routes_to_absent_experts_are_left_alone(device, tokens):
    """As under expert parallelism, and in the padding of a CUDA graph."""
    ids = random_routes(tokens, 6, 9) - 2
    check_experts(Weights("int4", (5, 32, 64), 32, device), ids)


def test_expert_offsets_past_32_bits(device):
    small = Weights("fp16", (1, 64, 512), device=device)
    experts = 2**16 + 2
    large = torch.empty(experts, 64, 512, dtype=torch.half, device=device)
    large[-1] = small.arguments[0][0]
    ids = torch.tensor([[experts - 1]], dtype=torch.int32, device=device)
    x = small.normal(1, 512)
    output = x.new_empty(1, 64)
    torch.ops.longtail.expert_matmul(output, x, large, None, None, 0, ids)
    assert_accurate(output, lambda values: x.float() @ values[0].T, small.dequantized())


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
    weights = Weights("int4 with zeros", (3, 32, 64), 32, device)
    x, ids = weights.normal(4, 64), random_routes(4, 2, 3).to(device, torch.int32)
    dense = [each[0] for each in weights.arguments[:3]]
    for op, arguments in [
        (torch.ops.longtail.weight_only_matmul, (x.new_zeros(4, 32), x, *dense, 32)),
        (
            torch.ops.longtail.expert_matmul,
            (x.new_zeros(8, 32), x, *weights.arguments, ids),
        ),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda t: t[:1], "input has 2 rows, but output has 1"),
        (0, lambda t: t[:, :32], "weight must have size 1 in dimension 0, not 2"),
        (1, lambda t: t.float(), "input must have dtype Half"),
        (1, lambda t: t[:, :60], "input's width must be a multiple of 8, not 60"),
        (2, lambda t: t.long(), "fp16 weights take no scales"),
        (3, lambda t: None, "quantized weights need scales"),
        (4, lambda t: t.int(), "zeros must have dtype Byte"),
        (5, lambda n: 48, "group_size must be a power of two from 32"),
        (5, lambda n: 64, "scales must have size 2 in dimension 1, not 4"),
    ],
)
def test_bad_matmul_argument_is_named(device, index, spoil, message):
    weights = Weights("int4 with zeros", (64, 128), 32, device)
    arguments = [weights.normal(2, 64), weights.normal(2, 128), *weights.arguments]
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
        pack(codes, torch.full((8, 1), scale), None, bits=8)
