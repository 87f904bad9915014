import re
import shutil

import pytest
from packaging.requirements import Requirement

from tools.base.errors import BuildError
from tools.checks.sm70_wheel import check_requirements
from tools.sm70.requirements import requirements


def test_the_requirements_pass_the_wheel_check(upstream):
    lines = requirements(upstream)
    assert {"transformers", "numba"} <= {Requirement(line).name for line in lines}
    assert list(check_requirements(lines)) == []


def test_only_the_cuda_12_build_of_torch_will_do(upstream):
    required = map(Requirement, requirements(upstream))
    (torch,) = (each.specifier for each in required if each.name == "torch")
    builds = ["2.14.0", "2.14.0+cpu", "2.14.0+cu126", "2.14.0+cu130", "2.14.1"]
    assert list(torch.filter(builds)) == ["2.14.0+cu126"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("hopper-kernels==1.0  # new", "now requires hopper-kernels"),
        ("torchvision==0.99.0", "requires torchvision==0.99.0, but sm70 takes"),
        ("torchaudio>=2.99", "requires torchaudio>=2.99, but sm70 takes"),
        ("torch==2.14.9", "requires torch==2.14.9, but sm70 takes"),
        ("torch==2.15.*", "last torch with a Volta build"),
        ("torch>=3,<4", "last torch with a Volta build"),
    ],
)
def test_upstreams_news_must_be_settled(upstream, tmp_path, line, complaint):
    folder = shutil.copytree(upstream / "requirements", tmp_path / "requirements")
    with (folder / "cuda.txt").open("a") as file:
        file.write(f"{line}\n")
    with pytest.raises(BuildError, match=re.escape(complaint)):
        requirements(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "flashinfer-python==0.7.6",
        "flash_attn",
        "nvidia-nccl-cu13",
        "some-kernels[cu13]",
        'tilelang; extra == "fast"',
    ],
)
def test_the_wheel_check_rejects_packages_for_newer_cards(upstream, line):
    (problem,) = check_requirements([*requirements(upstream), line])
    assert "not for Volta" in problem


def test_the_wheel_check_rejects_an_unqualified_torch(upstream):
    lines = [line.replace("2.14.0+cu126", "2.14.0") for line in requirements(upstream)]
    assert list(check_requirements(lines)) == [
        "the wheel does not require torch==2.14.0+cu126"
    ]
