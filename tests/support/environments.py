"""Python environments that borrow torch and the rest from the one running the tests.

pip there sees the borrowed packages as installed, and never changes them: another
version goes into the new environment, and hides the borrowed one.
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tools.base.cache import cache_dir, locked, remove

# Another version of these comes in only by name, never as a dependency.
_PINNED = ("torch", "torchvision", "triton", "transformers", "numpy")


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self):
        return self.program("python")

    @property
    def site_packages(self):
        return Path(sysconfig.get_path("purelib", "venv", {"base": self.folder}))

    def program(self, name):
        return self.folder / "bin" / name

    @property
    def activated(self):
        """The variables of a shell in which it is active."""
        path = os.pathsep.join([str(self.python.parent), os.environ["PATH"]])
        return {"PATH": path, "PYTHONPATH": ""}

    def pip(self, *arguments, env=None):
        return self.run(self.python, "-m", "pip", *arguments, env=env)

    def run(self, *command, env=None):
        """Run outside the checkout. The result's stdout has its errors too."""
        return subprocess.run(
            command,
            env={**os.environ, **self.activated, **(env or {})},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


def output_of(result):
    """The output of a command that must have succeeded."""
    assert result.returncode == 0, result.stdout
    return result.stdout


def layered(folder):
    """An environment with every package, the checkout's vllm among them."""
    venv.create(folder, symlinks=True)
    environment, borrowed = Environment(folder), sysconfig.get_path("purelib")
    # Only addsitedir reads the .pth file of the editable install.
    line = f"import site; site.addsitedir({borrowed!r})"
    (environment.site_packages / "borrowed.pth").write_text(f"{line}\n")
    return environment


def with_packages(name, *requirements, no_deps=()):
    """A layered environment in the cache, with these pinned packages as well.

    `no_deps` are for those whose metadata asks for another torch or transformers.
    """
    named = {Requirement(line).name for line in (*requirements, *no_deps)}
    pins = [f"{p}=={metadata.version(p)}" for p in _PINNED if p not in named]
    request = repr((sys.prefix, sys.version, pins, requirements, tuple(no_deps)))
    digest = hashlib.sha256(request.encode()).hexdigest()[:12]
    folder = cache_dir() / "environments" / f"{name}-{digest}"
    with locked(folder):
        if not (folder / "complete").exists():
            remove(folder)
            environment = layered(folder)
            (constraints := folder / "constraints.txt").write_text("\n".join(pins))
            install = ("install", "--no-compile", "--constraint", constraints)
            if requirements:
                output_of(environment.pip(*install, *requirements))
            if no_deps:
                output_of(environment.pip(*install, "--no-deps", *no_deps))
            (folder / "complete").touch()
    return Environment(folder)


def with_only(folder, requirements=()):
    """An environment in folder/venv with pip, `requirements` and what those need.

    So it lacks the checkout's vllm, and any package that a wheel forgets to require.
    """
    environment, borrowed = Environment(folder / "venv"), folder / "borrowed"
    venv.create(environment.folder, symlinks=True)
    borrowed.mkdir()
    for package in _closure(["pip", *requirements]):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (borrowed / name).is_symlink():
                (borrowed / name).symlink_to(package.locate_file(name))
    (environment.site_packages / "borrowed.pth").write_text(f"{borrowed}\n")
    return environment


def _closure(lines):
    pending, seen = [(line, "") for line in lines], set()
    while pending:
        line, asked_for = pending.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": asked_for}):
            continue
        package = metadata.distribution(requirement.name)
        for extra in ("", *requirement.extras):
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                pending += [(each, extra) for each in package.requires or ()]
                if not extra:
                    yield package
