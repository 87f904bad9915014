"""Install the builds of torch that only PyTorch's own index, or a copy of it, has."""

import re
import subprocess
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

from tools.base.pip import pip_install


def install_builds(venv: Path, required: Sequence[str], index: str) -> None:
    """Install those of `required` that name a build, as torch==2.14.0+cu126 does.

    `index` is asked only if pip's own settings lack one of them. Where it is out of
    reach, pip would wait for it before each package.
    """
    builds = [line for line in required if "+" in str(Requirement(line).specifier)]
    missing = [line for line in builds if not _is_installed(venv, Requirement(line))]
    if not missing:
        return
    has_mirror = all(_is_offered(venv, Requirement(line)) for line in missing)
    pip_install(
        venv,
        "torch",
        builds if has_mirror else [*builds, f"--extra-index-url={index}"],
        advice=f" If {index} is out of reach, name a mirror of it in "
        "PIP_EXTRA_INDEX_URL, or a folder of its wheels in PIP_FIND_LINKS. It must "
        f"have {', '.join(missing)}.",
    )


def _is_installed(venv: Path, build: Requirement) -> bool:
    folders = [str(folder) for folder in venv.glob("lib/python*/site-packages")]
    found = distributions(name=build.name, path=folders)
    return any(each.version in build.specifier for each in found)


def _is_offered(venv: Path, build: Requirement) -> bool:
    listing = subprocess.run(
        [venv / "bin" / "python", "-m", "pip", "index", "versions", build.name],
        capture_output=True,
        text=True,
    ).stdout
    versions = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
    return bool(versions and any(build.specifier.filter(versions[1].split(", "))))
