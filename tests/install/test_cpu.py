"""The real cpu wheel, and the ways to install it.

After `make dev` every object is in ccache, so nothing is compiled here.
"""

import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from tests.support.environments import output_of, with_only
from tests.support.servers import (
    ENGINE_ENVIRONMENT,
    SMALL_CHAT_MODEL,
    free_port,
    running,
)
from tools.base.checkout import Checkout
from tools.checks.any_wheel import check_wheel

pytestmark = pytest.mark.slow

CHECKOUT = Checkout()


@pytest.fixture(scope="module", autouse=True)
def development_install_is_for_cpu():
    if not importlib.metadata.version("vllm").endswith(".cpu"):
        pytest.skip("the development install is for another target")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", *options, CHECKOUT.root],
        cwd=folder,
        env={**os.environ, "LONGTAIL_TARGET": "cpu"},
        check=True,
    )
    [path] = folder.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


@pytest.fixture(scope="module")
def distribution(wheel):
    [found] = importlib.metadata.distributions(path=[wheel.filename])
    return found


def test_name_has_the_fork_the_target_and_a_portable_tag(wheel):
    name, version, _, [tag] = parse_wheel_filename(os.path.split(wheel.filename)[1])
    pin = CHECKOUT.pin
    assert (name, str(version)) == ("vllm", f"{pin.version}+longtail{pin.revision}.cpu")
    assert tag.abi == "abi3"
    assert tag.platform.startswith("manylinux_")


def test_wheel_holds_the_engine_its_data_and_the_licences(wheel, distribution):
    names = set(wheel.namelist())
    info = f"vllm-{distribution.version}.dist-info"
    assert {name.partition("/")[0] for name in names} == {"vllm", info}
    assert names >= {
        "vllm/_C.abi3.so",
        "vllm/longtail/_C.so",
        "vllm/longtail/platform/cpu.py",
        "vllm/transformers_utils/chat_templates/template_basic.jinja",
        f"{info}/licenses/LICENSE",
        f"{info}/licenses/NOTICE",
    }


def test_entry_points_and_extras_are_upstreams(distribution):
    points = {point.name: point.value for point in distribution.entry_points}
    assert points["vllm"] == "vllm.entrypoints.cli.main:main"
    assert "lora_filesystem_resolver" in points
    assert 'soundfile; extra == "audio"' in distribution.requires


def test_requirements_pin_torch_and_need_no_triton_or_git_host(distribution):
    required = [Requirement(line) for line in distribution.requires]
    names = {requirement.name for requirement in required}
    assert "transformers" in names
    assert "triton" not in names
    assert not any(requirement.url for requirement in required)
    [torch] = [requirement for requirement in required if requirement.name == "torch"]
    built_against = importlib.metadata.version("torch").partition("+")[0]
    assert str(torch.specifier) == f"=={built_against}"


def test_wheel_passes_the_check_of_every_target(wheel):
    assert check_wheel(Path(wheel.filename), CHECKOUT) == []


def answer_from(environment, *arguments):
    """Serve as an image's entrypoint does, from the environment's own files."""
    port = free_port()
    command = ["env", "-C", environment.folder, "vllm", "serve", SMALL_CHAT_MODEL]
    command += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", *arguments]
    # The server's later processes reuse the bytecode that its first one writes.
    env = ENGINE_ENVIRONMENT | environment.activated | {"PYTHONDONTWRITEBYTECODE": ""}
    with running(command, port, env) as server:
        question = {"role": "user", "content": "What is the capital of France?"}
        reply = server.client.chat.completions.create(
            model=server.model, messages=[question], max_tokens=8, temperature=0
        )
        mapped = Path(f"/proc/{server.pid}/maps").read_text()
        assert str(environment.site_packages / "vllm/_C.abi3.so") in mapped
    return reply.choices[0].message.content


@pytest.mark.engine
def test_wheel_installs_as_in_an_image_and_serves(wheel, distribution, tmp_path):
    environment = with_only(tmp_path, distribution.requires)
    constraints = tmp_path / "constraints.txt"
    script = CHECKOUT.root / "docker/install.sh"
    options = ["--no-index", "--no-compile"]
    output_of(environment.run(script, constraints, *options, wheel.filename))
    assert f"vllm=={distribution.version}\n" in constraints.read_text()
    # This backend loads our own library, and the Boost that travels beside it.
    ours = ["--dtype=float16", "--attention-backend=VOLTA"]
    assert "Paris" in answer_from(environment, *ours)


@pytest.mark.exhaustive
def test_git_url_installs_and_serves(tmp_path):
    """It is the last commit that is built, in isolation, as pip does by default."""
    environment = with_only(tmp_path, importlib.metadata.requires("vllm"))
    url, target = f"git+{CHECKOUT.root.as_uri()}", {"LONGTAIL_TARGET": "cpu"}
    output_of(environment.pip("install", "--no-compile", url, env=target))
    assert "Paris" in answer_from(environment)
