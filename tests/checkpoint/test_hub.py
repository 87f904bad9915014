"""A hub's name is repaired as a folder is, from an empty cache."""

import shutil

import pytest
import torch

from tests.checkpoint import exports
from tests.checkpoint.engines import expected_logprobs, model_config, weights_and_log
from tests.checkpoint.hub import serve_hub
from tests.support import harness

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def client(root):
    with serve_hub(root) as address:
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(root / "cache")}
        variables |= {"no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        # The hub's client reads these on import, so the shared process will not do.
        with harness.importing().fork(variables) as fork:
            fork.call(harness.prepare_cpu)
            yield fork.call


def downloaded(root, name):
    files = (root / "cache" / f"models--owner--{name}").glob("snapshots/*/*")
    return {file.name for file in files if file.suffix in (".bin", ".safetensors")}


@pytest.mark.parametrize(
    "case",
    [
        *("stale index", "tensor twice", "torch.compile", "stale bitsandbytes"),
        *("PowerShell", "trained head of qwen3 in pytorch_model.bin"),
    ],
)
def test_repairs(client, root, sound, case):
    kind, change, said = exports.REPAIRED[case]
    name = "".join(filter(str.isalnum, case))
    change(shutil.copytree(sound(kind), root / "owner" / name))
    weights, _, log = client(weights_and_log, f"owner/{name}")
    assert weights == client(weights_and_log, sound(kind))[0]
    assert any(said in line for line in log), log


def vocabulary(name):
    return model_config(name).get_vocab_size()


def test_headers_are_read_without_the_weights(client, root, sound):
    exports.edit(shutil.copytree(sound(), root / "owner/resized"), vocab_size=300)
    assert client(vocabulary, "owner/resized") == 320
    assert not downloaded(root, "resized")


def reference_logprobs(name):
    from vllm.longtail.verify.reference import Reference
    from vllm.longtail.verify.transcript import Checkpoint

    return expected_logprobs(Reference(Checkpoint(name))._model)


def test_verify_fetches_transformers_layout_beside_mistrals(client, root, sound):
    folder = shutil.copytree(sound(), root / "owner/both")
    exports.second_set("consolidated.safetensors", folder)
    (folder / "params.json").write_text("{}")
    wanted = expected_logprobs(exports.in_transformers(sound()))
    torch.testing.assert_close(client(reference_logprobs, "owner/both"), wanted)
    assert downloaded(root, "both") == {"model.safetensors"}
