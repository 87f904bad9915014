import subprocess
import sys

import pytest

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.gpu_check import Step, plan, write_report


def python(code):
    return [sys.executable, "-c", code]


def test_a_failed_step_fails_the_check_and_the_rest_still_run(tmp_path):
    steps = [
        Step("First", python("print('## not a heading'); exit(3)")),
        Step("Second", python("print('fine')")),
        Step("Third", python("exit(1)"), skipped_because="no engine"),
    ]
    assert not write_report(tmp_path / "report.md", {"card": "V100"}, steps)
    lines = (tmp_path / "report.md").read_text().splitlines()
    assert [line for line in lines if line.startswith("#")] == [
        "# GPU check (format 1)",
        "## First: FAILED",
        "## Second: passed",
        "## Third: skipped",
    ]
    assert {"    card: V100", "    ## not a heading", "    fine"} <= set(lines)
    assert write_report(tmp_path / "other.md", {}, steps[1:])


def test_an_earlier_report_is_kept(tmp_path):
    (tmp_path / "report.md").write_text("earlier")
    with pytest.raises(BuildError, match="Choose another --report"):
        write_report(tmp_path / "report.md", {}, [])
    assert (tmp_path / "report.md").read_text() == "earlier"


def test_only_the_engine_steps_need_an_engine(tmp_path):
    steps = plan(tmp_path, "model", has_engine=False)
    assert [bool(step.skipped_because) for step in steps] == [False] * 2 + [True] * 3


def test_on_hip_both_kinds_of_attention_are_named(tmp_path):
    steps = plan(tmp_path, "model", has_engine=True, on_hip=True)
    assert [step.command[-1] for step in steps[-2:]] == [
        "--attention-backend=GCN",
        "--attention-backend=TRITON_ATTN",
    ]


def test_with_no_card_it_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "tools.gpu_check"]
    result = subprocess.run(
        command, cwd=Checkout().root, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "sees no NVIDIA card" in result.stderr
    assert "Traceback" not in result.stderr
