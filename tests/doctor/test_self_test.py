"""The self-test passes our kernels, and fails each of them when it is wrong."""

import pytest
import torch

from vllm.longtail import kernels
from vllm.longtail.doctor.self_test import run_checks


def failures():
    return [check.name for check in run_checks("cpu") if not check.passed]


def does_nothing(op, *arguments):
    pass


def drops_the_last_key(op, output, query, cache, table, starts, lengths, *rest):
    op(output, query, cache, table, starts, lengths - 1, *rest)


def is_causal(op, *arguments):
    op(*arguments[:-1], True)


def drops_a_group(op, output, x, format, weight, scales, *rest):
    op(output, x, format, weight, scales * (torch.arange(2)[:, None] > 0), *rest)


def swaps_keys_and_values(op, cache, key, value, slots):
    op(cache, value, key, slots)


@pytest.fixture(autouse=True)
def torchs_settings():
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        yield
    torch.set_num_threads(threads)


def test_our_kernels_pass():
    assert failures() == []


@pytest.mark.parametrize(
    ("name", "fault", "expected"),
    [
        ("paged_attention", drops_the_last_key, ["prefill", "decode"]),
        ("paged_attention", does_nothing, ["prefill", "decode"]),
        ("varlen_attention", is_causal, ["vision"]),
        ("weight_only_matmul", drops_a_group, ["4-bit matmul"]),
        ("write_kv_cache", swaps_keys_and_values, ["cache write"]),
    ],
)
def test_a_wrong_kernel_fails(monkeypatch, name, fault, expected):
    kernels.load()
    op = getattr(torch.ops.longtail, name)
    monkeypatch.setattr(torch.ops.longtail, name, lambda *given: fault(op, *given))
    assert failures() == expected
