"""A failed build leaves one file that can be attached to a public report."""

import platform

import pytest

from tools.base.commands import run
from tools.base.errors import BuildError
from tools.base.failure_report import reporting

SCRIPT = """
echo 'a.cu(1): warning: harmless' >&2
echo "a.cu(2): error: no atomicAdd, from $PIP_INDEX_URL with $HF_TOKEN" >&2
exit 1
"""


def test_it_has_versions_the_command_and_the_first_error_but_no_secret(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:swordfish@mirror.invalid/simple")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    script, report = tmp_path / "compile.sh", tmp_path / "report.txt"
    script.write_text(SCRIPT)
    with pytest.raises(BuildError, match=f"attach {report}"), reporting(report):
        run(["sh", script, "https://me:swordfish@host.invalid"], failure="it failed.")
    text = report.read_text()
    for wanted in (platform.python_version(), f"sh {script}", "error: no atomicAdd"):
        assert wanted in text
    for unwanted in ("swordfish", "hf_0123456789", "harmless"):
        assert unwanted not in text


def test_a_report_that_cannot_be_written_hides_no_error(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(BuildError, match=r"cause$"),
        reporting(tmp_path / "file/report"),
    ):
        raise BuildError("the cause")
