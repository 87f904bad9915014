"""Run a function on many inputs so that no input can stop the others.

Each input gets a forked process: the imports are paid for once, and nothing that
one input does or allocates outlasts it.
"""

import gc
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import psutil

Result = TypeVar("Result")

_DYING_SECONDS = 5


@dataclass(frozen=True)
class Limits:
    seconds: float
    # On top of what the process has when it is forked. None for no limit.
    memory_bytes: int | None


@dataclass(frozen=True)
class Stopped:
    """An input's process gave no result."""

    reason: str


@dataclass(frozen=True)
class _Job:
    index: int
    process: BaseProcess
    deadline: float
    scratch: tempfile.TemporaryDirectory[str]


def run_isolated(
    function: Callable[[str], Result],
    inputs: Sequence[str],
    jobs: int,
    limits: Limits,
    log: Path = Path(os.devnull),
) -> Generator[tuple[int, Result | Stopped], None, None]:
    """Yield each input's index and result, as they finish.

    What the processes print is appended to `log`. Closing the generator ends them.
    """
    waiting = deque(enumerate(inputs))
    running: dict[Any, _Job] = {}
    # Otherwise each child's collector would touch, and so copy, the whole heap.
    gc.freeze()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                connection, job = _start(function, *waiting.popleft(), limits, log)
                running[connection] = job
            patience = min(job.deadline for job in running.values()) - time.monotonic()
            ready = wait(list(running), timeout=min(max(patience, 0), 1))
            for connection, job in list(running.items()):
                if connection in ready or time.monotonic() >= job.deadline:
                    result = _collect(connection, job, limits)
                    _end(connection, running.pop(connection))
                    yield job.index, result
    finally:
        for connection, job in running.items():
            _end(connection, job)
        gc.unfreeze()


def _start(
    function: Callable[[str], object], index: int, value: str, limits: Limits, log: Path
) -> tuple[Connection, _Job]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    scratch = tempfile.TemporaryDirectory(
        prefix="vllm-job-", ignore_cleanup_errors=True
    )
    process = context.Process(
        target=_serve, args=(function, value, sender, limits, scratch.name, log)
    )
    process.start()
    sender.close()
    return receiver, _Job(index, process, time.monotonic() + limits.seconds, scratch)


def _serve(
    function: Callable[[str], object],
    value: str,
    sender: Connection,
    limits: Limits,
    scratch: str,
    log: Path,
) -> None:
    # A group of its own, so that whatever it starts ends with it.
    os.setpgid(0, 0)
    tempfile.tempdir = scratch
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # In case the parent is killed, and cannot end it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(limits.seconds) + 10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if limits.memory_bytes:
        ceiling = psutil.Process().memory_info().data + limits.memory_bytes
        with suppress(ValueError):  # The user's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
    sender.send(function(value))


def _collect(connection: Connection, job: _Job, limits: Limits) -> Any:
    if not connection.poll():
        return Stopped(f"took more than {limits.seconds:g} s, the limit of --timeout")
    try:
        return connection.recv()
    except (EOFError, OSError):
        job.process.join(1)
    code = job.process.exitcode or 0
    if code >= 0:
        return Stopped(f"ended its process with exit status {code}")
    # Native code aborts when it cannot allocate.
    memory = ", or ran out of memory"
    if limits.memory_bytes:
        memory = f", or needed more than {limits.memory_bytes / 2**30:g} GiB"
    hint = memory if -code in (signal.SIGABRT, signal.SIGKILL) else ""
    return Stopped(f"crashed its process ({signal.strsignal(-code)}){hint}")


def _end(connection: Connection, job: _Job) -> None:
    assert job.process.pid
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(job.process.pid, signal.SIGKILL)
    job.process.kill()
    job.process.join(_DYING_SECONDS)
    # A process that waits on a dead network mount or a hung card cannot be killed.
    # multiprocessing would wait for it at exit, and has no public way to forget it.
    multiprocessing.process._children.discard(job.process)  # type: ignore[attr-defined]
    connection.close()
    job.scratch.cleanup()
