"""The matmul variants on AMD's and Hygon's matrix cores, in fp16 and bf16."""

import pytest
import torch

from tests.kernels.checks import check_product
from tests.support.parameters import tiered
from tools.kernels.executor import MATRIX_INSTRUCTIONS, Executor, Order
from vllm.longtail.kernels import choices, matmul
from vllm.longtail.kernels.testing.errors import relative_error
from vllm.longtail.kernels.testing.matmul import (
    QUANTIZATIONS,
    DenseProduct,
    ExpertProduct,
    Weights,
)
from vllm.longtail.kernels.variants import DTYPES, matmul_variants, uses_matrix_cores
from vllm.longtail.tuning.check import matmul_cases
from vllm.longtail.tuning.check.case import check
from vllm.longtail.tuning.timing import matmul_trials

pytestmark = pytest.mark.only_on("gcn")

QUANTIZED = [name for name in QUANTIZATIONS if name != "fp16"]
ONE_OF_EACH_FORMAT = ["int4 with zeros", "int8", "nvfp4", "fp8"]
BOTH_DTYPES = pytest.mark.parametrize("dtype", DTYPES, ids=["fp16", "bf16"])


@pytest.fixture
def set_matrix_cores(library, pytestconfig):
    def set_to(*instructions):
        Executor().set_matrix_cores(*instructions)
        matmul._tilings.cache_clear()
        choices.reset()

    yield set_to
    set_to(pytestconfig.getoption("matrix_cores", None))


@pytest.fixture(params=MATRIX_INSTRUCTIONS)
def chip(request, library, on_card):
    """Each vendor's layout on the executor, or once whatever the card has."""
    if not on_card:
        request.getfixturevalue("set_matrix_cores")(request.param)
    elif request.param_index or not matmul_variants("int4", torch.bfloat16):
        pytest.skip("the card has one matrix instruction, or none")


def matrix_variants(format, dtype):
    found = matmul_variants(format, dtype).values()
    variants = [each for each in found if uses_matrix_cores(each.name)]
    assert len(variants) == 3
    return variants


@BOTH_DTYPES
@pytest.mark.parametrize("name", tiered(QUANTIZED, ONE_OF_EACH_FORMAT))
def test_matrix_variants(device, chip, name, dtype):
    for variant in matrix_variants(QUANTIZATIONS[name].format, dtype):
        weights = Weights(name, (variant.columns + 8, variant.inner + 40), 64, device)
        product = DenseProduct(weights, 2 * variant.rows - 1, True, dtype)
        check_product(product, variant=variant.name)


@BOTH_DTYPES
def test_matrix_variants_with_experts(device, chip, dtype):
    for variant in matrix_variants("fp4", dtype):
        weights = Weights("mxfp4", (3, 40, 96), device=device)
        ids = weights.routes(2 * variant.rows + 9, 2, 4)  # the last expert is absent
        product = ExpertProduct(weights, ids, True, True, True, dtype)
        check_product(product, variant=variant.name)


@BOTH_DTYPES
def test_matrix_variants_with_fewer_rows_and_splits(device, chip, dtype):
    for variant in matrix_variants("int4", dtype):
        weights = Weights("int4 with zeros", (40, 72), 32, device)
        for rows in (1, *variant.fewer_rows, *(n + 1 for n in variant.fewer_rows)):
            product = DenseProduct(weights, rows, dtype=dtype)
            check_product(product, variant=variant.name)
        if variant.min_split_inner:
            shape = 40, 2 * variant.min_split_inner + 40
            product = DenseProduct(Weights("int4", shape, 1024, device), 9, True, dtype)
            check_product(product, variant=variant.name)


@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
def test_bfloat16_keeps_its_range(device, chip, name):
    """Rows far outside fp16's range, in the kernels and in their twins."""
    weights = Weights(name, (40, 256), 128, device, magnitude=2.0**-6)
    product = DenseProduct(weights, 4, dtype=torch.bfloat16)
    product.input *= product.input.new_tensor([[1e-20], [1], [1e7], [1e30]])
    expected = product.reference(torch.double)
    for variant in (None, *matmul.twin_names(weights.format, False, torch.bfloat16)):
        output = product.new_output()
        matmul.linear(*product.arguments(output), variant=variant)
        assert relative_error(output, expected) < 0.01, f"inaccurate {variant}"


