"""The harness itself, on a process that imports nothing."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from tools.base.checkout import Checkout
from tools.rehearsal.caches import source_digest
from tools.rehearsal.warm_process import ForkError, WarmProcess, import_all


@pytest.fixture(scope="module")
def process():
    with WarmProcess("cpu", partial(import_all, [__name__])) as started:
        yield started


def test_a_fork_keeps_its_own_state_and_leaves_none_to_the_next(process):
    with process.fork({"ANSWER": "42"}) as fork:
        fork.call(os.chdir, "/")
        assert (fork.call(os.getcwd), fork.call(os.getenv, "ANSWER")) == ("/", "42")
    assert process.call(os.getcwd) != "/"
    assert process.call(os.getenv, "ANSWER") is None


def raise_what_cannot_be_pickled():
    raise ValueError("the cause", lambda: None)


def test_an_exception_reaches_the_caller(process):
    with pytest.raises(ValueError, match="invalid literal"):
        process.call(int, "x")
    with pytest.raises(ForkError, match="the cause"):
        process.call(raise_what_cannot_be_pickled)


def crash_and_leave_a_child(pipe):
    output = pipe.open("w")
    if not os.fork():
        time.sleep(60)
        print("outlived the fork", file=output, flush=True)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_crash_is_reported_and_ends_what_the_fork_started(process, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as output:
        with pytest.raises(ForkError, match="ended with status -9"):
            process.call(crash_and_leave_a_child, pipe)
        # The pipe closes only when the child has ended too.
        os.set_blocking(output.fileno(), True)
        assert output.read() == ""


def print_and(function, argument):
    print("output")
    function(argument)


@pytest.mark.parametrize(
    ("function", "argument", "status", "error"),
    [
        (int, "0", 0, ""),
        (sys.exit, 3, 3, ""),
        (sys.exit, "a reason", 1, "a reason"),
        (int, "x", 70, "Traceback"),
    ],
)
def test_a_command_ends_as_a_program_does(process, function, argument, status, error):
    result = process.command(print_and, function, argument)
    assert (result.returncode, result.stdout) == (status, "output\n")
    assert result.stderr.startswith(error)


def test_a_failed_import_is_shown():
    with (
        WarmProcess("cpu", partial(import_all, ["absent"])) as process,
        pytest.raises(RuntimeError, match="No module named 'absent'"),
    ):
        process.call(os.getpid)


@pytest.mark.parametrize(
    "source",
    ["patches/a/b.patch", "vllm/longtail/quant/c.py", "tools/rehearsal/mock/d.py"],
)
def test_the_caches_start_afresh_when_a_source_changes(tmp_path, source):
    (path := tmp_path / source).parent.mkdir(parents=True)
    path.write_text("before")
    before = source_digest(Checkout(tmp_path))
    (tmp_path / "README.md").write_text("This is no source.")
    assert source_digest(Checkout(tmp_path)) == before
    path.write_text("after")
    assert source_digest(Checkout(tmp_path)) != before


SAMPLE = """
import os, pytest
from tests.support import harness

def test_unmarked():
    harness.importing().call(os.getpid)

@pytest.mark.engine
def test_marked():
    harness.importing().call(os.getpid)

def test_with_a_card(v100):
    pass
"""


@pytest.mark.parametrize(
    ("options", "summary"),
    [
        (["-m", "not engine"], "1 failed, 2 deselected"),
        (["-k", "test_marked"], "1 passed, 2 deselected"),
    ],
)
def test_no_engine_starts_in_the_quick_tier(tmp_path, options, summary):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path]
    result = subprocess.run(
        [*command, *options], cwd=Checkout().root, capture_output=True, text=True
    )
    assert summary in result.stdout
    assert ("needs @pytest.mark.engine" in result.stdout) == ("failed" in summary)
