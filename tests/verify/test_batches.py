"""`vllm verify` on many models: `--output`, `--resume` and `--jobs`."""

import json
import os
import signal
from multiprocessing.connection import Listener
from unittest import mock

import pytest

from tests.cli.test_jobs import V100S
from tests.support import harness
from tests.verify.recordings import SMALL
from tools.rehearsal import families
from tools.rehearsal.checkpoints import write_checkpoint
from vllm.longtail.cli import jobs

# The engine runs this as it reads the config, and waits there for its exit status.
CODE = """
import os
from multiprocessing.connection import Client

with Client({address!r}) as test:
    test.send(({name!r}, os.environ.get("CUDA_VISIBLE_DEVICES")))
    os._exit(test.recv())
"""


def verify_on_five_cards(*arguments):
    with mock.patch.object(
        jobs, "divide_machine", lambda count: jobs.divide_cards(count, V100S)
    ):
        harness.vllm("verify", *arguments)


@pytest.fixture
def engines(tmp_path):
    """Gives the next engine that starts on one of the three models in `tmp_path`."""
    with Listener(family="AF_UNIX") as listener:
        listener._listener._socket.settimeout(600)
        for name in "abc":
            (folder := tmp_path / "models" / name).mkdir(parents=True)
            config = {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}
            (folder / "config.json").write_text(json.dumps(config))
            code = CODE.format(address=listener.address, name=name)
            (folder / "own.py").write_text(code)

        def next_engine():
            connection = listener.accept()
            return *connection.recv(), connection

        yield next_engine


def results(output):
    """Each model, and the exit status that its engine was given."""
    lines = map(json.loads, output.read_text().splitlines())
    return [(line["model"][-1], line["reason"].split()[-1]) for line in lines]


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.exhaustive)],
)
def test_jobs_run_at_once_and_a_stopped_batch_goes_on(
    warm_cpu, engines, tmp_path, number
):
    output = tmp_path / "results.jsonl"
    arguments = (tmp_path / "models", "--output", output, "--trust-remote-code")
    with warm_cpu.fork() as fork:
        fork.start(verify_on_five_cards, *arguments, "--jobs=2")
        a, b = sorted([engines(), engines()])
        assert (a[:2], b[:2]) == (("a", "0,1"), ("b", "2,3"))
        b[2].send(7)
        c = engines()
        assert c[:2] == ("c", "2,3")
        os.kill(fork.pid, number)
        for _, _, connection in (a, c):
            assert connection.poll(60), "an engine has outlived the command"
    assert results(output) == [("b", "7")]

    with warm_cpu.fork() as fork:
        fork.start(verify_on_five_cards, *arguments, "--jobs=2", "--resume")
        for _, _, connection in (engines(), engines()):
            connection.send(8)
        assert fork.wait() == 1
        assert "0 pass, 0 mismatch, 3 error" in fork.log
    assert sorted(results(output)) == [("a", "8"), ("b", "7"), ("c", "8")]

    done = warm_cpu.command(harness.vllm, "verify", *arguments, "--resume", "--json")
    report = json.loads(done.stdout)
    assert [entry["model"][-1] for entry in report["models"]] == list("abc")
    assert report["models"][0].keys() == {
        *("model", "status", "stage", "reason", "dtype", "tolerance"),
        *("differences", "notes", "log"),
    }


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("-tp=3", "need 3 cards for each model"), ("--device-ids=0", "--device-ids")],
)
def test_flags_that_leave_a_share_are_refused(warm_cpu, tmp_path, flag, cause):
    done = warm_cpu.command(verify_on_five_cards, tmp_path, "--jobs=2", flag)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.exhaustive
def test_two_real_engines_pass_side_by_side(warm_cpu, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("each job needs a core")
    for name in "ab":
        write_checkpoint(families.QWEN3, tmp_path / name)
    flags = (*SMALL, "--max-model-len=96", "--jobs=2", "--output", tmp_path / "out")
    done = warm_cpu.command(harness.vllm, "verify", tmp_path, *flags)
    assert done.stdout.endswith("2 pass, 0 mismatch, 0 error, 0 unverified\n")
    again = warm_cpu.command(harness.vllm, "verify", tmp_path, *flags, "--resume")
    assert again.returncode == 0 and "Verifying" not in again.stderr
    assert sorted(again.stdout.splitlines()) == sorted(done.stdout.splitlines())
