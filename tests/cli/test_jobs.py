"""Which cards each job of `vllm verify --jobs` gets."""

import argparse
import os

import pytest

from vllm.longtail.cli.jobs import divide_cards, divide_cores
from vllm.longtail.doctor import amd
from vllm.longtail.doctor.facts import Card, Driver

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))


def driver(chips, vendor="NVIDIA"):
    cards = (Card(n, "", chip, None, f"GPU-{n}f") for n, chip in enumerate(chips))
    return Driver(cards=tuple(cards), vendor=vendor)


V100S, MI50S = driver(["sm70"] * 5), driver(["gfx906"] * 4, "AMD")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("machine", "given", "expected"),
    [
        (V100S, {}, [{CUDA: "0,1"}, {CUDA: "2,3"}]),
        (V100S, {CUDA: "4, 1,9,2"}, [{CUDA: "4"}, {CUDA: "1"}]),
        (V100S, {CUDA: "GPU-3f,GPU-0f"}, [{CUDA: "GPU-3f"}, {CUDA: "GPU-0f"}]),
        (MI50S, {}, [{HIP: "0,1", CUDA: "0,1"}, {HIP: "2,3", CUDA: "2,3"}]),
        (MI50S, {ROCR: "2,3"}, [{ROCR: "2"}, {ROCR: "3"}]),
        (
            MI50S,
            {ROCR: "1,2,3", HIP: "2,0"},
            [{ROCR: "1,2,3", HIP: n, CUDA: n} for n in "20"],
        ),
    ],
)
def test_no_two_jobs_see_one_card(machine, given, expected):
    os.environ.update(given)
    seen = []
    for share, variables in zip(divide_cards(2, machine), expected, strict=True):
        share.enter()
        assert {k: v for k, v in os.environ.items() if "VISIBLE" in k} == variables
        if machine is MI50S:
            seen += amd.select(machine.cards, os.environ).visible
    assert len(seen) == len(set(seen))


def test_too_few_cards_or_unlike_ones_are_refused():
    with pytest.raises(argparse.ArgumentError, match="needs a card, and 5 can be"):
        divide_cards(6, V100S)
    with pytest.raises(argparse.ArgumentError, match=rf"differ \(sm61, sm70\).*{CUDA}"):
        divide_cards(2, driver(["sm61", "sm70", "sm70"]))
    with pytest.raises(argparse.ArgumentError, match="needs a core, and there are 2"):
        divide_cores(3, [0, 1])


def test_on_the_cpu_jobs_share_out_cores_and_memory():
    first, second = divide_cores(2, [2, 3, 6, 7])
    assert (first.cores, second.cores) == ((2, 3), (6, 7))
    assert first.flags == ("--gpu-memory-utilization=0.4000",)