@pytest.mark.no_card
def test_rounding_weights_to_bfloat16_has_no_bias(set_matrix_cores):
    """With a scale of 7 bits, a third of these lie halfway between two bf16s."""
    set_matrix_cores("mfma")
    weights = Weights("int4", (32, 128))
    weights.tensors[1].fill_(127 / 64)
    exact = (weights._codes.float() - 8) * 127 / 64
    identity, output = torch.eye(128).bfloat16(), torch.empty(128, 32).bfloat16()
    torch.ops.longtail.weight_only_matmul(output, identity, *weights.arguments)
    errors = (output.T.float() - exact) * exact.sign()
    assert (errors.abs() <= (exact.bfloat16() - exact).abs()).all()
    assert errors.mean().abs() < 0.2 * errors.abs().mean()


@pytest.mark.no_card
def test_thread_order_changes_no_bit_on_matrix_cores(executor, set_matrix_cores):
    """One buffer of inputs needs a barrier on each side."""
    set_matrix_cores("mmac")
    product = DenseProduct(Weights("int8", (128, 384), 64), 17)
    forward = check_product(product, variant="int8_matrix64")
    for order in (Order.REVERSE, Order.SHUFFLED):
        executor.reset(order)
        assert torch.equal(check_product(product, variant="int8_matrix64"), forward)


@pytest.mark.no_card
@pytest.mark.parametrize(
    ("dtype", "tokens", "routing", "expected"),
    [
        (torch.half, 4, (), "int4_rows4"),
        (torch.half, 5, (), "int4_matrix16"),
        (torch.half, 32, (), "int4_matrix32"),
        (torch.half, 200, (), "int4_matrix64"),
        (torch.half, 256, (256, 8), "int4_matrix16"),
        (torch.bfloat16, 1, (), "int4_matrix16_bf16"),
    ],
)
def test_the_built_in_choice(set_matrix_cores, dtype, tokens, routing, expected):
    set_matrix_cores("mmac")
    shape = matmul.Shape("int4", 4096, 4096, 128, False, *routing, dtype=dtype)
    assert matmul.choose(shape, tokens, torch.empty(0)) == expected


@pytest.mark.no_card
def test_without_matrix_cores_bfloat16_is_refused(set_matrix_cores):
    set_matrix_cores(None)
    assert not matmul.takes(torch.bfloat16, "int4", for_experts=False)
    product = DenseProduct(Weights("int4", (32, 32)), 1, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="input must have dtype Half, not BFloat16"):
        product.run(product.new_output())


def failures_of_the_check(for_experts):
    kernels = [
        each
        for each in matmul_cases.kernels("int8", for_experts)
        if "rows" not in each.name or each.name.endswith("rows8")
    ]
    results = (check(kernel, "cpu", multiprocessors=1) for kernel in kernels)
    return {each.name: each.failure for each in results if each.failure}


@pytest.mark.no_card
@pytest.mark.parametrize("for_experts", [False, True])
def test_the_check_passes_the_right_layout(set_matrix_cores, for_experts):
    set_matrix_cores("mmac")
    assert failures_of_the_check(for_experts) == {}


@pytest.mark.no_card
@pytest.mark.parametrize("layouts", tiered(["mmac mfma", "mfma mmac"], ["mmac mfma"]))
def test_a_wrong_layout_fails_the_check_and_the_others_serve(set_matrix_cores, layouts):
    set_matrix_cores(*layouts.split())
    failures = failures_of_the_check(for_experts=False)
    planted = [each.name for dtype in DTYPES for each in matrix_variants("int8", dtype)]
    assert failures == dict.fromkeys(planted, "gave wrong results")

    choices.add_failures(failures)
    assert not matmul.takes(torch.bfloat16, "int8", for_experts=False)
    product = DenseProduct(Weights("int8", (64, 128)), 20)
    output = product.new_output()
    matmul.linear(*product.arguments(output))
    assert relative_error(output, product.reference(torch.double)) < 0.002


@pytest.mark.no_card
def test_the_timer_tries_bfloat16_beside_its_own_twin(set_matrix_cores):
    set_matrix_cores("mfma")
    weights = Weights("nvfp4", (32, 128))
    matrix = matmul.Matrix(32, 128, *weights.arguments, dtype=torch.bfloat16)
    trial = matmul_trials.trial([matrix], 2)
    tilings = list(matmul_variants("fp4", torch.bfloat16))
    assert list(trial.variants) == [*tilings, "fp4_dequantize_bf16"]
    calls = trial.prepare(1)
    expected = calls[trial.twin](0).clone()
    assert relative_error(calls[trial.built_in](0), expected) < 0.02
