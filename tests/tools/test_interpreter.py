"""Choosing the Python that builds. tools/check_systems.py fetches a real one."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tools import interpreter
from tools.base import conda
from tools.base.checkout import Checkout
from tools.base.errors import BuildError


def test_the_choice_is_made_on_python_3_9():
    old = conda.install("python3.9", ["python=3.9"]) / "bin/python"
    chosen = subprocess.check_output(
        [old, "-B", "-m", "tools.interpreter"], cwd=Checkout().root, text=True
    )
    release = [chosen.strip(), "-c", "import sys; print(sys.version_info[:2])"]
    assert ast.literal_eval(subprocess.check_output(release, text=True)) >= (3, 11)


def test_one_is_fetched_only_if_none_will_do(monkeypatch):
    monkeypatch.setattr(interpreter, "_fetch", lambda: "fetched")
    assert interpreter.choose_python() == Path(sys.executable)
    without_headers = interpreter._PROBE.replace("Python.h", "absent.h")
    monkeypatch.setattr(interpreter, "_PROBE", without_headers)
    assert interpreter.choose_python() == "fetched"


def test_the_code_that_fetches_runs_on_python_3_9():
    old = conda.install("python3.9", ["python=3.9"]) / "bin/python"
    spy = "import tools.base.conda as c; c.install = print"
    command = [old, "-B", "-c", f"{spy}; {interpreter._FETCH}"]
    printed = subprocess.check_output(command, cwd=Checkout().root, text=True)
    assert printed == "python ('python=3.12',)\n"


def test_a_vendors_old_python_is_not_replaced(monkeypatch):
    monkeypatch.setattr(interpreter, "vendor_packages_to_use", lambda: Path("/vendor"))
    monkeypatch.setattr(interpreter, "_RELEASES", ("4.0", "4.1"))
    with pytest.raises(BuildError, match="the torch in /vendor is for Python 3"):
        interpreter.choose_python()
