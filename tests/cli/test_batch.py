"""`--output` and `--resume` lose no result and repeat none."""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import signal

import huggingface_hub
import pytest

from tests.checkpoint import hub
from vllm.longtail.cli.batch import open_batch
from vllm.longtail.common.isolation import TIMED_OUT

NAMES = ["a", "b", "模型"]
FORK = multiprocessing.get_context("fork")


class Farm:
    """Three models, and a command whose only work is to note which it was given."""

    def __init__(self, root):
        self.output = root / "results.jsonl"
        for name in NAMES:
            (root / name).mkdir()
            (root / name / "config.json").write_text("{}")

    def open(self, *flags, models=NAMES, command="verify", settings=None, **options):
        given = {"output": self.output, "resume": True, "timeout": 60} | options
        args = argparse.Namespace(**given)
        return open_batch(args, command, models, flags, settings or {})

    def run(self, *flags, reason="agrees", after_each=None, **options):
        with self.open(*flags, **options) as batch:
            for model in batch.pending:
                batch.add({"model": model, "status": "pass", "reason": reason})
                if after_each:
                    after_each(model)
        self.entries = batch.entries()
        return batch.pending

    def lines(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def models(self):
        return [line["model"] for line in self.lines()]


@pytest.fixture
def farm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Farm(tmp_path)


@pytest.fixture
def refusal(farm, capsys):
    def run(**options):
        before = farm.output.read_bytes() if farm.output.is_file() else None
        with pytest.raises(SystemExit) as stop:
            farm.run(**options)
        assert stop.value.code == 2
        assert before is None or farm.output.read_bytes() == before
        return capsys.readouterr().err

    return run


def in_a_process(function):
    process = FORK.Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def test_each_line_is_a_whole_versioned_result(farm, tmp_path):
    assert farm.run(resume=False) == NAMES
    first = farm.lines()[0]
    assert first.pop("fingerprint")
    assert first == {
        "version": 1,
        "command": "verify",
        "source": str(tmp_path / "a"),
        "model": "a",
        "status": "pass",
        "reason": "agrees",
    }
    entries, written = farm.entries, farm.output.read_bytes()
    assert farm.run() == []
    assert (farm.entries, farm.output.read_bytes()) == (entries, written)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_goes_on_after_a_signal(farm, number):
    def stop(model):
        if model == "b":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(number)

    assert in_a_process(lambda: farm.run(after_each=stop)) != 0
    assert farm.run() == NAMES[2:]
    assert farm.models() == [entry["model"] for entry in farm.entries] == NAMES


@pytest.mark.parametrize("padding", [b"", b"\0" * 9])
def test_a_file_that_is_cut_anywhere_keeps_its_whole_lines(farm, padding):
    farm.run()
    whole = farm.output.read_bytes()
    ends = [n for n, byte in enumerate(whole) if byte == ord("\n")]
    for size in {0, 1, 12, 13, *(end + step for end in ends for step in (-1, 1, 2))}:
        farm.output.write_bytes(whole[:size] + padding)
        assert farm.run() == NAMES[sum(end < size for end in ends) :]
        assert farm.output.read_bytes() == whole


def test_a_full_disk_stops_it_and_costs_nothing(farm, capfd):
    farm.run(models=NAMES[:1])
    room = farm.output.stat().st_size * 5 // 2

    def run_out_of_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        farm.run()

    assert in_a_process(run_out_of_room) == 2
    assert "Make room, and go on with --resume" in capfd.readouterr().err
    assert farm.models() == NAMES[:2]
    assert farm.run() == NAMES[2:]


def test_only_a_changed_model_is_done_again_and_it_stands_once(farm, tmp_path):
    farm.run()
    farm.output.chmod(0o664)
    (tmp_path / "a/checkpoint-500").mkdir()
    for name in ("checkpoint-500/config.json", ".lock", "train.log"):
        (tmp_path / "a" / name).touch()
    os.utime(tmp_path / "b/config.json", ns=(1, 1))
    assert farm.run(reason="new") == ["b"]
    assert [line["reason"] for line in farm.lines()] == ["agrees", "new", "agrees"]
    assert farm.output.stat().st_mode & 0o777 == 0o664
    (tmp_path / "a/1_Pooling").mkdir()
    (tmp_path / "a/1_Pooling/config.json").touch()
    assert farm.run() == ["a"]


def test_results_of_models_that_are_not_named_stay(farm):
    farm.run()
    assert farm.run("--dtype=half", models=["b"]) == ["b"]
    assert farm.models() == NAMES


def test_an_adapter_follows_its_base(farm, tmp_path):
    config = {"base_model_name_or_path": str(tmp_path / "b")}
    (tmp_path / "a/adapter_config.json").write_text(json.dumps(config))
    farm.run()
    (tmp_path / "b/model.safetensors").touch()
    assert farm.run() == ["a", "b"]


def test_flags_count_by_their_meaning(farm, tmp_path, monkeypatch):
    template, downloads = tmp_path / "chat.jinja", tmp_path / "downloads"
    template.write_text("old")
    downloads.mkdir()
    rest = ("--chat-template=chat.jinja", "--download-dir=downloads")
    farm.run("--max-model-len", "64", "--dtype", "half", *rest)
    (downloads / "weights").touch()
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
    flags = (*rest, "--dtype=half", "--max_model_len=64")
    assert farm.run(*flags, timeout=5) == []
    template.write_text("newer")
    assert farm.run(*flags) == NAMES
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    assert farm.run(*flags) == NAMES
    assert farm.run(*flags, settings={"tolerance": 1}) == NAMES
    assert farm.run(*flags[:-1], "--max-model-len=65") == NAMES
    assert farm.models() == NAMES


def test_a_path_may_be_typed_in_another_way(farm, tmp_path):
    farm.output = tmp_path / "a/results"
    farm.run()
    absolute = [str(tmp_path / name) for name in NAMES]
    assert farm.run(models=absolute) == []
    assert [entry["model"] for entry in farm.entries] == absolute


def test_a_timeout_stands_until_the_limit_changes(farm):
    farm.run(reason=f"took more than 60 s, {TIMED_OUT}")
    assert farm.run(timeout=60.0) == []
    assert farm.run(timeout=600) == NAMES


@pytest.mark.parametrize(
    "reason",
    [
        "OSError: [Errno 28] No space left on device",
        "ValueError: Free memory on device cuda:0 (1.2/31.7 GiB) on startup is less",
    ],
)
def test_a_fault_of_the_machine_is_never_kept(farm, reason):
    farm.run(reason=reason)
    assert farm.run() == NAMES
    assert farm.models() == NAMES


def test_a_hub_name_follows_its_commit(farm, tmp_path, monkeypatch):
    shutil.copytree(tmp_path / "a", tmp_path / "hub/owner/name")
    with hub.serve_hub(tmp_path / "hub") as address:
        api = huggingface_hub.HfApi(address, token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        farm.run(models=["owner/name"])
        assert farm.run(models=["owner/name"]) == []
        monkeypatch.setattr(hub, "COMMIT", "b" * 40)
        assert farm.run(models=["owner/name"]) == ["owner/name"]


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")]
)
def test_a_line_may_be_deleted_in_an_editor(farm, encoding, end):
    farm.run()
    first, _, last = farm.output.read_text().splitlines()
    farm.output.write_bytes(f"{first}{end}{end}{last}".encode(encoding))
    assert farm.run() == ["b"]
    assert farm.models() == ["a", "模型", "b"]


@pytest.mark.parametrize("edited", [False, True])
def test_a_second_run_is_refused_while_the_first_lasts(farm, capfd, edited):
    farm.run(models=["a"])
    farm.output.write_bytes(b"\n" * edited + farm.output.read_bytes())
    with farm.open():
        assert in_a_process(farm.run) == 2
    assert "another run is writing to" in capfd.readouterr().err
    assert in_a_process(farm.run) == 0
    assert farm.models() == NAMES


def test_an_existing_file_needs_resume(farm, refusal):
    farm.run()
    assert "exists. Pass --resume" in refusal(resume=False)
    assert "is from `vllm verify`" in refusal(command="check")
    assert "--resume needs" in refusal(output=None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "line 1 of"),
        (b'{\n  "version": 1,\n  "models": []\n}\n', "is not a result of"),
        (b'{"version": 1, "models": []}', "is not a result of"),
        (b'\n{"version": 2}\n', "format version 2"),
        (b'{"version": 1, "comm\n', "delete that line"),
        (b"PK\x03\x04\xff", "not UTF-8"),
    ],
)
def test_another_file_is_left_alone(farm, refusal, content, cause):
    farm.output.write_bytes(content)
    assert cause in refusal()


def test_a_place_that_cannot_be_written_is_named(refusal, tmp_path):
    assert "not a regular file" in refusal(output=tmp_path)
    assert "absent/results: No such file" in refusal(output=tmp_path / "absent/results")
