"""The build links a fetched compiler beside Python. The engine must find it there."""

import subprocess
import sys

import pytest

_WHICH = (
    "import shutil, sys; sys.executable = sys.argv[1]; "
    "from vllm.platforms import current_platform; print(shutil.which('gcc'))"
)


@pytest.mark.parametrize("owner", ["venv", "machine"])
def test_the_fetched_compiler_is_the_last_resort(tmp_path, owner):
    for folder in {"venv", owner}:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "gcc").touch(0o755)
    found = subprocess.check_output(
        [sys.executable, "-c", _WHICH, tmp_path / "venv/python"],
        env={"PATH": str(tmp_path / "machine")},
        cwd=tmp_path,
        text=True,
    )
    assert found.splitlines()[-1] == str(tmp_path / owner / "gcc")
