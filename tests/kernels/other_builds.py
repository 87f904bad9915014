"""Runs kernel tests in another process, on another build of the kernels."""

import os
import shutil
import subprocess
import sys

from tools.kernels import build

# These builds run a few small tests, so compiling is most of their cost.
QUICK_COMPILE = "-DLONGTAIL_HOST_OPTIMIZATION=-Og"


def mutated_source(name, file, old, new):
    """A copy of csrc/ with one piece of text replaced."""
    source = build.OUTPUT / f"{name}-source"
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(build.SOURCE, source, copy_function=shutil.copy)
    text = (source / file).read_text()
    assert text.count(old) == 1, f"{file} no longer has exactly one {old!r}"
    (source / file).write_text(text.replace(old, new))
    return source


def run_tests(library, *options, family="volta", **environment):
    return subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "tests/kernels", "-xq", *options),
            "--capture=sys",
            "--confcutdir=tests/kernels",
            f"--family={family}",
            f"--kernel-library={library}",
            "-pno:cacheprovider",
        ],
        cwd=build.SOURCE.parent,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
