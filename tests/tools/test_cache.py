import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tools.base.cache import cache_dir, create_once
from tools.base.checkout import Checkout
from tools.base.errors import BuildError

KILLED_HALFWAY = """
import os, sys
from pathlib import Path
from tools.base.cache import create_once

def create(partial):
    partial.mkdir()
    (partial / "half").touch()
    os._exit(9)

create_once(Path(sys.argv[1]), create)
"""


def test_killed_creation_leaves_no_entry_and_no_lock(tmp_path):
    entry = tmp_path / "entry"
    command = [sys.executable, "-c", KILLED_HALFWAY, entry]
    assert subprocess.run(command, cwd=Checkout().root).returncode == 9
    assert not entry.exists()
    create_once(entry, lambda partial: partial.mkdir())
    assert list(entry.iterdir()) == []


def test_concurrent_builds_create_an_entry_once(tmp_path):
    creations = []

    def create(partial):
        creations.append(partial)
        partial.write_text("first half")
        time.sleep(0.1)
        partial.write_text("whole")

    def read(_):
        return create_once(tmp_path / "entry", create).read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == ["whole"] * 4
    assert len(creations) == 1


def test_unusable_cache_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    with pytest.raises(BuildError, match="Set XDG_CACHE_HOME"):
        cache_dir()
