"""Run functions on a mocked machine, and learn what they made its card do.

with MockedMachine(Machine(V100, sm70_wheel())) as theatre:
    record = theatre.run(partial(function, argument))
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tools.base.cache import cache_dir
from tools.base.checkout import Checkout
from tools.rehearsal import journal
from tools.rehearsal.machine import Cards, Machine


@dataclass(frozen=True)
class Job:
    call: bytes  # pickled, since loading it may import the engine
    cards: Cards
    environment: Mapping[str, str]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def journal(self) -> Path:
        return self.folder / "journal"

    @property
    def outcome(self) -> Path:
        return self.folder / "outcome"


@dataclass(frozen=True, repr=False)
class Record:
    result: Any
    error: str | None  # a traceback
    log: str
    events: Mapping[str, list[journal.Event]]

    def names(self, kind: str) -> set[str]:
        return {event["name"] for event in self.events.get(kind, ())}

    @property
    def problems(self) -> list[str]:
        """Everything that would have gone wrong on the card."""
        emulated = {
            f"the Triton kernel {kernel['name']} uses {missing}, which the card lacks"
            for kernel in self.events.get("triton", ())
            for missing in kernel["missing_types"]
        }
        return [*filter(None, [self.error]), *sorted(self.names("fault") | emulated)]


class MockedMachine:
    """`tree` is a folder to import vllm from, in place of the installed one."""

    def __init__(self, machine: Machine, tree: Path | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rehearsal-")
        folder = Path(self._folder.name)
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._host = subprocess.Popen(
                [sys.executable, "-m", "tools.rehearsal.host"],
                cwd=folder,
                env=_environment(folder, tree),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._send((machine, folder))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._host.terminate()
        self._host.communicate()
        self._folder.cleanup()

    def run(
        self,
        call: Callable[[], object],
        cards: Cards | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Record:
        """Run `call` in a new process. It and its result must be picklable."""
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        job = Job(pickle.dumps(call), cards or Cards(), environment or {}, folder)
        assert self._host.stdout
        try:
            self._send(job)
            status = pickle.load(self._host.stdout)
        except (EOFError, BrokenPipeError):
            log = self._log.read_text()
            raise RuntimeError(f"the machine could not be mocked:\n{log}") from None
        if job.outcome.exists():
            result, error = pickle.loads(job.outcome.read_bytes())
        else:
            result, error = None, f"the process ended with status {status}"
        log = self._log.read_text() + job.log.read_text(errors="replace")
        return Record(result, error, log, journal.read(job.journal))

    def _send(self, message: object) -> None:
        assert self._host.stdin
        pickle.dump(message, self._host.stdin)
        self._host.stdin.flush()


def _environment(folder: Path, tree: Path | None) -> dict[str, str]:
    """None of the caller's engine settings, loopback only, and no stale caches."""
    settings: tuple[str, ...] = ("VLLM_", "TRITON_", "TORCHINDUCTOR_")
    settings += tuple(f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))
    kept = {k: v for k, v in os.environ.items() if not k.startswith(settings)}
    return kept | {
        "PYTHONPATH": os.pathsep.join(str(p) for p in (tree, Checkout().root) if p),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_MODULES_CACHE": str(folder / "modules"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
        "VLLM_CONFIG_ROOT": str(folder / "vllm"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        # Keyed by a kernel's source, constants and target, so it is safe to keep.
        "TRITON_CACHE_DIR": str(cache_dir() / "triton"),
        # Thread pools do not survive a fork.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
