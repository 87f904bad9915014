"""Runs the check in a child process, and starts another after a crash or a hang."""

import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import IO

import psutil

from vllm.logger import init_logger
from vllm.longtail.common.complaints import complaints
from vllm.longtail.tuning.check import child
from vllm.longtail.tuning.check.case import Result
from vllm.longtail.tuning.check.child import OutOfMemory, Request, Silence

logger = init_logger(__name__)

_DEATHS_THAT_FAIL_AN_OP = 3
_DYING_SECONDS = 60
_STUCK = (
    "A kernel hung or crashed in its check, and the card has not recovered. Reset the "
    "card or restart the machine, and attach this log to an issue."
)


class CardFaultError(RuntimeError):
    """The card cannot serve this process any more."""


class _NoChildError(Exception):
    """A second process cannot have the card."""

    def __init__(self, reason: str, is_full: bool = False) -> None:
        super().__init__(reason)
        self.is_full = is_full


def run(
    request: Request, progress: Callable[[Result], object] = lambda result: None
) -> list[Result]:
    """A result for each kernel, in the request's order."""
    results: dict[str, Result] = {}
    deaths: Counter[str] = Counter()

    def what_is_left() -> Request:
        left = [kernel for kernel in request.kernels if kernel.name not in results]
        return replace(request, kernels=left)

    def keep(result: Result) -> None:
        results[result.name] = result
        progress(result)

    while (rest := what_is_left()).kernels:
        try:
            death = _run_child(rest, keep)
        except _NoChildError as error:
            if deaths and not error.is_full:
                raise CardFaultError(_STUCK) from error
            _run_here(what_is_left(), keep, str(error))
            continue
        if death:
            keep(death)
            op = next(kernel.op for kernel in rest.kernels if kernel.name == death.name)
            deaths[op] += 1
            if deaths[op] == _DEATHS_THAT_FAIL_AN_OP:
                _fail_op(request, op, results)
    return [results[kernel.name] for kernel in request.kernels]


def _fail_op(request: Request, op: str, results: dict[str, Result]) -> None:
    failure = f"is like {_DEATHS_THAT_FAIL_AN_OP} others that crashed or hung"
    for name in (kernel.name for kernel in request.kernels if kernel.op == op):
        if not (name in results and results[name].failure):
            results[name] = Result(name, failure)


def _run_here(request: Request, keep: Callable[[Result], None], why: str) -> None:
    """As in exclusive mode. A crash then ends the engine, which is at least loud."""
    logger.warning(
        "The kernels are checked in the engine's own process, as a second one %s. If "
        "it crashes or hangs here, `vllm doctor` on the idle card finds the kernel.",
        why,
    )
    for kernel in request.kernels:
        result = child.attempt(kernel, request)
        if result.failure and not child.card_answers(request.device):
            raise CardFaultError(
                f"{kernel.name} {result.failure}. Run `vllm doctor` on the idle card."
            )
        keep(result)


def _run_child(request: Request, keep: Callable[[Result], None]) -> Result | None:
    """Return the result of the kernel that ended the child, if one did."""
    with tempfile.TemporaryFile() as log:
        with _started(log) as (connection, process):
            has_card, seconds = False, child.OTHER_SECONDS
            names = [kernel.name for kernel in request.kernels]
            try:
                connection.send(request)
                while names and connection.poll(seconds):
                    message, has_card = connection.recv(), True
                    if isinstance(message, OutOfMemory):
                        raise _NoChildError("found the card full", is_full=True)
                    if isinstance(message, Silence):
                        seconds = message.seconds
                        continue
                    result, goes_on = message
                    if not goes_on:
                        return result
                    keep(result)
                    names = names[1:]
                reason = f"hung for {seconds:g} s"
            except (EOFError, ConnectionError):
                reason = _how_it_ended(process)
        if not names:
            return None
        log.seek(0)
        printed = complaints(log.read().decode(errors="replace"), reason)
    if not has_card:
        raise _NoChildError(
            " ".join([f"could not have the card: it {reason}", *printed])
        )
    return Result(names[0], reason, printed=printed)


def _how_it_ended(process: psutil.Process) -> str:
    try:
        code = process.wait(_DYING_SECONDS) or 0
    except psutil.TimeoutExpired:
        return "hung as it ended"
    if code < 0:
        return f"crashed its process ({signal.strsignal(-code)})"
    return f"ended its process with exit status {code}"


@contextmanager
def _started(log: IO[bytes]) -> Iterator[tuple[Connection, psutil.Process]]:
    ours, theirs = Pipe()
    with closing(ours):
        try:
            with closing(theirs):
                process = spawn(theirs, log)
        except OSError as error:
            raise _NoChildError(f"could not be started ({error})") from error
        try:
            yield ours, process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            try:
                process.wait(_DYING_SECONDS)
            except psutil.TimeoutExpired:
                raise CardFaultError(_STUCK) from None


def spawn(connection: Connection, log: IO[bytes]) -> psutil.Process:
    """A new interpreter, since a worker holds the card and so cannot fork."""
    return psutil.Popen(
        [sys.executable, "-P", "-m", child.__name__, str(connection.fileno())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        pass_fds=[connection.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        # Ctrl-C is for the parent. Here it would look like a kernel's crash.
        start_new_session=True,
    )
