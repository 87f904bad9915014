"""Facts to findings, for NVIDIA's cards and the cpu wheel."""

import shlex
from dataclasses import replace

import pytest

from vllm.longtail.doctor import nvidia
from vllm.longtail.doctor.facts import Card, Driver, Facts, Host, Torch, Wheel
from vllm.longtail.doctor.rules import diagnose
from vllm.longtail.hardware.table import TARGETS

PINS = ("torch==2.14.0+cu126", "torchvision==0.29.2+cu126")
TORCH = Torch("2.14.0+cu126", "12.6", ("sm60", "sm70", "sm80"), {}, "2.2.6")
HOST = Host("/my env/python", "3.12", False, False, None, "/bin/gcc", "/include", 2**33)
IN_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
NEWER_CODE = ("sm75", "sm80", "compute120")


def examine(cards=("sm70",), target="sm70", environment=None, driver=None, **changes):
    found = tuple(Card(i, "Card", a, None, f"GPU-{i}abc") for i, a in enumerate(cards))
    facts = Facts(
        wheel=Wheel(f"0.36.0+longtail1.{target}", TARGETS.get(target), PINS, {}),
        torch=TORCH,
        driver=replace(driver or Driver("570.172.08", "12.8"), cards=found),
        selection=nvidia.select(found, environment or {}),
        host=HOST,
        packages={},
    )
    return diagnose(replace(facts, **changes))


def visible(value, **more):
    return {"CUDA_VISIBLE_DEVICES": value, **more}


def torch(**changes):
    return {"torch": replace(TORCH, **changes)}


def host(**changes):
    return {"host": replace(HOST, **changes)}


@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"cards": (), "target": "cpu", **host(c_compiler=None, python_headers=None)},
        {"target": "cpu", "environment": visible("")},
        {"driver": Driver("525.60.13", "12.0")},
        {"driver": Driver("580.82.07", "13.0")},
        {"driver": Driver()},
        # NVIDIA's forward compatibility, by the loader's path and by vLLM's variable.
        {"driver": Driver("470.256.02", "12.6")},
        {"driver": Driver("470.256.02", "11.4"), **host(cuda_compatibility=True)},
        torch(version="2.14.0", architectures=("compute60",)),
        torch(companions={"torchvision": "0.29.2+cu128", "torchaudio": "2.11.0"}),
        {"packages": {"nvidia-nccl-cu13": NEWER_CODE, "nvidia-nccl-cu12": ("sm70",)}},
        host(free_shared_memory_bytes=64 * 2**20),
        {"cards": ("sm70", "sm61"), "environment": visible("0")},
        {"cards": ("sm80", "sm70"), "environment": visible("1")},
        {"cards": ("sm61", "sm70"), "environment": visible("1", **IN_ORDER)},
        {"cards": ("sm61", "sm70"), "environment": visible("GPU-1a")},
    ],
)
def test_a_machine_that_works_has_no_finding(machine):
    assert examine(**machine) == []


@pytest.mark.parametrize(
    ("machine", "expected", "command"),
    [
        (torch(cuda="13.0", architectures=NEWER_CODE), "fatal wrong-torch", PINS[0]),
        (torch(cuda=None, architectures=()), "fatal wrong-torch", PINS[1]),
        (torch(cuda="11.8"), "fatal wrong-torch", "numpy==2.2.6"),
        (torch(version="2.13.0+cu126"), "warning wrong-torch", PINS[0]),
        (
            torch(companions={"torchvision": "0.29.2+cu130"}),
            "fatal wrong-torch",
            PINS[1],
        ),
        (
            {"packages": {"nvidia-cudnn-cu12": NEWER_CODE}},
            "warning package-lacks-code",
            "--force-reinstall torch==",
        ),
        # A T4 would run sm70 code, and upstream would pick kernels that it lacks.
        ({"cards": ("sm75",)}, "fatal wrong-wheel", "make wheel TARGET=cuda"),
        ({"cards": ("sm990",)}, "fatal wrong-wheel", "vllm===0.36.0"),
        ({"cards": ("sm60",)}, "fatal wrong-wheel", "make wheel TARGET=cpu"),
        (
            {"cards": ("sm80",), **torch(cuda="13.0", architectures=NEWER_CODE)},
            "fatal wrong-wheel",
            "make wheel TARGET=cuda",
        ),
        ({"target": "cpu"}, "warning wrong-wheel", "make wheel TARGET=sm70"),
        ({"target": "other"}, "warning unknown-wheel", "pip install ."),
        ({"driver": Driver("520.61.05", "11.8")}, "fatal old-driver", "driver-580"),
        ({"driver": Driver("470.256.02")}, "fatal old-driver", "driver-580"),
        ({"cards": ()}, "fatal no-card", "driver-580"),
        ({"cards": (), **host(in_container=True)}, "fatal no-card", "--gpus all"),
        (
            {"cards": (), "driver": Driver(error="NVML/RM version mismatch.")},
            "fatal no-card",
            "reboot",
        ),
        (
            {"driver": Driver(error="card 1: GPU is lost")},
            "warning faulty-card",
            "dmesg",
        ),
        ({"environment": visible("-1")}, "fatal cards-hidden", "DEVICES=0"),
        ({"environment": visible("3,0")}, "fatal cards-hidden", "DEVICES=0"),
        ({"cards": ("sm80", "sm70", "sm70")}, "fatal mixed-cards", "DEVICES=1,2"),
        ({"cards": ("sm70", "sm80")}, "fatal mixed-cards", "PCI_BUS_ID"),
        ({"cards": ("sm70", "sm61")}, "warning mixed-cards", "DEVICES=0"),
        (host(c_compiler=None), "fatal no-c-compiler", "apt install gcc"),
        (
            host(c_compiler=None, compiler_variable=""),
            "fatal no-c-compiler",
            "unset CC",
        ),
        (host(python_headers=None), "fatal no-python-headers", "python3.12-dev"),
        (
            {
                "cards": ("sm70", "sm70"),
                **host(free_shared_memory_bytes=64 * 2**20, in_container=True),
            },
            "warning small-shared-memory",
            "--shm-size",
        ),
    ],
)
def test_each_mismatch_has_one_finding_and_its_fix(machine, expected, command):
    (finding,) = examine(**machine)
    assert f"{finding.severity} {finding.code}" == expected
    assert command in finding.command


@pytest.mark.parametrize("cards", [("sm61", "sm70"), ("sm70", "sm80", "sm70")])
def test_the_fix_for_mixed_cards_fixes_them(cards):
    (finding,) = examine(cards)
    environment = dict(word.split("=") for word in finding.command.split()[1:])
    assert examine(cards, environment=environment) == []


def test_users_text_stays_text():
    (finding,) = examine(environment=visible("\x1b[2J\n$(reboot)"))
    assert "\x1b" not in str(finding)
    assert "reboot" not in finding.command
    (finding,) = examine(**torch(cuda="11.8"))
    assert shlex.split(finding.command)[0] == HOST.python
