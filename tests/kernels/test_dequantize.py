"""The kernel that writes packed weights out as fp16."""

import pytest
import torch

from vllm.longtail.kernels.testing.matmul import QUANTIZATIONS, UNTOUCHED, Weights

PACKED = [name for name in QUANTIZATIONS if name != "fp16"]


def dequantize(shape, device, *arguments):
    """Write between two columns that must stay intact."""
    columns, inner = shape
    arena = torch.full((columns + 2, inner), UNTOUCHED, dtype=torch.half, device=device)
    torch.ops.longtail.dequantize(arena[1:-1], *arguments)
    assert (arena[[0, -1]] == UNTOUCHED).all(), "the kernel wrote outside its output"
    return arena[1:-1]


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize(
    ("shape", "group_size"), [((72, 552), 32), ((33, 384), 128), ((1, 8), None)]
)
def test_dequantize_is_exact(device, name, shape, group_size):
    weights = Weights(name, shape, group_size, device)
    values = dequantize(shape, device, *weights.arguments)
    assert torch.equal(values, weights.dequantized().half()), "inaccurate weights"


def test_dequantize_a_slice_of_panels(device):
    weights = Weights("int4 with zeros", (104, 128), 64, device)
    tensors = (each[2:] for each in weights.tensors)
    values = dequantize((40, 128), device, "int4", *tensors, 64)
    assert torch.equal(values, weights.dequantized().half()[64:])


@pytest.mark.no_card
@pytest.mark.parametrize("name", ["int4 with zeros", "fp8"])
def test_dequantize_moves_whole_sectors_once(executor, name):
    weights = Weights(name, (64, 512), 32)
    executor.reset(count_traffic=True)
    values = dequantize(weights.shape, "cpu", *weights.arguments)
    traffic = executor.traffic("dequantize")
    packed_bytes = sum(each.nbytes for each in weights.tensors if each is not None)
    assert 32 * traffic.loaded_sectors == packed_bytes
    assert 32 * traffic.stored_sectors == values.nbytes
    assert traffic.bank_conflicts == 0


def test_dequantize_opcheck(device):
    weights = Weights("int4 with zeros", (32, 64), 32, device)
    output = torch.zeros(weights.shape, dtype=torch.half, device=device)
    op = torch.ops.longtail.dequantize.default
    results = torch.library.opcheck(op, (output, *weights.arguments))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda t: t[:32], "weight must have size 1 in dimension 0, not 2"),
        (0, lambda t: t.repeat(1, 2)[:, :64], "output must be contiguous"),
        (1, lambda _: "fp16", "fp16 weights are not quantized"),
    ],
)
def test_bad_dequantize_argument_is_named(device, index, spoil, message):
    weights = Weights("int4", (64, 64), 32, device)
    output = torch.zeros(weights.shape, dtype=torch.half, device=device)
    arguments = [output, *weights.arguments]
    arguments[index] = spoil(arguments[index])
    with pytest.raises(RuntimeError, match=message):
        torch.ops.longtail.dequantize(*arguments)
