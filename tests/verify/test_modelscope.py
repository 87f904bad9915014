"""`vllm verify` with ModelScope's real client, and a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import ENGINE_ENVIRONMENT
from tests.tools.mirror import self_signed, serve_mirror
from tests.verify.recordings import SMALL
from tools.rehearsal import families
from tools.rehearsal.checkpoints import write_checkpoint

# The client stores a name with a dot under another.
NAME = "someone/Tuned-0.6B"


def hub_files(folder):
    def answer(data):
        return json.dumps({"Code": 200, "Success": True, "Data": data}).encode()

    contents = {path.name: path.read_bytes() for path in folder.iterdir()}
    listing = [
        {"Name": name, "Path": name, "Type": "blob", "Size": len(data)}
        | {"Revision": "a" * 40, "Sha256": hashlib.sha256(data).hexdigest()}
        for name, data in contents.items()
    ]
    revisions = {"Branches": [{"Revision": "master", "CreatedAt": 0}], "Tags": []}
    root = f"/api/v1/models/{NAME}"
    return {
        root: answer({}),
        f"{root}/revisions": answer({"RevisionMap": revisions}),
        f"{root}/repo/files": answer({"Files": listing}),
    } | {f"{root}/repo?Revision=master&FilePath={n}": d for n, d in contents.items()}


@pytest.mark.exhaustive
def test_a_model_from_modelscope_is_compared(tmp_path):
    write_checkpoint(families.QWEN3, tmp_path / "model")
    tls, certificate = self_signed(tmp_path)
    command = [Path(sys.executable).with_name("vllm"), "verify", NAME, "--json", *SMALL]
    command += ["--max-model-len=96", f"--download-dir={tmp_path}/downloads"]
    with serve_mirror(tls) as hub:
        hub.files = hub_files(tmp_path / "model")
        variables = {
            "VLLM_USE_MODELSCOPE": "true",
            "MODELSCOPE_DOMAIN": hub.address,
            "MODELSCOPE_CACHE": str(tmp_path / "cache"),
            "MODELSCOPE_CREDENTIALS_PATH": str(tmp_path / "credentials"),
            "REQUESTS_CA_BUNDLE": str(certificate),
            "no_proxy": "127.0.0.1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        result = subprocess.run(
            command,
            env=os.environ | ENGINE_ENVIRONMENT | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
    (verdict,) = json.loads(result.stdout)["models"]
    assert verdict["status"] == "pass", verdict
