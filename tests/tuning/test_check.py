"""The check passes our kernels, and fails each of them when it is wrong."""

from functools import partial
from itertools import count

import pytest
import torch

from vllm.longtail.kernels.packing import FORMATS
from vllm.longtail.kernels.variants import matmul_variants
from vllm.longtail.tuning.check import catalogue
from vllm.longtail.tuning.check.case import check

pytestmark = pytest.mark.usefixtures("library")

_runs = count()


def result_of(name, multiprocessors=1):
    (kernel,) = (each for each in catalogue.ours() if each.name == name)
    return check(kernel, "cpu", multiprocessors)


def does_nothing(op, *arguments, **options):
    pass


def drops_the_last_key(
    op, output, query, cache, table, starts, lengths, *rest, **named
):
    op(output, query, cache, table, starts, lengths - 1, *rest, **named)


def is_causal(op, *arguments, **options):
    op(*arguments[:7], True, *arguments[8:], **options)


def forgets_its_sums(op, *arguments, log_sum_exp=None, **options):
    op(*arguments, **options)


def ignores_zero_points(op, output, x, format, weight, scales, zeros, *rest, **options):
    op(output, x, format, weight, scales, None, *rest, **options)


def writes_one_nan(op, output, *rest, **options):
    op(output, *rest, **options)
    output[-1, -1] = torch.nan


def writes_past_the_end(op, output, *rest, **options):
    op(output, *rest, **options)
    output.as_strided([1], [1], output.storage_offset() + output.numel()).zero_()


def has_a_race(op, output, *rest, **options):
    op(output, *rest, **options)
    output.view(torch.int16)[0, 0] ^= next(_runs) % 2


def swaps_keys_and_values(op, cache, key, value, *rest):
    op(cache, *((value, key) if key.shape == value.shape else (key, value)), *rest)


def test_every_variant_of_the_library_is_listed_once():
    names = [kernel.name for kernel in catalogue.ours()]
    tilings = [name for each in FORMATS for name in matmul_variants(each)]
    attention = [
        name
        for head_size in range(8, 513, 8)
        for kind in ((False, False), (False, True), (True, False), (True, True))
        for name in torch.ops.longtail.attention_variants(head_size, *kind)
    ]
    attention += ["latent_fp16", "latent_fp8"]
    assert len(names) == len(set(names))
    assert {*tilings, *(f"experts_{n}" for n in tilings), *attention} <= set(names)


@pytest.mark.parametrize(
    ("name", "op", "fault", "failure"),
    [
        ("head64_fp16", "paged_attention", drops_the_last_key, "wrong"),
        ("head64_fp8_adjusted", "paged_attention", does_nothing, "wrong"),
        ("head64_fp16", "varlen_attention", is_causal, "wrong"),
        pytest.param(
            *("latent_fp16", "latent_attention", drops_the_last_key, "wrong"),
            marks=pytest.mark.exhaustive,
        ),
        ("head64_fp16", "varlen_attention", forgets_its_sums, "wrong"),
        ("cache_write_fp16", "write_kv_cache", swaps_keys_and_values, "wrong"),
        ("cache_write_fp8", "write_kv_cache", swaps_keys_and_values, "wrong"),
        ("experts_int4_rows8", "expert_matmul", writes_one_nan, "wrong"),
        ("int4_dequantize", "dequantize", writes_one_nan, "wrong"),
        ("int8_rows16", "weight_only_matmul", ignores_zero_points, "wrong"),
        ("int8_rows16", "weight_only_matmul", writes_one_nan, "wrong"),
        ("int8_rows16", "weight_only_matmul", writes_past_the_end, "outside"),
        ("int8_rows16", "weight_only_matmul", has_a_race, "other bits"),
    ],
)
def test_a_kernel_passes_until_it_has_a_fault(monkeypatch, name, op, fault, failure):
    assert result_of(name).failure is None
    faulty = partial(fault, getattr(torch.ops.longtail, op))
    monkeypatch.setattr(torch.ops.longtail, op, faulty)
    assert failure in result_of(name).failure


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["head128_fp8", "int4_rows16", "experts_int4_rows16", "experts_fp8_torch"]
)
def test_the_cases_that_fill_a_card_pass_too(name):
    assert result_of(name, multiprocessors=80).failure is None
