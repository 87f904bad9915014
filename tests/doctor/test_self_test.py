"""The self-test passes our kernels, and fails each of them when it is wrong."""

from functools import partial

import pytest
import torch

from vllm.longtail import kernels
from vllm.longtail.doctor.self_test import run_checks
from vllm.longtail.kernels.packing import FORMATS
from vllm.longtail.kernels.variants import matmul_variants


def failures():
    return [check.name for check in run_checks("cpu") if not check.passed]


def does_nothing(op, *arguments):
    pass


def drops_the_last_key(op, output, query, cache, table, starts, lengths, *rest):
    op(output, query, cache, table, starts, lengths - 1, *rest)


def is_causal(op, *arguments):
    op(*arguments[:7], True, *arguments[8:])


def ignores_zero_points(op, output, x, format, weight, scales, zeros, *rest, **options):
    op(output, x, format, weight, scales, None, *rest, **options)


def writes_one_nan(op, output, *rest, **options):
    op(output, *rest, **options)
    output[-1, -1] = torch.nan


def ignores_route_weights(op, *arguments):
    op(*arguments[:-2])


def swaps_keys_and_values(op, cache, key, value, slots):
    op(cache, value, key, slots)


@pytest.fixture(autouse=True)
def torchs_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def plant(monkeypatch):
    def replace(name, fault):
        op = getattr(torch.ops.longtail, name)
        monkeypatch.setattr(torch.ops.longtail, name, partial(fault, op))

    kernels.load()
    return replace


def test_our_kernels_pass_in_every_variant(plant):
    ran = []

    def notes_the_variant(op, *arguments, variant):
        ran.append(variant)
        op(*arguments, variant=variant)

    plant("weight_only_matmul", notes_the_variant)
    assert failures() == []
    assert ran == [name for each in FORMATS for name in matmul_variants(each)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "expected"),
    [
        ("paged_attention", drops_the_last_key, ["prefill", "decode"]),
        ("paged_attention", does_nothing, ["prefill", "decode"]),
        ("varlen_attention", is_causal, ["vision"]),
        ("expert_matmul", ignores_route_weights, ["expert matmul"]),
        ("write_kv_cache", swaps_keys_and_values, ["cache write"]),
    ],
)
def test_a_wrong_kernel_fails(plant, name, fault, expected):
    plant(name, fault)
    assert failures() == expected


@pytest.mark.parametrize("fault", [ignores_zero_points, writes_one_nan])
def test_one_wrong_variant_fails_and_is_named(plant, fault):
    def in_one_variant(op, *arguments, variant):
        run = partial(fault, op) if variant == "int8_rows16" else op
        run(*arguments, variant=variant)

    plant("weight_only_matmul", in_one_variant)
    assert failures() == ["8-bit matmul", "int8_rows16"]
