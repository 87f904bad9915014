"""A second build repeats what is stale, and nothing else."""

import subprocess

import pytest

from tools.base.errors import BuildError
from tools.base.pip import pip_install
from tools.base.toolchain import cxx_compiler
from tools.packaging.compile import CMakeProject

PROJECT = """
cmake_minimum_required(VERSION 3.26)
project(answer LANGUAGES CXX)
if(EXISTS ${CMAKE_SOURCE_DIR}/interrupt)
  message(FATAL_ERROR interrupted)
endif()
add_executable(answer answer.cpp)
target_compile_definitions(answer PRIVATE BASE=${BASE})
"""


@pytest.mark.slow
def test_compile_follows_sources_and_settings(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    source, program = tmp_path / "answer.cpp", tmp_path / "out" / "answer"
    source.write_text("int main() { return BASE + 1; }")

    def answer(base):
        CMakeProject(
            tmp_path, program.parent, cxx_compiler(), [f"-DBASE={base}"]
        ).build()
        return subprocess.run(program).returncode

    assert answer(10) == 11
    linked_at = program.stat().st_mtime_ns
    assert answer(10) == 11
    assert program.stat().st_mtime_ns == linked_at

    source.write_text("int main() { return BASE + 2; }")
    assert answer(10) == 12

    (tmp_path / "interrupt").touch()
    with pytest.raises(BuildError, match="could not configure"):
        answer(20)
    (tmp_path / "interrupt").unlink()
    assert answer(20) == 22


def test_pip_runs_only_when_something_changed_or_failed(tmp_path):
    package = tmp_path / "lib/python3.11/site-packages/torch-2.14.1.dist-info"
    package.mkdir(parents=True)
    calls, python = tmp_path / "calls", tmp_path / "bin/python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\necho "$4" >> "{calls}"\n[ "$4" != broken ]\n')
    python.chmod(0o755)

    def runs_pip(argument):
        calls.write_text("")
        pip_install(tmp_path, "things", [argument])
        return calls.read_text() == f"{argument}\n"

    assert [runs_pip(name) for name in ("a", "a", "b", "b")] == [True, False] * 2
    package.rmdir()
    assert runs_pip("b")
    with pytest.raises(BuildError, match="could not install things"):
        runs_pip("broken")
    assert runs_pip("b")
