"""In a child image, pip installs anything but another vLLM or torch."""

import zipfile
from functools import partial

import pytest

from tests.support.environments import output_of, with_only
from tools.base.checkout import Checkout

pytestmark = pytest.mark.slow

DOCKER = Checkout().root / "docker"
OURS = "0.36.0+longtail1.sm70"
VENDORS = {"numpy-1.26.4", "torch-2.14.0", "triton-3.8.0"}
# Each package's requirements, by its name and version.
INDEX = {
    "vllm-0.28.0": ["torch==2.13.0"],
    "vllm-0.37.0": [],
    "torch-2.13.0": [],
    "torch-2.14.0+cpu": [],
    "triton-3.7.0": [],
    "numpy-2.3.0": [],
    "new_opencv-5.1": ["numpy>=2"],
    "mineru-3.0.0": [],
    "mineru-4.0.12": ["vllm<0.29; extra == 'all'", "torch>=2.6; extra == 'torch'"],
    "old_kernels-1.0": ["triton<3.8"],
    "plugin-1.0": ["vllm>=0.30", "torch"],
}


def write_wheel(folder, release, requirements=()):
    name, version = release.split("-")
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += ["Provides-Extra: all", "Provides-Extra: torch"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    path = folder / f"{release}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        write = archive.writestr
        write(f"{release}.dist-info/METADATA", "\n".join(lines))
        write(f"{release}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
        write(f"{release}.dist-info/RECORD", "")
    return path


@pytest.fixture(scope="module")
def only_index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    for release, requirements in INDEX.items():
        write_wheel(folder, release, requirements)
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}


def vendor_image(folder, only_index):
    environment = with_only(folder)
    wheels = [write_wheel(folder, name) for name in VENDORS]
    output_of(environment.pip("install", *wheels, env=only_index))
    return environment


def install_ours(environment, only_index, requirement):
    wheel = write_wheel(environment.folder, f"vllm-{OURS}", [requirement])
    arguments = [environment.folder / "our constraints.txt", wheel]
    return environment.run(DOCKER / "install.sh", *arguments, env=only_index)


def releases(environment):
    return {path.stem for path in environment.site_packages.glob("*.dist-info")}


@pytest.fixture(scope="module")
def image(tmp_path_factory, only_index):
    environment = vendor_image(tmp_path_factory.mktemp("image"), only_index)
    output_of(install_ours(environment, only_index, "torch>=2.11"))
    return environment


@pytest.fixture
def child_install(image, only_index):
    flags = ["install", "--break-system-packages"]
    yield partial(image.pip, *flags, env=only_index)
    assert releases(image) >= {f"vllm-{OURS}", *VENDORS}


@pytest.mark.parametrize(
    "request_",
    [
        "mineru[all]",
        "old-kernels",
        "new-opencv",
        "vllm==0.28.0",
        "--no-deps torch==2.13.0",
        "--force-reinstall vllm",
        "torch==2.14.0+cpu",
    ],
)
def test_install_that_would_replace_either_fails(child_install, request_):
    result = child_install(*request_.split())
    assert result.returncode == 1
    assert "(constraint)" in result.stdout or f"vllm=={OURS}" in result.stdout


def test_other_installs_go_through(child_install, image):
    output_of(child_install("--upgrade", "mineru[torch]", "plugin", "vllm", "torch"))
    assert releases(image) >= {"mineru-4.0.12", "plugin-1.0"}


def test_our_own_install_does_not_replace_a_vendors_torch(tmp_path, only_index):
    environment = vendor_image(tmp_path, only_index)
    result = install_ours(environment, only_index, "torch==2.13.0")
    assert result.returncode == 1
    assert "(constraint) torch===2.14.0" in result.stdout
    assert releases(environment) == VENDORS


def test_environment_without_our_wheel_is_not_called_protected(tmp_path):
    command = ["python3", DOCKER / "protect.py", tmp_path / "constraints.txt"]
    result = with_only(tmp_path).run(*command)
    assert result.returncode == 1
    assert "has no vLLM Longtail" in result.stdout
