"""The cache of checks: shared, damaged, or out of reach."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from vllm.longtail.tuning import card, checking, store
from vllm.longtail.tuning.check import supervisor
from vllm.longtail.tuning.check.case import Error, Kernel, Result

V100 = card.Card("Tesla V100", 80, "580.1", "2.14", "3.8", "0.36", "volta", "0" * 16)
RESULTS = {
    "good": Result("good", None, (Error("decode", 0.001, 0.004),)),
    "bad": Result("bad", "gave wrong results", (Error("decode", None, 0.004),)),
    "triton": Result("triton", "raised HSACOError: File operation failed"),
}
GOOD_AND_BAD = [RESULTS["good"], RESULTS["bad"]]


def check(*names, **options):
    wanted = [
        Kernel(name, "op", iter, calls_library=name == "triton") for name in names
    ]
    return checking.check_card(torch.device("cuda", 0), wanted, **options)


@pytest.fixture(autouse=True)
def checked(monkeypatch, tmp_path):
    """The names of the kernels that have been run."""
    names = []

    def run(request):
        names.extend(kernel.name for kernel in request.kernels)
        return [RESULTS[kernel.name] for kernel in request.kernels]

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(card, "describe", lambda device: V100)
    monkeypatch.setattr(card, "serial", lambda device: "first")
    monkeypatch.setattr(supervisor, "run", run)
    return names


def test_a_kernel_is_checked_once_unless_asked_again(checked):
    assert check("good") == [RESULTS["good"]]
    assert check("good", "bad") == check("good", "bad") == GOOD_AND_BAD
    assert checked == ["good", "bad"]
    check("bad", afresh=True)
    check("bad", "good")
    assert checked == ["good", "bad", "bad", "good"]


def test_a_library_that_raised_is_tried_again(checked):
    assert check("triton") == check("triton") == [RESULTS["triton"]]
    assert checked == ["triton", "triton"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("serial", "second"),
        ("describe", replace(V100, driver="580.2")),
        ("describe", replace(V100, kernels="1" * 16)),
    ],
)
def test_another_card_driver_or_build_is_checked_again(
    monkeypatch, checked, name, value
):
    check("good")
    monkeypatch.setattr(card, name, lambda device: value)
    check("good")
    assert checked == ["good", "good"]


def test_engines_that_start_together_check_once(checked):
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: check("good", "bad"), range(8)))
    assert found == [GOOD_AND_BAD] * 8
    assert checked == ["good", "bad"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\0" * len(data),
        lambda data: b"[" * 100_000,
        lambda data: json.dumps(json.loads(data) | {"version": 2}).encode(),
        lambda data: json.dumps(json.loads(data) | {"entries": [{"name": 1}]}).encode(),
        lambda data: data.replace(b'"failure"', b'"failurf"'),
    ],
)
def test_a_damaged_file_is_made_again(checked, damage):
    check("bad")
    path = store.checks(V100, "first").path
    path.write_bytes(damage(path.read_bytes()))
    assert check("bad") == check("bad") == [RESULTS["bad"]]
    assert checked == ["bad", "bad"]


def test_with_no_usable_folder_every_start_checks(tmp_path, checked):
    (tmp_path / "cache").write_text("not a folder")
    assert check("bad") == check("bad") == [RESULTS["bad"]]
    assert checked == ["bad", "bad"]


def test_a_cache_that_cannot_be_written_is_still_read(checked):
    check("good")
    store.checks(V100, "first").path.with_suffix(".draft").mkdir()
    assert check("good", "bad") == GOOD_AND_BAD
    assert checked == ["good", "bad"]
