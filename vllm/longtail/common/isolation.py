"""Run a function on many inputs so that no input can stop the others.

Each input gets a forked process: the imports are paid for once, and nothing that
one input does or allocates outlasts it.
"""

import gc
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import psutil

Key = TypeVar("Key")
Result = TypeVar("Result")

TIMED_OUT = "the limit of --timeout"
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
class _Job(Generic[Key]):
    key: Key
    process: BaseProcess
    deadline: float
    scratch: tempfile.TemporaryDirectory[str]


class Processes(Generic[Key]):
    """Calls that run at once. Leaving the `with` block ends them."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._running: dict[Any, _Job[Key]] = {}

    def __enter__(self) -> Self:
        # Otherwise each child's collector would touch, and so copy, the whole heap.
        gc.freeze()
        return self

    def __exit__(self, *exception: object) -> None:
        for connection, job in self._running.items():
            _end(connection, job)
        gc.unfreeze()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, key: Key, call: Callable[[], object], log: Path) -> None:
        """What the process prints is appended to `log`."""
        connection, job = _start(key, call, self._limits, log)
        self._running[connection] = job

    def next_result(self) -> tuple[Key, Any]:
        """Wait for any call to end, and give its key, and its result or `Stopped`."""
        running = self._running
        while True:
            patience = min(job.deadline for job in running.values()) - time.monotonic()
            ready = wait(list(running), timeout=min(max(patience, 0), 1))
            for connection, job in running.items():
                if connection in ready or time.monotonic() >= job.deadline:
                    result = _collect(connection, job, self._limits)
                    _end(connection, running.pop(connection))
                    return job.key, result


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
    with Processes[int](limits) as processes:
        while waiting or processes:
            while waiting and len(processes) < jobs:
                index, value = waiting.popleft()
                processes.start(index, partial(function, value), log)
            yield processes.next_result()


def _start(
    key: Key, call: Callable[[], object], limits: Limits, log: Path
) -> tuple[Connection, _Job[Key]]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    scratch = tempfile.TemporaryDirectory(
        prefix="vllm-job-", ignore_cleanup_errors=True
    )
    process = context.Process(
        target=_serve, args=(call, sender, limits, scratch.name, log)
    )
    process.start()
    sender.close()
    return receiver, _Job(key, process, time.monotonic() + limits.seconds, scratch)


def _serve(
    call: Callable[[], object],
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
    # In case the parent is killed, and cannot end it. The alarm is for a process
    # that is stuck in native code, where no thread of Python's gets a turn.
    threading.Thread(target=_end_with_parent, args=[scratch], daemon=True).start()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(limits.seconds) + 10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if limits.memory_bytes:
        ceiling = psutil.Process().memory_info().data + limits.memory_bytes
        with suppress(ValueError):  # The user's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
    sender.send(call())


def _end_with_parent(scratch: str) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _collect(connection: Connection, job: _Job, limits: Limits) -> Any:
    if not connection.poll():
        return Stopped(f"took more than {limits.seconds:g} s, {TIMED_OUT}")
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
