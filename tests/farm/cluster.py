"""Two machines on this one, joined by Ray.

Each has a network, processes, shared memory and a temporary folder of its own, and its
own copy of the model at one path. Their network has no route out, so that Ray's
probes for clouds and for its own address reach nothing.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support import environments
from tools.rehearsal.caches import cache_variables

ADDRESSES = ("10.77.0.1", "10.77.0.2")
_WIRE = "wire"
_HOLD = ("sh", "-c", "echo; exec sleep infinity")
_OWN = ("--net", "--mount", "--pid")
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Each worker's lines, even where another has logged the same.
    "RAY_DEDUP_LOGS": "0",
    # It would take the whole machine's memory for the node's.
    "RAY_memory_monitor_refresh_ms": "0",
    # This must not be what ends the wait for a lost node.
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",
    "GLOO_SOCKET_IFNAME": _WIRE,
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


@dataclass(frozen=True)
class Node:
    address: str
    # Its first process, with which all others end.
    init: psutil.Process
    # Seen from inside as the cluster's `local`.
    disk: Path
    variables: dict

    def start(self, *command, **options):
        enter = [*_entering(self.init.pid), *_OWN, *map(str, command)]
        return subprocess.Popen(
            enter, env=self.variables, stdin=subprocess.DEVNULL, **options
        )

    def run(self, *command):
        # Not a pipe, which Ray's daemons would keep open.
        with tempfile.TemporaryFile("w+") as output:
            status = self.start(*command, stdout=output, stderr=output).wait()
            output.seek(0)
            assert status == 0, output.read()

    def unplug(self):
        """As a power cut looks from outside: no connection is closed."""
        self.run("ip", "link", "set", _WIRE, "down")


@dataclass(frozen=True)
class Cluster:
    head: Node
    other: Node
    local: Path

    @property
    def model(self):
        return self.local / "model"

    def copy_model(self, folder):
        for node in (self.head, self.other):
            shutil.rmtree(node.disk / "model", ignore_errors=True)
            shutil.copytree(folder, node.disk / "model")


def _entering(pid):
    return "nsenter", f"--target={pid}", "--user", "--preserve-credentials"


@contextmanager
def _holding(*command):
    """Gives a process that keeps the namespaces which `command` makes."""
    with subprocess.Popen([*command, *_HOLD], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def _require_namespaces():
    probe = "unshare --map-root-user --net ip link add name wire type veth"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip(f"two nodes need that this works: {probe}")


@contextmanager
def two_nodes():
    _require_namespaces()
    ray = environments.with_packages("ray", "ray==2.60.0")
    with ExitStack() as stack:
        # A short path, since Ray keeps its sockets under it.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="n")))
        (local := root / "l").mkdir()
        user = stack.enter_context(_holding("unshare", "--map-root-user"))
        nodes = []
        for address in ADDRESSES:
            (disk := root / address).mkdir()
            own = ("unshare", *_OWN, "--mount-proc", "--kill-child")
            holder = stack.enter_context(_holding(*_entering(user.pid), *own))
            variables = os.environ | ray.activated | _VARIABLES
            variables |= cache_variables("cpu", disk)
            variables |= {"VLLM_HOST_IP": address, "TMPDIR": str(local)}
            nodes.append(node := Node(address, *holder.children(), disk, variables))
            node.run("mount", "--bind", disk, local)
            node.run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
        _join(*nodes)
        yield Cluster(*nodes, local)


def _join(head, other):
    ends = [("name", _WIRE, "netns", str(node.init.pid)) for node in (head, other)]
    pair = ("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
    subprocess.run([*_entering(head.init.pid), "--net", *pair], check=True)
    for node in (head, other):
        node.run("ip", "address", "add", f"{node.address}/24", "dev", _WIRE)
        for link in ("lo", _WIRE):
            node.run("ip", "link", "set", link, "up")
    small = ("--num-cpus=1", "--num-gpus=1", "--object-store-memory=80000000")
    roles = (
        (head, ["--head", "--port=6379", "--include-dashboard=false"]),
        (other, [f"--address={head.address}:6379"]),
    )
    for node, role in roles:
        own = f"--node-ip-address={node.address}"
        node.run("ray", "start", *role, own, "--disable-usage-stats", *small)
