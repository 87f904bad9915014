"""A process that imports torch and the engine once, and runs each job in a fork.

with WarmProcess("cpu", partial(import_all, ["vllm"])) as process:
    result = process.call(function, argument)

Functions, their arguments and their results must be picklable.
"""

import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Self

from tools.base.checkout import Checkout
from tools.rehearsal import fork_server
from tools.rehearsal.caches import cache_variables

Environment = Mapping[str, str]

# Only a hang should reach this.
_CALL_SECONDS = 1800
_POLL_SECONDS = 0.05
_MAIN = "from tools.rehearsal.fork_server import main; main({})"
_ENGINE_SETTINGS = (
    *("VLLM_", "TRITON_", "TORCHINDUCTOR_", "NCCL_", "CUDA_DEVICE_ORDER"),
    *(f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR")),
)
# Read on import, so that a variable which one test sets does not reach all later ones.
_INHERITED = {k: v for k, v in os.environ.items() if not k.startswith(_ENGINE_SETTINGS)}
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
_VARIABLES = LOOPBACK_ONLY | {
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # Thread pools do not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class ForkError(Exception):
    """The traceback of a call in a fork, or the news that the fork has ended."""


def import_all(modules: Iterable[str]) -> None:
    for module in modules:
        importlib.import_module(module)


class Fork:
    """What one call leaves in this process is there for the next."""

    def __init__(
        self,
        request: fork_server.ForkRequest,
        connection: Connection,
        status_of: Callable[[int], int | None],
    ) -> None:
        self.folder, self.log_path = request.folder, request.log
        self.pid: int = connection.recv()
        self._connection, self._status_of = connection, status_of
        self._status: int | None = None

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return the function's result, or raise its exception."""
        self._connection.send_bytes(pickle.dumps(partial(function, *args, **kwargs)))
        # Its children hold the connection too, so that does not close as it ends.
        _wait_for(lambda: self._connection.poll(_POLL_SECONDS) or self._has_ended())
        reply = None
        with suppress(EOFError):
            reply = self._connection.poll() and self._connection.recv_bytes()
        if not reply:
            raise ForkError(f"the process ended with status {self.wait()}")
        outcome = pickle.loads(reply)
        if not isinstance(outcome, fork_server.Raised):
            return outcome
        if outcome.exception is None:
            raise ForkError(outcome.traceback)
        raise outcome.exception from ForkError(outcome.traceback)

    def start(self, main: Callable[..., object], /, *args: Any) -> None:
        """Begin to run `main` as a program, with which the fork ends."""
        call = partial(fork_server.exit_after, partial(main, *args))
        self._connection.send_bytes(pickle.dumps(call))

    def poll(self) -> int | None:
        """The exit status, if it has ended."""
        if self._status is None:
            self._status = self._status_of(self.pid)
        return self._status

    def wait(self) -> int:
        _wait_for(self._has_ended)
        assert self._status is not None
        return self._status

    def _has_ended(self) -> bool:
        return self.poll() is not None


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _CALL_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise ForkError(f"the process did not answer in {_CALL_SECONDS} s")
        time.sleep(_POLL_SECONDS / 5)


class WarmProcess:
    """`prepare` runs once, in a new Python with none of the caller's engine settings.

    Processes of one `name` share compilers' caches. `tree` is a folder to import vllm
    from, in place of the installed one.
    """

    def __init__(
        self,
        name: str,
        prepare: Callable[[], object],
        environment: Environment | None = None,
        tree: Path | None = None,
    ) -> None:
        # A short path, since the engine keeps its sockets under it.
        self._folder = tempfile.TemporaryDirectory(prefix="warm-")
        folder = Path(self._folder.name)
        path = os.pathsep.join(str(each) for each in (tree, Checkout().root) if each)
        variables = _INHERITED | _VARIABLES | cache_variables(name, folder)
        self._log_path, self._lock = folder / "log", threading.Lock()
        self._connection, other_end = multiprocessing.Pipe()
        with other_end, self._log_path.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN.format(other_end.fileno())],
                cwd=folder,
                env={**variables, "PYTHONPATH": path, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[other_end.fileno()],
            )
        self._connection.send(prepare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()
        self._process.wait()
        self._folder.cleanup()

    @property
    def log(self) -> str:
        """What `prepare` printed."""
        return self._log_path.read_text(errors="replace")

    @contextmanager
    def fork(self, environment: Environment | None = None) -> Iterator[Fork]:
        """A new process, which ends with the block, as does whatever it started."""
        folder = Path(tempfile.mkdtemp(prefix="", dir=self._folder.name))
        request = fork_server.ForkRequest(folder, folder / "log", environment or {})
        connection, other_end = multiprocessing.Pipe()
        with connection:
            try:
                with self._lock, other_end:
                    self._connection.send(request)
                    send_handle(self._connection, other_end.fileno(), None)
                fork = Fork(request, connection, self._status_of)
            except (EOFError, ConnectionError):
                raise RuntimeError(f"the warm process ended:\n{self.log}") from None
            try:
                yield fork
            finally:
                fork_server.kill_group(fork.pid)
                fork.wait()

    def call(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        environment: Environment | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call a function in a fork of its own."""
        with self.fork(environment) as fork:
            return fork.call(function, *args, **kwargs)

    def command(
        self,
        main: Callable[..., object],
        /,
        *args: Any,
        environment: Environment | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run `main` as a program, in a fork of its own, and capture its output."""
        with self.fork(environment) as fork:
            fork.call(fork_server.redirect, 1, output := fork.folder / "stdout")
            fork.start(main, *args)
            status = fork.wait()
        printed = output.read_text(errors="replace")
        return subprocess.CompletedProcess(args, status, printed, fork.log)

    def _status_of(self, pid: int) -> int | None:
        with self._lock:
            self._connection.send(pid)
            return self._connection.recv()
