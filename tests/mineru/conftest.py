import json
import os
import subprocess
from importlib.metadata import distributions, version

import pytest

from tests.support.environments import Environment, layered
from tools.base import conda
from tools.base.cache import locked
from tools.base.checkout import Checkout
from tools.base.pip import pip_install

DOCKER = Checkout().root / "docker"
REQUIREMENTS = DOCKER / "mineru" / "requirements.txt"


@pytest.fixture(scope="session")
def mineru():
    """MinerU installed over our vLLM as in its image. Kept for the next run."""
    folder = Checkout().build / "mineru" / f"{version('vllm')}-{version('torch')}"
    environment = Environment(folder)
    with locked(folder):
        if not (folder / "pip.conf").exists():
            protect = [layered(folder).python, DOCKER / "protect.py", folder / "pins"]
            subprocess.run(protect, check=True)
        borrowed = sorted(f"{each.name} {each.version}" for each in distributions())
        arguments = ["--no-compile", f"--requirement={REQUIREMENTS}"]
        pip_install(folder, "MinerU", arguments, [REQUIREMENTS.read_text(), borrowed])
    return environment


@pytest.fixture(scope="session")
def compose():
    """The services that `docker compose --profile PROFILE up` would start."""
    program = conda.install("docker-compose", ["docker-compose"]) / "bin/docker-compose"

    def services(profile, **variables):
        options = ["--profile", profile, "--env-file", os.devnull]
        command = [program, *options, "config", "--format", "json"]
        output = subprocess.check_output(command, cwd=DOCKER / "mineru", env=variables)
        return json.loads(output)["services"]

    return services
