"""One model over two nodes, through upstream's Ray executor."""

import re
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.checkpoint import exports
from tests.farm.cluster import ADDRESSES, two_nodes
from tests.guard.poisoned import HEALTHY, MESSAGE, POISON, greedy_tokens, save_poisoned
from tests.support.servers import serve

pytestmark = pytest.mark.exhaustive

FLAGS = ("--enforce-eager", "--skip-tokenizer-init", "--max-model-len=128")
TENSOR, PIPELINE = "--tensor-parallel-size=2", "--pipeline-parallel-size=2"
NEW_TOKENS = 12
# Only a hang should reach this.
PATIENCE = 1200


def request(prompt):
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": NEW_TOKENS, **options}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It needs repair on every worker, and one token overflows in it."""
    folder = tmp_path_factory.mktemp("model")
    reference = save_poisoned(folder)
    exports.rename("^", "_orig_mod.", folder)
    return folder, greedy_tokens(reference, HEALTHY, NEW_TOKENS)


@pytest.fixture(scope="module")
def one_process(checkpoint):
    folder, in_transformers = checkpoint
    with serve(str(folder), *FLAGS) as server:
        url = f"{server.url}/v1/completions"
        reply = server.client.post(url, body=request(HEALTHY), cast_to=object)
    assert reply["choices"][0]["token_ids"] == in_transformers
    return in_transformers


@pytest.fixture
def cluster(checkpoint):
    with two_nodes() as nodes:
        nodes.copy_model(checkpoint[0])
        yield nodes


class Server:
    def __init__(self, cluster, split):
        self._log = cluster.head.disk / "server.log"
        command = ["python", "-m", "vllm.entrypoints.cli.main", "serve", cluster.model]
        command += [*FLAGS, split, "--distributed-executor-backend=ray"]
        command += ["--kv-cache-memory-bytes=64M", f"--uds={cluster.local}/http"]
        with self._log.open("w") as log:
            self.process = cluster.head.start(*command, stdout=log, stderr=log)
        # A socket with a path can be reached from outside the node's network.
        transport = httpx.HTTPTransport(uds=str(cluster.head.disk / "http"))
        self.client = httpx.Client(
            transport=transport, base_url="http://head", timeout=PATIENCE
        )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def starts(self):
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                return self.client.get("/health").is_success
            with suppress(subprocess.TimeoutExpired):
                assert self.process.wait(1) != 0
                return False
        pytest.fail("the server neither started nor ended")

    def complete(self, prompt):
        return self.client.post("/v1/completions", json=request(prompt))


@contextmanager
def serving(cluster, split):
    server = Server(cluster, split)
    try:
        with server.client:
            yield server
    finally:
        print(server.log)


@pytest.mark.parametrize("split", [TENSOR, PIPELINE])
def test_two_nodes_answer_as_one_process_until_one_is_lost(cluster, one_process, split):
    with serving(cluster, split) as server:
        assert server.starts()
        assert re.search(f"ip={ADDRESSES[1]}.*took _orig_mod. out of the", server.log)
        # In a pipeline it is the other node that samples, and so finds this.
        poisoned = server.complete([*HEALTHY, POISON])
        assert poisoned.status_code == 500 and MESSAGE in poisoned.text
        assert server.complete(HEALTHY).json()["choices"][0]["token_ids"] == one_process

        cluster.other.unplug()
        assert server.complete(HEALTHY).status_code >= 500
        assert server.process.wait(PATIENCE) == 1
        assert "died unexpectedly" in server.log


def test_the_other_nodes_loading_is_guarded(cluster):
    folder = cluster.other.disk / "model"
    tensors = exports.take(folder)
    del tensors["_orig_mod.model.layers.1.mlp.down_proj.weight"]
    exports.put(folder, tensors)
    with serving(cluster, PIPELINE) as server:
        assert not server.starts()
        assert "layers.1.mlp.down_proj" in server.log


def test_an_older_copy_on_the_other_node_is_refused(cluster):
    folder = cluster.other.disk / "model"
    exports.put(folder, exports.older(exports.take(folder)))
    with serving(cluster, TENSOR) as server:
        assert not server.starts()
        assert "safetensors differs between {} and {}".format(*ADDRESSES) in server.log
