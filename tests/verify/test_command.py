"""`vllm verify`, from its arguments to its exit status."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoint import exports
from tests.quant.checkpoints import edit_config
from tests.support import harness
from tests.verify.models import OUR_MATMUL, save_smollm2_awq
from tests.verify.recordings import SMALL
from tests.vision.checkpoints import chat_template
from tools.rehearsal import families
from tools.rehearsal.checkpoints import write_checkpoint


@pytest.fixture
def verify(warm_cpu):
    def run(*arguments, length=96):
        flags = (*SMALL, f"--max-model-len={length}")
        done = warm_cpu.command(harness.vllm, "verify", *arguments, *flags)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    write_checkpoint(families.QWEN3, folder)
    (folder / "chat_template.jinja").write_text(chat_template(""))
    return folder


def test_it_carries_on_past_failures_and_passes_a_4_bit_model(verify, model, tmp_path):
    healthy = save_smollm2_awq(tmp_path, num_hidden_layers=1)
    weights = model / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    absent = tmp_path / "absent"

    status, out, _ = verify(absent, model, healthy, "--json", *OUR_MATMUL)

    report = json.loads(out)
    assert report["version"] == 1
    assert report["summary"] == {"pass": 1, "mismatch": 0, "error": 2, "unverified": 0}
    assert status == 1
    first, second, third = report["models"]
    assert str(absent) in first["reason"] and "pydantic" not in first["reason"]
    assert "safetensors" in second["reason"]
    for failed in (first, second):
        assert "Traceback" in Path(failed["log"]).read_text()
    assert third.keys() == {
        *("model", "status", "stage", "reason", "dtype", "tolerance"),
        *("differences", "notes", "log"),
    }
    assert (third["model"], third["status"]) == (str(healthy), "pass")
    assert (third["dtype"], third["stage"], third["log"]) == ("float16", None, None)
    assert third["differences"][0].keys() == {"prompt", "positions", "mean", "largest"}


def test_a_wrong_template_is_caught(verify, model):
    template = chat_template("").replace("<eos>", "")
    status, out, _ = verify(model, f"--chat-template={template}")
    verdict, log, summary = out.splitlines()
    assert Path(log.split()[-1]).exists()
    assert status == 1
    assert verdict.startswith(f"mismatch   {model}: chat-template: in 'chat', from ")
    assert "the checkpoint '" in verdict and "--chat-template" in verdict
    assert summary == "0 pass, 1 mismatch, 0 error, 0 unverified"


def test_without_a_reference_nothing_passes(verify, model, tmp_path):
    unknown = shutil.copytree(model, tmp_path / "unknown")
    edit_config(unknown, quantization_config={"quant_method": "novel"})
    status, out, _ = verify(model, "--reference", unknown, "--json", "--prompt", "Hi")
    (entry,) = json.loads(out)["models"]
    assert (status, entry["status"]) == (3, "unverified")
    assert entry["reason"] == "there is no reference for novel checkpoints"


def test_an_engine_that_hangs_is_an_error(verify, model):
    (model / "own.py").write_text("import time\ntime.sleep(600)\n")
    edit_config(model, model_type="novel", auto_map={"AutoConfig": "own.Config"})
    status, out, _ = verify(model, "--timeout=3", "--trust-remote-code", "--json")
    (entry,) = json.loads(out)["models"]
    assert (status, entry["status"]) == (1, "error")
    assert "--timeout" in entry["reason"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--dtipe", "half"], "--dtipe"),
        (["--dtype", "half", "second/model"], "second/model"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
        (["--tolerance", "nan"], "--tolerance"),
        (["--image", __file__], "--image"),
        (["--reference", "absent"], "--reference"),
    ],
)
def test_bad_flags_stop_it_at_once(verify, tmp_path, arguments, named):
    status, out, err = verify(tmp_path, *arguments)
    assert (status, out) == (2, "")
    assert named in err.partition("error: ")[2]


@pytest.mark.slow
def test_the_program_has_the_command():
    program = Path(sys.executable).with_name("vllm")
    run = subprocess.run([program, "verify", "--help"], capture_output=True, check=True)
    assert b"flags of vllm serve" in run.stdout


def test_a_repaired_model_passes_and_each_repair_is_named(verify, tmp_path):
    """It has no chat template, and its tower is compared all the same."""
    exports.SOUND["qwen2_vl"](folder := tmp_path / "model")
    exports.edit(folder, tie_word_embeddings=True, architectures=["PeftModel"])
    exports.rename("^", "_orig_mod.", folder)
    status, out, _ = verify(folder, "--json", length=1024)
    (verdict,) = json.loads(out)["models"]
    assert status == 0, verdict
    assert "image" in [each["prompt"] for each in verdict["differences"]]
    for said in ("PeftModel", "_orig_mod.", "trained head"):
        assert sum(said in note for note in verdict["notes"]) == 1
