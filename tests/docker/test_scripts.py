"""The scripts that prepare an image. tests/install runs the other two."""

import os
import subprocess
import sys

import pytest

from tests.docker.test_protect import write_wheel
from tests.support.environments import output_of, with_only
from tools.base.checkout import Checkout
from tools.base.hardware import table

DOCKER = Checkout().root / "docker"
HARDWARE = Checkout().overlay / "hardware"
SOURCES = {
    "sources.list": "deb http://a.invalid/debian bookworm main\n",
    "sources.list.d/debian.sources": "URIs: http://b.invalid/debian-security\n",
    "sources.list.d/ubuntu.sources": "URIs: http://c.invalid/ubuntu/\n",
    "sources.list.d/vendor.list": "deb https://vendor.invalid/apt/ubuntu noble main\n",
}


def run(script, *arguments, **variables):
    environment = {**os.environ, **variables}
    command = [DOCKER / script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def with_program(folder, name, body):
    """A PATH on which `name` is this shell script."""
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return os.pathsep.join([str(folder), os.environ["PATH"]])


@pytest.fixture
def apt_install(tmp_path):
    """Runs the script on a system in tmp_path, whose apt-get prints its arguments."""
    for name, text in SOURCES.items():
        (tmp_path / "etc/apt" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "etc/apt" / name).write_text(text)
    (tmp_path / "var/lib/apt/lists").mkdir(parents=True)
    (tmp_path / "apt.conf").write_text(f'Dir "{tmp_path}/";\n')
    system = {
        "APT_CONFIG": str(tmp_path / "apt.conf"),
        "PATH": with_program(tmp_path, "apt-get", 'echo "$@"'),
    }

    def install(mirror):
        result = run("apt-install.sh", "g++", "curl", APT_MIRROR=mirror, **system)
        return result, {n: (tmp_path / "etc/apt" / n).read_text() for n in SOURCES}

    return install


def test_mirror_serves_the_distribution_but_not_a_vendor(apt_install):
    result, sources = apt_install("")
    assert "install -qq --no-install-recommends g++ curl" in result.stdout
    assert sources == SOURCES
    for _ in range(2):  # as in a child image
        result, sources = apt_install("http://m.invalid/pub/")
        assert result.returncode == 0
        assert list(sources.values()) == [
            "deb http://m.invalid/pub/debian bookworm main\n",
            "URIs: http://m.invalid/pub/debian-security\n",
            "URIs: http://m.invalid/pub/ubuntu/\n",
            SOURCES["sources.list.d/vendor.list"],
        ]


@pytest.mark.parametrize(
    "mirror", ["m.invalid", "http://m.invalid/ubuntu/", "http://m.invalid/a#b"]
)
def test_bad_mirror_changes_nothing(apt_install, mirror):
    result, sources = apt_install(mirror)
    assert (result.returncode, result.stdout, sources) == (1, "", SOURCES)
    assert "APT_MIRROR must be" in result.stderr


def test_base_image_with_an_old_python_is_refused(tmp_path):
    old = "import sys; sys.version_info = (3, 10, 12); exec(sys.argv[-1])"
    body = (
        f'[ "$1" = -c ] && exec {sys.executable} -c "{old}" "$2"; echo Python 3.10.12'
    )
    result = run("prepare-python.sh", PATH=with_program(tmp_path, "python3", body))
    assert result.returncode == 1
    assert "has Python 3.10.12, and vLLM needs 3.11" in result.stderr


def test_sm70_image_takes_its_torch_from_a_folder_of_wheels(tmp_path):
    environment = with_only(tmp_path)
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    script = DOCKER / "torch-index.sh"
    write_wheel(tmp_path, "torch-2.14.0")
    assert output_of(environment.run(script, "cuda", HARDWARE, env=index)) == ""
    result = environment.run(script, "sm70", HARDWARE, env=index)
    assert result.returncode == 1
    assert "--build-context find-links=" in result.stdout
    write_wheel(tmp_path, "torch-2.14.0+cu126")
    assert "index-url" not in output_of(
        environment.run(script, "sm70", HARDWARE, env=index)
    )


def test_sm70_image_knows_pytorchs_index(tmp_path):
    index = table.TARGETS["sm70"].toolkit.torch_index
    python = (
        f'case "$*" in -c*) exec {sys.executable} "$@";; '
        f'*{index}*) echo "torch (2.14.0+cu126)";; esac'
    )
    path = with_program(tmp_path, "python3", python)
    result = run("torch-index.sh", "sm70", HARDWARE, PATH=path)
    assert result.stdout == f"--extra-index-url {index}\n"


def test_toolkits_settings_reach_the_command_and_leave_its_arguments(tmp_path):
    command = ["sh", "-c", 'echo "$LIBRARIES|$0"; exit 3', '{"a": 1}']
    result = run("with-toolkit.sh", *command, ROCM_PATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (3, '|{"a": 1}\n')
    (tmp_path / "env.sh").write_text('export LIBRARIES="dtk$1"; false\n')
    result = run("with-toolkit.sh", *command, ROCM_PATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (3, 'dtk|{"a": 1}\n')
