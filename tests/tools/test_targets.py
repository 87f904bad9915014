"""Choosing a target, and the toolchain and torch to build it with."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.kfd import INTEGRATED, K100_AI, MI50, Z100L, write_machine
from tools.base import toolchain
from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.packaging import detect
from tools.packaging.libtorch import DEFAULT_VERSION, Torch, choose_torch
from tools.packaging.recipes import RECIPES

NVIDIA_ON_THE_BUS = {
    "sys/bus/pci/devices/0000:3b:00.0/vendor": "0x10de\n",
    "sys/bus/pci/devices/0000:3b:00.0/class": "0x030200\n",
}
HYGON_ON_THE_BUS = {
    "sys/bus/pci/devices/0000:27:00.0/vendor": "0x1d94\n",
    "sys/bus/pci/devices/0000:27:00.0/class": "0x0b4000\n",
}


def kfd_node(simd_count, version):
    return {
        "sys/class/kfd/kfd/topology/nodes/1/properties": (
            f"simd_count {simd_count}\ngfx_target_version {version}\n"
        )
    }


@pytest.fixture
def detect_on(tmp_path, monkeypatch):
    """Detect the target of a machine with this nvidia-smi output and these files."""

    def run(nvidia_smi, sysfs):
        for name, text in sysfs.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        if nvidia_smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{nvidia_smi}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return detect.choose(detect.find_cards(tmp_path))

    return run


@pytest.mark.parametrize(
    ("nvidia_smi", "sysfs", "target"),
    [
        (None, {}, "cpu"),
        ("No devices were found", {}, "cpu"),
        (None, kfd_node(0, 0), "cpu"),
        (None, kfd_node(24, 110003), "cpu"),
        ("Tesla V100-SXM2-32GB, 7.0", NVIDIA_ON_THE_BUS, "sm70"),
        ("GeForce GT 1030, 6.1\nNVIDIA TITAN V, 7.0", {}, "sm70"),
        ("Tesla T4, 7.5", {}, "cuda"),
        ("NVIDIA A100-SXM4-80GB, 8.0", {}, "cuda"),
        ("A card newer than the table, 99.0", {}, "cuda"),
        (None, kfd_node(240, 90006), "gfx906"),
        (None, kfd_node(416, 90010), "gfx90a"),
        (None, kfd_node(480, 90208) | HYGON_ON_THE_BUS, "gfx928"),
        (None, kfd_node(320, 90306), "gfx936"),
    ],
)
def test_target_is_detected(detect_on, nvidia_smi, sysfs, target):
    assert detect_on(nvidia_smi, sysfs) == target


@pytest.mark.parametrize(
    ("nvidia_smi", "sysfs", "found"),
    [
        ("Tesla P100-PCIE-16GB, 6.0", {}, r"P100.*\(sm60\)"),
        ("NVIDIA-SMI has failed", NVIDIA_ON_THE_BUS, "3b:00.0 .no working driver"),
        (None, kfd_node(1216, 90402), "gfx942"),
        (None, HYGON_ON_THE_BUS, "Hygon card at 0000:27:00.0 .no working driver"),
    ],
)
def test_other_accelerator_is_never_taken_for_none(detect_on, nvidia_smi, sysfs, found):
    with pytest.raises(BuildError, match=f"(?s){found}.*LONGTAIL_TARGET"):
        detect_on(nvidia_smi, sysfs)


def test_rocminfo_names_the_chip_that_an_old_driver_does_not(detect_on, tmp_path):
    agents = "  Name:  Hygon C86\n  Name:  gfx926  \n   Name: amdgcn-amd-amdhsa--gfx906"
    (tmp_path / "rocminfo").write_text(f"#!/bin/sh\necho '{agents}'\n")
    (tmp_path / "rocminfo").chmod(0o755)
    assert detect_on(None, kfd_node(480, 0)) == "gfx926"


def test_the_first_card_is_the_one_that_hip_numbers_first(detect_on, tmp_path):
    write_machine(tmp_path, [MI50, K100_AI])  # nodes 9 and 10
    assert detect_on(None, {}) == "gfx906"
    (tmp_path / "dev/dri/renderD128").unlink()
    assert detect_on(None, {}) == "gfx928"
    # As in an image's build, which is given no device.
    shutil.rmtree(tmp_path / "dev")
    assert detect_on(None, {}) == "gfx906"


def test_hips_override_is_followed_but_for_integrated_and_faulty_chips(
    detect_on, tmp_path, monkeypatch
):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.0.6")
    write_machine(tmp_path, [MI50 | {"gfx_target_version": 90000}])
    assert detect_on(None, {}) == "gfx906"
    write_machine(tmp_path, [INTEGRATED])
    assert detect_on(None, {}) == "cpu"
    write_machine(tmp_path, [Z100L])
    with pytest.raises(BuildError, match="gfx916"):
        detect_on(None, {})


def test_unknown_target_gives_one_message():
    result = subprocess.run(
        [sys.executable, "-m", "tools.wheel"],
        cwd=Checkout().root,
        env={**os.environ, "LONGTAIL_TARGET": "sm7O"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("error: there is no target 'sm7O'")
    assert all(name in result.stderr for name in RECIPES)


@pytest.mark.parametrize(
    ("compiler", "complaint"),
    [("no-such-compiler", "apt install g"), ("false", r"cannot compile C\+\+20")],
)
def test_missing_or_old_compiler_names_the_remedy(monkeypatch, compiler, complaint):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BuildError, match=complaint):
        toolchain.check_host_tools(toolchain.cxx_compiler())


@pytest.mark.parametrize("jobs", ["0", "-1", "many"])
def test_bad_job_count_is_refused(monkeypatch, jobs):
    monkeypatch.setenv("MAX_JOBS", jobs)
    with pytest.raises(BuildError, match="MAX_JOBS"):
        toolchain.job_count()


@pytest.mark.parametrize(
    ("installed", "target", "used"),
    [("2.14.0+cpu", "cpu", True), ("2.13.0", "cpu", False), ("2.14.0", "sm70", False)],
)
def test_installed_torch_is_used_if_it_suits(tmp_path, installed, target, used):
    info = tmp_path / f"torch-{installed}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: torch\nVersion: {installed}\n")
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/lib/libtorch_cpu.so").touch()
    expected = Torch("2.14.0", tmp_path / "torch") if used else Torch(DEFAULT_VERSION)
    assert choose_torch(RECIPES[target].torch, [str(tmp_path)]) == expected
