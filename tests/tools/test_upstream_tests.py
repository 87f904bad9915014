"""`python -m tools.upstream_tests`: its table, and what it counts against us."""

import pytest

from tools.base.checkout import Checkout
from tools.upstream import series
from tools.upstream_tests import Table, compare

CASES = """
import os, socket, pytest
from subject import IS_PATCHED

def test_sound(): pass
def test_needs_a_card(): assert False
def test_skipped(): pytest.skip()
def test_only_loopback(): assert [n for _, n in socket.if_nameindex()] == ["lo"]
"""
BROKEN = "def test_broken(): assert not IS_PATCHED\n"


def test_every_patched_file_has_tests_or_a_reason():
    table = Table.read()
    patches = series.read_series(Checkout().patches)
    patched = {file for patch in patches for file in patch.files}
    assert sorted([*table.tests, *table.untested]) == sorted(patched)
    assert all(table.tests.values()) and all(table.untested.values())


def test_the_listed_tests_are_upstreams():
    staged = Checkout().staged
    assert [
        file for file in Table.read().test_files if not (staged / file).exists()
    ] == []


def compared(folder, cases):
    trees = folder / "patched", folder / "unpatched"
    for tree in trees:
        tree.mkdir()
        (tree / "subject.py").write_text(f"IS_PATCHED = {tree.name == 'patched'}")
        (tree / "test_it.py").write_text(cases)
    return compare("test_it.py", *trees, folder / "logs")


@pytest.mark.exhaustive  # like the command itself, these need user namespaces
class TestComparison:
    def test_a_failure_of_upstreams_own_is_not_ours(self, tmp_path):
        comparison = compared(tmp_path, CASES)
        assert comparison.faults == []
        assert str(comparison) == "2 passed, 0 broken, 1 fail unpatched too"

    def test_a_test_that_we_broke_is_named(self, tmp_path):
        (fault,) = compared(tmp_path, CASES + BROKEN).faults
        assert fault.endswith("test_it::test_broken")

    @pytest.mark.parametrize("end", ["import absent", "os._exit(1)"])
    def test_a_file_that_only_we_cannot_run(self, tmp_path, end):
        comparison = compared(tmp_path, f"{CASES}if IS_PATCHED: {end}\n")
        assert "test_it::test_sound" in comparison.broken

    def test_a_file_in_which_nothing_passes(self, tmp_path):
        (fault,) = compared(tmp_path, "import absent").faults
        assert "checks nothing" in fault
