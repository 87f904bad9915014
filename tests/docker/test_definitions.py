"""The Dockerfiles and the release workflow, as far as they can be checked unbuilt."""

import json
import os
import re
import shlex
import subprocess

import pytest
import yaml

from tools.base import conda
from tools.base.checkout import Checkout
from tools.packaging.targets import TARGETS
from tools.release_notes import release_notes

ROOT = Checkout().root
DOCKERFILES = ["docker/Dockerfile", "docker/Dockerfile.hip"]
WORKFLOWS = ROOT / ".github/workflows"
JOBS = yaml.safe_load((WORKFLOWS / "release.yml").read_text())["jobs"]


@pytest.fixture(scope="module")
def lint():
    prefix = conda.install("linters", ["actionlint=1", "shellcheck"])
    # actionlint passes each step's script to the shellcheck on PATH.
    environment = {**os.environ, "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    return lambda *command: (
        subprocess.run(command, cwd=ROOT, env=environment).returncode
    )


def test_workflows_pass_actionlint(lint):
    assert lint("actionlint", *WORKFLOWS.iterdir()) == 0


def test_scripts_pass_shellcheck(lint):
    assert lint("shellcheck", *ROOT.glob("docker/*.sh"), ".github/free-disk.sh") == 0


def test_release_builds_every_target_from_a_dockerfile_that_has_its_base():
    built = {
        target: job["with"]
        for job in JOBS.values()
        if "strategy" in job
        for target in job["strategy"]["matrix"]["target"]
    }
    assert built.keys() == TARGETS.keys()
    for target, inputs in built.items():
        text = (ROOT / inputs["dockerfile"]).read_text()
        assert ("base-image" in inputs) != (f" AS base-{target}\n" in text), target


def test_release_stops_on_a_tag_for_another_version():
    script = next(step["run"] for step in JOBS["test"]["steps"] if "name" in step)
    pin = Checkout().pin
    for revision, status in ((pin.revision, 0), (pin.revision + 1, 1)):
        tag = {"GITHUB_REF_NAME": f"v{pin.version}-longtail{revision}"}
        result = subprocess.run(["bash", "-ec", script], cwd=ROOT, env=os.environ | tag)
        assert result.returncode == status


@pytest.mark.parametrize("name", DOCKERFILES)
def test_image_is_entered_as_upstreams_is(name):
    upstream = (Checkout().staged / "docker/Dockerfile").read_text()
    stage = upstream.partition(" AS vllm-openai\n")[2]
    entrypoint = re.search(r"(?m)^ENTRYPOINT (.*)", stage)[1]
    final_stage = (ROOT / name).read_text().rpartition("\nFROM ")[2]
    fields = dict(re.findall(r"(?m)^(ENTRYPOINT|WORKDIR|USER|CMD) (.*)", final_stage))
    assert json.loads(fields.pop("ENTRYPOINT"))[-2:] == json.loads(entrypoint)
    assert fields.keys() == {"WORKDIR"}
    assert f"\nWORKDIR {fields['WORKDIR']}\n" in upstream


@pytest.mark.parametrize("name", DOCKERFILES)
def test_every_script_that_an_image_runs_is_executable(name):
    scripts = set(re.findall(r"/([\w-]+\.sh)\b", (ROOT / name).read_text()))
    assert len(scripts) >= 4
    assert all(os.access(ROOT / "docker" / script, os.X_OK) for script in scripts)


@pytest.mark.parametrize("name", DOCKERFILES)
def test_images_can_decode_audio(name):
    assert '/*.whl)[audio]"' in (ROOT / name).read_text()
    fields = (Checkout().staged / "PKG-INFO").read_text()
    assert 'Requires-Dist: soundfile; extra == "audio"' in fields


def test_sm70_image_gets_the_driver_and_demands_no_release_of_it():
    text = (ROOT / "docker/Dockerfile").read_text()
    assert "\nFROM ubuntu:24.04 AS base-sm70\n" in text
    final_stage = text.rpartition("\nFROM ")[2]
    assert (
        "NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute" in final_stage
    )


def test_release_needs_no_variable_for_the_public_targets():
    assert "vars." not in json.dumps(JOBS["public"])


def test_jobs_that_build_make_room_first():
    target = yaml.safe_load((WORKFLOWS / "target.yml").read_text())["jobs"]["build"]
    for job in (JOBS["test"], target):
        assert job["steps"][1]["run"] == ".github/free-disk.sh"
    assert os.access(ROOT / ".github/free-disk.sh", os.X_OK)


def test_release_notes_have_a_line_to_paste_for_each_wheel():
    names = [
        f"vllm-0.36.0+longtail1.{target}-cp311-abi3-manylinux_2_28_x86_64.whl"
        for target in TARGETS
    ]
    lines = release_notes("https://example.com/v1", names).splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("pip install")]
    for command, name, target in zip(commands, names, TARGETS.values(), strict=True):
        index = ["--extra-index-url", target.torch_index] if target.torch_index else []
        address = f"https://example.com/v1/{name.replace('+', '%2B')}"
        assert command == ["pip", "install", address, *index]
