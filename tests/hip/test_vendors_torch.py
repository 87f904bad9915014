"""The build uses the vendor's torch and Triton, and never replaces them."""

import os
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.checks.hip_wheel import check_requirements
from tools.hip import requirements, toolkit, vendor_packages
from tools.hip.hipify import mend_string_leak
from tools.packaging import detect
from tools.packaging import hip as build
from tools.packaging.metadata import read_metadata
from tools.packaging.recipes import RECIPES

STAGED = Checkout().staged


@pytest.mark.parametrize(
    "version", ["2.11.0+das.opt1.dtk2610", "2.11.0a0+git1", "2.14.0"]
)
def test_the_vendors_torch_is_used(dtk, packages, version):
    site = packages("torch", version, "libtorch_hip.so")
    torch = RECIPES["gfx928"].find_torch()
    assert torch.folder() == site / "torch"
    metadata = read_metadata(Checkout(), RECIPES["gfx928"], torch)
    assert metadata.version.endswith(".gfx928")


@pytest.mark.parametrize(
    ("installed", "found"),
    [
        (("2.10.0+das", "libtorch_hip.so"), r"2\.10\.0\+das, which is too old"),
        (("2.14.1", "libtorch_cuda.so"), "not built for DTK"),
        (None, "none"),
    ],
)
def test_no_other_torch_is_used_or_fetched(dtk, packages, installed, found):
    if installed:
        packages("torch", *installed)
    with pytest.raises(BuildError, match=rf"2\.11 or newer, and this Python .*{found}"):
        RECIPES["gfx928"].find_torch()


@pytest.fixture
def only_cross(real_toolkit, monkeypatch):
    cross = toolkit.Toolkit(**{**vars(real_toolkit), "kind": toolkit.CROSS})
    monkeypatch.setattr(build, "find_toolkit", lambda _: cross)
    monkeypatch.setattr(detect, "find_cards", list)


def test_a_cross_built_wheel_says_that_it_is_a_compile_check(only_cross):
    recipe = RECIPES["gfx906"]
    metadata = read_metadata(Checkout(), recipe, recipe.find_torch())
    assert metadata.version.endswith(".gfx906.compilecheck")


def test_whoever_has_the_card_gets_no_compile_check(only_cross, monkeypatch):
    monkeypatch.setattr(detect, "find_cards", lambda: [detect.Card("MI50", "gfx906")])
    with pytest.raises(BuildError, match=r"needs ROCm 6\.3 or newer"):
        RECIPES["gfx906"].find_torch()


@pytest.mark.parametrize("triton", ["triton", "triton-rocm"])
def test_nothing_required_makes_pip_fetch_a_torch_or_a_triton(packages, triton):
    packages(triton, "3.6.0+das")
    lines = requirements.requirements(STAGED)
    assert list(check_requirements(lines)) == []
    required = [Requirement(line) for line in lines]
    theirs = [
        (each.name, Requirement(line))
        for each in required
        if not each.marker or each.marker.evaluate()
        for line in requires(each.name) or ()
    ]
    vendors = {"torch": "2.11.0", triton: "3.6.0"}
    for name, need in theirs:
        applies = not need.marker or need.marker.evaluate({"extra": ""})
        if applies and need.name.startswith(("torch", "triton")):
            assert need.name in vendors, f"{name} requires {need}"
            assert vendors[need.name] in need.specifier, f"{name} requires {need}"
    apart = [Requirement(line).name for line in requirements.held_back(STAGED)]
    assert [*apart, *(each.name for each in required)].count("xgrammar") == 1


def test_nothing_required_makes_pip_replace_a_vendors_numpy_1(packages):
    packages("numpy", "1.26.4")
    lines = requirements.requirements(STAGED)
    assert "numpy<2" in lines
    for each in map(Requirement, lines):
        if each.marker and not each.marker.evaluate():
            continue
        for need in (each, *map(Requirement, requires(each.name) or ())):
            extras = ({"extra": extra} for extra in ("", *each.extras))
            if not need.marker or any(map(need.marker.evaluate, extras)):
                assert not need.name.startswith("opencv"), each
    assert any(line.startswith("opencv") for line in requirements.held_back(STAGED))


def test_importing_vllm_does_not_load_libtorch_globally(tmp_path):
    """Upstream did so for its profiler, and the import crashed on some ROCm images."""
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/lib/libtorch_cpu.so").touch()
    (tmp_path / "torch/version.py").write_text("hip = '6.3'\ncuda = None\n")
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('torch imported')\n")
    watch = "sys.addaudithook(lambda e, a: e == 'ctypes.dlopen' and a[0] and print(a))"
    result = subprocess.run(
        [sys.executable, "-c", f"import sys; {watch}; import vllm"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (result.stdout, result.stderr) == ("", "torch imported\n")


@pytest.mark.parametrize("line", ["torch>=2.11", "amd-aiter", "flash_attn", "timm"])
def test_the_wheel_check_refuses_a_vendors_package(line):
    assert len(list(check_requirements([line, "numpy"]))) == 1


def test_a_new_upstream_requirement_must_be_classified(tmp_path):
    (tmp_path / "requirements").mkdir()
    (tmp_path / "requirements/common.txt").touch()
    (tmp_path / "requirements/rocm.txt").write_text("amd-novelty\n")
    with pytest.raises(BuildError, match="now requires amd-novelty"):
        requirements.requirements(tmp_path)


def test_the_venv_borrows_the_vendors_packages_but_not_its_vllm(packages, tmp_path):
    packages("torch", "2.11.0+das", "libtorch_hip.so")
    site = packages("vllm", "0.18.1+das")
    (site / "vllm").mkdir()
    (site / "vllm/__init__.py").touch()
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)

    def python(code, **variables):
        command = [venv / "bin/python", "-c", code]
        environment = {**os.environ, "PYTHONPATH": str(Checkout().root), **variables}
        return subprocess.check_output(command, env=environment, text=True).strip()

    find = "from tools.hip.vendor_packages import *; print(find_vendor_packages())"
    assert python(find) == "None"
    for _ in range(2):
        vendor_packages.lend(site, venv)
    assert Path(python(find)) == site.resolve()
    listed = (
        "import importlib.metadata as m; print([d.name for d in m.distributions()])"
    )
    assert python(listed) == "['torch']"
    assert requirements.vendor_pins() == ["torch===2.11.0+das"]


def test_an_older_torchs_string_leak_is_mended(tmp_path):
    name = "torch/csrc/stable/stableivalue_conversions.h"
    (tmp_path / "include" / name).parent.mkdir(parents=True)
    (tmp_path / "include" / name).write_text(
        "#include <string>\nstd::string to(const char* data, int length) {\n"
        "auto strptr = new std::string(data, length); return *strptr; }\n"
    )
    mend_string_leak(tmp_path, tmp_path / "mended")
    assert "new " not in (tmp_path / "mended" / name).read_text()
    subprocess.run(["c++", "-fsyntax-only", tmp_path / "mended" / name], check=True)
