"""`vllm tokenizer`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import harness
from tests.tokenizer.checkpoints import (
    PIPELINE,
    add_code,
    assert_chat_model,
    chat_model,
    damaged_model,
)

pytestmark = pytest.mark.engine


def vllm(*arguments):
    return harness.cpu().command(harness.vllm, *arguments)


def installed_vllm(*arguments):
    command = [Path(sys.executable).with_name("vllm"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_help_lists_the_subcommand():
    assert "Check tokenizers" in vllm("--help").stdout


def test_check_reports_every_model_as_json(tmp_path):
    chat_model(tmp_path / "a")
    (tmp_path / "a/model.safetensors").symlink_to("weights that cannot be read")
    damaged_model(tmp_path / "b")
    chat_model(tmp_path / "c")
    (tmp_path / "c" / PIPELINE).write_text("")
    chat_model(tmp_path / "d")
    add_code(tmp_path / "d", "import os; print('noise', flush=True); os.abort()")
    chat_model(tmp_path / "e")

    run = installed_vllm(
        "tokenizer", "check", tmp_path, "--json", "--trust-remote-code"
    )
    report = json.loads(run.stdout)
    assert run.returncode == 1
    assert "5/5" in run.stderr
    assert report["version"] == 1
    assert report["summary"] == {"ok": 2, "repaired": 1, "broken": 2}
    a, b, c, d, e = report["models"]
    assert a == {
        "model": str(tmp_path / "a"),
        "status": "ok",
        "reason": "TokenizersBackend agrees with tokenizers",
        "tokenizer_class": "TokenizersBackend",
        "reference": "tokenizers",
        "repairs": [],
        "warnings": [],
    }
    assert b["repairs"][0] == {
        "kind": "encoding",
        "file": "tokenizer_config.json",
        "detail": "skipped its byte order mark",
    }
    assert c["reason"].startswith("tokenizer.json: is empty")
    assert d["reason"].startswith("crashed")
    assert e == a | {"model": str(tmp_path / "e")}


def test_check_prints_one_plain_line_for_each_model(tmp_path):
    chat_model(tmp_path / "a\x1b[2J\nok")
    damaged_model(tmp_path / "b")
    run = vllm("tokenizer", "check", tmp_path)
    first, second, summary = run.stdout.splitlines()
    assert run.returncode == 0
    assert first.startswith(f"ok        {tmp_path}/a\\x1b[2J\\nok: ")
    assert second.startswith(f"repaired  {tmp_path}/b: ")
    assert summary == "1 ok, 1 repaired, 0 broken"


@pytest.mark.parametrize("option", [("--jobs", "0"), ("--timeout", "nan")])
def test_bad_option(tmp_path, option):
    run = vllm("tokenizer", "check", tmp_path, *option)
    assert run.returncode == 2
    assert option[0] in run.stderr.splitlines()[-1]


def test_fix_writes_once(tmp_path):
    reference = damaged_model(tmp_path / "model")
    arguments = ("tokenizer", "fix", tmp_path / "model", "--output", tmp_path / "copy")
    run = vllm(*arguments)
    assert run.returncode == 0
    assert f"--tokenizer {tmp_path}/copy" in run.stdout
    assert_chat_model(AutoTokenizer.from_pretrained(tmp_path / "copy"), reference)

    run = vllm(*arguments)
    assert run.returncode == 1
    assert "not an empty folder" in run.stderr
    assert "Traceback" not in run.stderr
