"""The real cuda wheel: upstream's binary wheel, but for our Python."""

import json
import shutil
import tomllib
import zipfile
from email.parser import BytesHeaderParser
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.environments import output_of, with_only
from tools.base.checkout import Checkout
from tools.base.git import Git
from tools.packaging.metadata import OUR_REQUIREMENTS
from tools.sm70.toolkit import find_toolkit
from tools.upstream import history
from tools.upstream.fetch import fetch_wheel
from vllm.longtail.doctor import fatbin
from vllm.longtail.hardware.architectures import runs_on
from vllm.longtail.hardware.table import TARGETS

pytestmark = pytest.mark.exhaustive

CHECKOUT = Checkout()


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """What an image's build is given of the checkout."""
    folder = tmp_path_factory.mktemp("context")
    for line in (CHECKOUT.root / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            source = CHECKOUT.root / line[1:]
            copy = shutil.copytree if source.is_dir() else shutil.copy
            copy(source, folder / source.name)
    yield Checkout(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def wheel(context, tmp_path_factory):
    """Built and checked by the images' script, with no compiler and no torch."""
    project = tomllib.loads((context.root / "pyproject.toml").read_text())
    tools = project["build-system"]["requires"]
    builder = with_only(tmp_path_factory.mktemp("builder"), tools)
    assert builder.run("python3", "-c", "import torch").returncode
    script = context.root / "docker/build-wheel.sh"
    no_compiler = {"CC": "false", "CXX": "false"}
    assert "is well formed" in output_of(builder.run(script, "cuda", env=no_compiler))
    [path] = context.root.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


@pytest.fixture(scope="module")
def upstream():
    with zipfile.ZipFile(fetch_wheel(CHECKOUT.pin)) as archive:
        yield archive


def fields_of(archive):
    [name] = [n for n in archive.namelist() if n.endswith(".dist-info/METADATA")]
    return BytesHeaderParser().parsebytes(archive.read(name))


def is_program(member):
    # A few modules are executable in the sdist alone.
    return not member.filename.endswith(".py") and member.external_attr >> 16 & 0o100


def package_files(archive):
    return {
        member.filename: (member.CRC, is_program(member))
        for member in archive.infolist()
        if member.filename.startswith("vllm/")
    }


def test_only_the_patched_files_differ_from_upstreams(wheel, upstream, context):
    ours, theirs = package_files(wheel), package_files(upstream)
    listing = ("diff", "--name-only", history.BASE, "HEAD", "--", "vllm")
    patched = set(Git(context.staged)(*listing).splitlines())
    changed = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    added = {name for name in changed if name.startswith("vllm/longtail/")}
    assert changed - added == patched | {"vllm/_version.py"}
    assert "vllm/longtail/tokenizer/repair.py" in added
    assert not any(".so" in Path(name).suffixes for name in added)


def test_requirements_and_extras_are_upstreams_with_ours(wheel, upstream):
    ours, theirs = fields_of(wheel), fields_of(upstream)
    expected = {
        *map(Requirement, [*theirs.get_all("Requires-Dist"), *OUR_REQUIREMENTS])
    }
    assert {*map(Requirement, ours.get_all("Requires-Dist"))} == expected
    assert {*ours.get_all("Provides-Extra")} == {*theirs.get_all("Provides-Extra")}


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """With what the development environment has of its requirements, and FlashInfer."""
    folder = tmp_path_factory.mktemp("installed")
    environment = with_only(folder, metadata.requires("vllm"))
    required = fields_of(wheel).get_all("Requires-Dist")
    flashinfer = [r for r in required if r.startswith(("flashinfer", "apache-tvm-ffi"))]
    flashinfer.append("nvidia-ml-py")  # the one other package that its import needs
    options = ["--no-deps", "--no-compile"]
    output_of(environment.pip("install", *options, wheel.filename, *flashinfer))
    yield environment
    shutil.rmtree(folder)


def test_every_card_of_the_target_has_code(installed):
    for name in ("_C_stable_libtorch", "_moe_C_stable_libtorch"):
        code = fatbin.architectures(installed.site_packages / f"vllm/{name}.abi3.so")
        assert all(runs_on(code, card) for card in TARGETS["cuda"].architectures)
        assert not runs_on(code, "sm70")


def on_a100(environment, *command, **variables):
    stub = find_toolkit().library("stubs/libcuda.so")
    script = Path(__file__).with_name("a100.py")
    env = {"HF_HUB_OFFLINE": "1", "FLASHINFER_WORKSPACE_BASE": str(environment.folder)}
    log = output_of(
        environment.run("python3", script, stub, *command, env=env | variables)
    )
    return json.loads(log.partition("choices:")[2].partition("\n")[0]), log


def test_a100_takes_upstreams_paths_and_the_doctor_is_content(
    installed, upstream, tmp_path
):
    ours, log = on_a100(installed, "doctor")
    upstream.extractall(tmp_path)
    theirs, _ = on_a100(installed, PYTHONPATH=str(tmp_path))
    shutil.rmtree(tmp_path)
    assert ours == theirs
    assert (ours["attention"], ours["dtype"]) == ("FLASH_ATTN", "torch.bfloat16")
    assert ours["has FlashInfer"]
    assert "A100" in log
