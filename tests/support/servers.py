"""Start `vllm serve` for a test.

with serve(MODEL, "--enforce-eager") as server:
    server.client.completions.create(model=server.model, prompt="Hello")
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

from tests.support import harness, tiers
from tools.rehearsal.caches import cache_variables
from tools.rehearsal.warm_process import LOOPBACK_ONLY

SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The environment of any engine that a test starts: small, and on loopback.
ENGINE_ENVIRONMENT = LOOPBACK_ONLY | {"VLLM_CPU_KVCACHE_SPACE": "1"}
WARM_FLAGS = ("--kv-cache-memory-bytes=256M", "--distributed-executor-backend=uni")

# Only a hung start should reach this: compiling on two busy cores takes minutes.
_START_SECONDS = 1200
_STOP_SECONDS = 20


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    client: openai.OpenAI
    log_path: Path
    pid: int

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def call_workers(self, method):
        """Each worker's result. The server needs VLLM_SERVER_DEV_MODE=1."""
        url, body = f"{self.url}/collective_rpc", {"method": method}
        return self.client.post(url, body=body, cast_to=object)["results"]


@contextmanager
def serve(model, *arguments, env=None):
    """Serve `model` from the warm process, for the length of a `with` block."""
    port = free_port()
    with harness.cpu().fork(env) as fork:
        flags = (*WARM_FLAGS, *arguments, *_address(port))
        fork.start(harness.vllm, "serve", model, *flags)
        with _connected(fork, port, fork.log_path) as server:
            yield server


def serve_cold(model, *arguments, env=None):
    """The same through the real command, for a test of what happens at start-up."""
    port, vllm = free_port(), Path(sys.executable).with_name("vllm")
    command = [vllm, "serve", model, *arguments, *_address(port)]
    return running(command, port, env={**ENGINE_ENVIRONMENT, **(env or {})})


def _address(port):
    return "--host", "127.0.0.1", "--port", str(port)


@contextmanager
def running(command, port, env=None):
    """Run a command that serves on `port`. Its log is printed if the block fails."""
    tiers.require_engine_marker()
    with (
        tempfile.TemporaryDirectory() as folder,
        (log_path := Path(folder, "log")).open("a") as log,
    ):
        process = subprocess.Popen(
            command,
            env={**os.environ, **cache_variables("cpu", Path(folder)), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            with _connected(process, port, log_path) as server:
                yield server
        except BaseException:
            print(log_path.read_text(errors="replace"))
            raise
        finally:
            _stop(process)


@contextmanager
def _connected(process, port, log_path):
    url = f"http://127.0.0.1:{port}"
    with openai.OpenAI(
        base_url=f"{url}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield Server(url, _await_model(process, client), client, log_path, process.pid)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _await_model(process, client):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIConnectionError):
            return client.models.list(timeout=5).data[0].id
        time.sleep(0.2)
    pytest.fail(f"the server did not start (exit status {process.poll()})")


def _stop(process):
    """End the server and the engine and workers that it started."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
