"""No input's crash, hang or hunger stops the others."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from vllm.longtail.common import isolation
from vllm.longtail.common.isolation import Limits, Stopped, run_isolated

ROOMY = Limits(seconds=120, memory_bytes=2**28)


def act(name):
    match name:
        case "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "exit":
            os._exit(3)
        case "hunger":
            try:
                return len(bytearray(2**30))
            except MemoryError:
                return "denied"
        case "large":
            return "x" * 2**20
    return name


def test_each_input_gets_its_own_result():
    inputs = ["first", "crash", "exit", "hunger", "large", "last"]
    results = dict(run_isolated(act, inputs, 2, ROOMY))
    assert results == {
        0: "first",
        1: Stopped("crashed its process (Segmentation fault)"),
        2: Stopped("ended its process with exit status 3"),
        3: "denied",
        4: "x" * 2**20,
        5: "last",
    }


def test_hang_is_ended_with_all_that_it_started(tmp_path):
    def hang(_):
        child = subprocess.Popen(["sleep", "600"])
        (tmp_path / "left").write_text(f"{child.pid} {tempfile.mkdtemp()}")
        time.sleep(600)

    ((_, result),) = run_isolated(hang, ["only"], 1, Limits(5, 2**28))
    assert "--timeout" in result.reason
    pid, scratch = (tmp_path / "left").read_text().split()
    assert not Path(scratch).exists()
    # A killed process may take a moment to go, but it never sleeps again.
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(pid)).status() != psutil.STATUS_SLEEPING


def test_nothing_outlives_a_parent_that_is_killed():
    """An engine that did would keep its card from the run that resumes."""
    receiver, sender = multiprocessing.Pipe()

    def hang(_):
        child = subprocess.Popen(["sleep", "600"], pass_fds=[sender.fileno()])
        sender.send((child.pid, tempfile.gettempdir()))
        time.sleep(600)

    parent = multiprocessing.get_context("fork").Process(
        target=lambda: list(run_isolated(hang, ["a", "b"], 2, ROOMY))
    )
    parent.start()
    sender.close()
    started = [receiver.recv(), receiver.recv()]
    parent.kill()
    # The pipe closes once every process that inherited it has ended.
    assert receiver.poll(60), started
    assert not any(Path(scratch).exists() for _, scratch in started)
    parent.join()


def test_a_process_that_cannot_be_killed_is_not_waited_for_at_exit(monkeypatch):
    """Such is a process that waits on a hung card."""
    spared = []
    monkeypatch.setattr(isolation, "_DYING_SECONDS", 0)
    monkeypatch.setattr(os, "killpg", lambda *_: None)
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "kill", lambda child: spared.append(child)
    )
    ((_, result),) = run_isolated(lambda _: time.sleep(600), [""], 1, Limits(0.1, None))
    (child,) = spared
    try:
        assert "--timeout" in result.reason
        assert child.is_alive()
        assert child not in multiprocessing.active_children()
    finally:
        os.kill(child.pid, signal.SIGKILL)
        child.join()
