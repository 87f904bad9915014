"""The inside of a warm process: it does its imports once, then forks on request.

warm_process.py starts it, and is the other end of every connection here.
"""

import gc
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NoReturn


@dataclass(frozen=True)
class ForkRequest:
    folder: Path  # for its temporary files
    log: Path
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Raised:
    """A call's exception. Not every exception survives pickling, so it may be None."""

    exception: BaseException | None
    traceback: str


def redirect(stream: int, path: Path) -> None:
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def exit_after(main: Callable[[], object]) -> NoReturn:
    """End as a program would, but skip the second that torch takes to shut down.

    An uncaught exception gives status 70, so that it is not taken for a verdict.
    """
    status = 0
    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = os.EX_SOFTWARE
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _reply_to(call: bytes) -> bytes:
    try:
        return pickle.dumps(pickle.loads(call)())
    except BaseException as error:
        text = traceback.format_exc()
        with suppress(Exception):
            pickle.loads(reply := pickle.dumps(Raised(error, text)))
            return reply
        return pickle.dumps(Raised(None, text))


def _answer_calls(request: ForkRequest, caller: Connection) -> None:
    # A group of its own, so that an engine's other processes end with it.
    os.setsid()
    for stream in (1, 2):
        redirect(stream, request.log)
    tempfile.tempdir = str(request.folder)
    os.environ.update(request.environment)
    caller.send(os.getpid())
    with suppress(EOFError):
        while True:
            caller.send_bytes(_reply_to(caller.recv_bytes()))


def _fork(request: ForkRequest, owner: Connection) -> int:
    with Connection(recv_handle(owner)) as caller:
        if not (child := os.fork()):
            owner.close()
            exit_after(lambda: _answer_calls(request, caller))
    return child


def _serve(owner: Connection) -> None:
    """Take the function that prepares this process, then requests until there are no
    more. One is either for a fork, or a fork's pid, whose exit status is wanted."""
    running: set[int] = set()
    # With the engine loaded, a collection takes a second, and copies a fork's heap.
    gc.disable()
    owner.recv()()
    gc.freeze()
    gc.enable()
    try:
        while True:
            request = owner.recv()
            if isinstance(request, ForkRequest):
                running.add(_fork(request, owner))
            else:
                ended, status = os.waitpid(request, os.WNOHANG)
                running.discard(ended)
                owner.send(os.waitstatus_to_exitcode(status) if ended else None)
    except (EOFError, KeyboardInterrupt):
        pass
    finally:
        for child in running:
            kill_group(child)


def main(descriptor: int) -> NoReturn:
    exit_after(lambda: _serve(Connection(descriptor)))
