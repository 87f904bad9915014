"""The patch check, and the catalogue."""

from dataclasses import replace

import pytest

from tools.base.errors import BuildError
from tools.patches import check
from tools.upstream.catalogue import catalogue
from tools.upstream.series import read_series
from tools.upstream.stage import export, stage


@pytest.fixture
def patch_file(fork):
    stage(fork.checkout)
    fork.edit("step_5 = 5\n", "step_5 = 'five'\nextra = 1\n")
    fork.commit("topic/five.patch")
    export(fork.checkout)
    return fork.checkout.patches / "topic/five.patch"


def test_check_reports_the_footprint(fork, patch_file):
    fork.edit("step_30 = 30", "unexported work does not count")
    report = check(fork.checkout)
    assert "files touched: 1 " in report
    assert "added or removed: 3 " in report
    assert "unexported work" in fork.read()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (" step_2 = 2\n", " step_2 = 'moved on'\n", "does not apply without fuzz"),
        ("@@ -3,7 +3,8 @@", "@@ -13,7 +13,8 @@", "differs from its export"),
        ("Test: upstream.toml\n", "Test:   upstream.toml\n", "differs from its export"),
        ("Subject: Change a step\n", "", "lacks a Subject"),
        ("It was wrong.\n", "", "lacks a paragraph that says why"),
        ("Remove-When: never\n", "", "lacks a Remove-When field"),
        ("Test: upstream.toml\n", "Test:\n", "lacks a Test field"),
        ("Test: upstream.toml", "Test: tests/gone.py", "gone.py, which does not exist"),
    ],
)
def test_check_names_the_faulty_patch(fork, patch_file, old, new, complaint):
    text = patch_file.read_text()
    assert old in text
    patch_file.write_text(text.replace(old, new))
    with pytest.raises(BuildError, match=f"patches/topic/five.patch .*{complaint}"):
        check(fork.checkout)


@pytest.mark.parametrize(
    ("listed", "complaint"),
    [
        ("", "five.patch is not in patches/series"),
        ("topic/five.patch\ntopic/gone.patch\n", "cannot read .*gone.patch"),
        ("topic/five.patch\ntopic/five.patch\n", "five.patch twice"),
    ],
)
def test_check_compares_series_with_the_files(fork, patch_file, listed, complaint):
    (fork.checkout.patches / "series").write_text(listed)
    with pytest.raises(BuildError, match=complaint):
        check(fork.checkout)


def test_catalogue_keeps_header_text_in_its_cell(fork, patch_file):
    [patch] = read_series(fork.checkout.patches)
    row = catalogue([replace(patch, subject="a | <b>")]).splitlines()[-1]
    assert (
        " ".join(row.split())
        == r"| topic/five.patch | a \| \<b> | never | upstream.toml |"
    )


def test_export_writes_the_catalogue_and_check_holds_it_to_the_headers(
    fork, patch_file
):
    page = fork.checkout.root / "docs/dev/patch-catalogue.md"
    assert "| vllm/engine.py | topic/five.patch |" in " ".join(page.read_text().split())
    patch_file.write_text(patch_file.read_text().replace("never", "some day"))
    with pytest.raises(BuildError, match=r"patch-catalogue\.md is out of date"):
        check(fork.checkout)
    stage(fork.checkout)
    export(fork.checkout)
    assert "| some day |" in " ".join(page.read_text().split())
    check(fork.checkout)
