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

SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The environment of any engine that a test starts: small, and on loopback.
ENGINE_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}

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


def serve(model, *arguments, env=None):
    """Serve `model` on a free port for the length of a `with` block."""
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    return running(command, port, env={**ENGINE_ENVIRONMENT, **(env or {})})


@contextmanager
def running(command, port, env=None):
    """Run a command that serves on `port`. Its log is printed if the block fails."""
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client,
    ):
        process = subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            model = _await_model(process, client)
            yield Server(url, model, client, Path(log.name), process.pid)
        except BaseException:
            print(Path(log.name).read_text(errors="replace"))
            raise
        finally:
            _stop(process)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _await_model(process, client):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIConnectionError):
            return client.models.list(timeout=5).data[0].id
        time.sleep(0.5)
    pytest.fail(f"the server did not start (exit status {process.poll()})")


def _stop(process):
    """End the server and the engine and workers that it started."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
