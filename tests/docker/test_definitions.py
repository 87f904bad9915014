"""The Dockerfiles and the release workflow, as far as they can be checked unbuilt."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tools import release
from tools.base import conda
from tools.base.checkout import Checkout
from tools.base.hardware import table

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


def planned_jobs(folder, **variables):
    """Run the workflow's own step, with these variables of the repository."""
    step, output = JOBS["plan"]["steps"][-1], folder / "output"
    environment = {
        name: variables.get(re.fullmatch(r"\${{ vars\.(\w+) }}", value)[1], "")
        for name, value in step["env"].items()
    }
    environment["GITHUB_OUTPUT"] = str(output)
    script = step["run"].replace(".venv/bin/python", shlex.quote(sys.executable))
    subprocess.run(["bash", "-ec", script], cwd=ROOT, env=environment, check=True)
    jobs = json.loads(output.read_text().removeprefix("targets="))
    return {job["target"]: job for job in jobs}


def test_release_builds_every_target_from_a_dockerfile_that_has_its_base(tmp_path):
    jobs = planned_jobs(tmp_path, ROCM_BASE_IMAGE="amd", HYGON_BASE_IMAGE="hygon")
    assert jobs.keys() == table.TARGETS.keys()
    assert [jobs[t]["base-image"] for t in ("gfx906", "gfx928")] == ["amd", "hygon"]
    for target, inputs in jobs.items():
        assert {n: f"${{{{ matrix.{n} }}}}" for n in inputs} == JOBS["build"]["with"]
        text = (ROOT / inputs["dockerfile"]).read_text()
        assert bool(inputs["base-image"]) != (f" AS base-{target}\n" in text), target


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


def test_release_needs_no_variable_for_the_public_targets(tmp_path):
    assert planned_jobs(tmp_path).keys() == {"cpu", "sm70", "cuda"}


def test_jobs_that_build_make_room_first():
    target = yaml.safe_load((WORKFLOWS / "target.yml").read_text())["jobs"]["build"]
    for job in (JOBS["test"], target):
        assert job["steps"][1]["run"] == ".github/free-disk.sh"
    assert os.access(ROOT / ".github/free-disk.sh", os.X_OK)


def test_release_notes_have_a_line_to_paste_for_each_wheel():
    names = [
        f"vllm-0.36.0+longtail1.{target}-cp311-abi3-manylinux_2_28_x86_64.whl"
        for target in table.TARGETS
    ]
    lines = release.notes("https://example.com/v1", names).splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("pip install")]
    indexes = [target.toolkit.torch_index for target in table.TARGETS.values()]
    for command, name, index in zip(commands, names, indexes, strict=True):
        options = ["--extra-index-url", index] if index else []
        url = f"https://example.com/v1/{name.replace('+', '%2B')}"
        assert command == ["pip", "install", url, *options]
