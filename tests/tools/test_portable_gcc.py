"""The fetched compiler makes libraries that load on old systems, with no system gcc."""

import ctypes
import subprocess

import pytest

from tools.base import portable_gcc, toolchain
from tools.base.errors import BuildError
from tools.binaries.elf import read_linkage
from tools.binaries.platform_tag import platform_tag

# From gcc 9 on, these need symbols that manylinux_2_28's libstdc++ lacks.
SOURCE = """
#include <sstream>
#include <vector>
extern "C" int digits(int number) {
  std::ostringstream text;
  text << number;
  try { throw std::vector<int>(text.str().size()); }
  catch (const std::vector<int>& caught) { return caught.size(); }
}
"""


def test_a_machine_with_no_compiler_builds_a_portable_library(tmp_path, monkeypatch):
    portable_gcc.install()
    monkeypatch.setenv("PATH", str(tmp_path))
    toolchain.link_missing_programs(tmp_path)
    library = tmp_path / "digits.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    assert platform_tag([library]) == "manylinux_2_28_x86_64"
    assert not read_linkage(library).search_paths
    assert ctypes.CDLL(library).digits(12345) == 5


def test_the_machines_own_programs_are_not_hidden(tmp_path, monkeypatch):
    portable_gcc.install()
    for folder in ("system", "venv"):
        (tmp_path / folder).mkdir()
    (tmp_path / "system/gcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    toolchain.link_missing_programs(tmp_path / "venv")
    linked = [path.name for path in (tmp_path / "venv").iterdir()]
    assert "g++" in linked and "gcc" not in linked


def test_the_machines_compiler_serves_where_none_can_be_fetched(monkeypatch, capsys):
    def offline():
        raise BuildError("conda-forge is out of reach.")

    monkeypatch.setattr(portable_gcc, "install", offline)
    choose = toolchain._portable_compiler.__wrapped__
    assert choose().endswith("/c++")
    assert "may not load on systems older" in capsys.readouterr().err
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BuildError, match="out of reach"):
        choose()
