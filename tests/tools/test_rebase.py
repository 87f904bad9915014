"""Moving to a new release of a miniature upstream, served by an index on loopback."""

import hashlib
import io
import subprocess
import tarfile
from functools import partial

import pytest

from tests.tools.conftest import UPSTREAM_FILES
from tools.base.checkout import Archive, Pin
from tools.base.errors import BuildError
from tools.base.git import Git
from tools.packaging import rebase_findings
from tools.patches import check
from tools.upstream import rebase as rebasing
from tools.upstream.fetch import fetch_wheel
from tools.upstream.series import listed_names
from tools.upstream.stage import export, stage

SDIST, WHEEL = "vllm-1.3.0.tar.gz", "vllm-1.3.0-cp38-abi3-manylinux_2_28_x86_64.whl"
ENGINE = UPSTREAM_FILES["vllm/engine.py"]
CLASHING = ENGINE.replace("step_5 = 5", "step_5 = 55").replace("_30 = 30", "_30 = 33")
PATCHES = ["a/five.patch", "b/twenty.patch", "c/thirty.patch"]

rebase = partial(rebasing.rebase, checks=rebase_findings.RELEASE_CHECKS)
try_rebase = partial(rebasing.try_rebase, checks=rebase_findings.RELEASE_CHECKS)


@pytest.fixture
def checkout(fork, monkeypatch):
    """Three patches, and a pin with a wheel and a comment."""
    monkeypatch.setattr(rebase_findings, "LANGUAGES", {})
    monkeypatch.setattr(rebase_findings, "RECIPES", {})
    with (fork.checkout.root / "upstream.toml").open("a") as pin:
        pin.write('[wheel]\nfilename = "old.whl"  # a remark\nsha256 = "0"\n')
    stage(fork.checkout)
    for name, step in zip(PATCHES, (5, 20, 30), strict=True):
        fork.edit(f"step_{step} = {step}\n", f"step_{step} = 'ours'\n")
        fork.commit(name)
    export(fork.checkout)
    monkeypatch.delenv("LONGTAIL_UPSTREAM_ARCHIVE")
    return fork.checkout


@pytest.fixture
def release(index, monkeypatch):
    # Asking pip for them takes longer than the rest of a test.
    monkeypatch.setattr(
        "tools.base.index.pip_settings", lambda: {"index-url": index.url}
    )

    def publish(changes):
        """Release 1.3.0. A file whose text is None is removed."""
        stream = io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w:gz") as archive:
            for name, text in (UPSTREAM_FILES | changes).items():
                if text is not None:
                    member = tarfile.TarInfo(f"vllm-1.3.0/{name}")
                    member.size = len(text)
                    archive.addfile(member, io.BytesIO(text.encode()))
        other_machine = WHEEL.replace("x86_64", "aarch64")
        index.files |= {SDIST: stream.getvalue(), WHEEL: b"x86", other_machine: b"arm"}

    return publish


@pytest.fixture
def conflicted(checkout, release):
    """The rebase's repository, stopped at the first of two conflicts."""
    release({"vllm/engine.py": CLASHING})
    with pytest.raises(BuildError, match=r"stopped at\na/five.patch\n  vllm/engine.py"):
        rebase(checkout, "1.3.0")
    return checkout.build / "rebase-1.3.0"


def tracked(checkout):
    paths = (p for p in checkout.root.rglob("*") if checkout.build not in p.parents)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def resolve(tree, text):
    (tree / "vllm/engine.py").write_text(text)
    Git(tree)("add", "vllm/engine.py")


def section(report, heading):
    [found] = [part for part in report.split("\n\n") if part.startswith(heading)]
    return [line.strip() for line in found.splitlines()[1:]]


def test_clean_move_rewrites_pin_and_patches(fork, checkout, release, index):
    release({"vllm/engine.py": f"import new\n{ENGINE}"})
    assert "Conflicts: none" in rebase(checkout, "v1.3.0")

    sdist, wheel = (
        Archive(name, hashlib.sha256(index.files[name]).hexdigest())
        for name in (SDIST, WHEEL)
    )
    assert checkout.pin == Pin("1.3.0", 1, sdist, wheel)
    assert "# a remark" in (checkout.root / "upstream.toml").read_text()
    assert check(checkout).startswith("Patches: 3.")
    stage(checkout)
    assert fork.read().startswith("import new")
    assert fork.read().count("'ours'") == 3
    assert fetch_wheel(checkout.pin).read_bytes() == b"x86"
    assert index.downloads == [SDIST, WHEEL]
    assert not (checkout.build / "rebase-1.3.0").exists()


def test_patch_that_upstream_took_is_dropped(checkout, release):
    release({"vllm/engine.py": ENGINE.replace("_20 = 20", "_20 = 'ours'")})
    report = rebase(checkout, "1.3.0")
    assert section(report, "No longer needed") == ["b/twenty.patch"]
    assert listed_names(checkout.patches) == ["a/five.patch", "c/thirty.patch"]
    assert check(checkout).startswith("Patches: 2.")


def test_patches_follow_a_renamed_file(fork, checkout, release):
    release({"vllm/engine.py": None, "vllm/core/engine.py": ENGINE})
    rebase(checkout, "1.3.0")
    stage(checkout)
    assert fork.read("vllm/core/engine.py").count("'ours'") == 3


def test_dry_run_lists_every_conflict_and_changes_nothing(checkout, release, index):
    release({"vllm/engine.py": CLASHING})
    before, folders = tracked(checkout), set(checkout.build.iterdir())
    details = ["vllm/engine.py", "Remove-When: never"]
    conflicts = section(try_rebase(checkout, "1.3.0"), "Conflicts")
    assert conflicts == ["a/five.patch", *details, "c/thirty.patch", *details]
    assert (tracked(checkout), set(checkout.build.iterdir())) == (before, folders)
    assert index.downloads == [SDIST]


def test_removed_file_is_called_so(checkout, release):
    release({"vllm/engine.py": None})
    conflicts = section(try_rebase(checkout, "1.3.0"), "Conflicts")
    assert conflicts[:2] == ["a/five.patch", "vllm/engine.py (upstream removed it)"]


def test_conflicts_are_resolved_or_skipped_in_turn(fork, checkout, conflicted):
    before = tracked(checkout)
    with pytest.raises(BuildError, match=r"stopped at\na/five"):
        rebase(checkout, "1.3.0")
    resolve(conflicted, CLASHING.replace("= 55", "= 'merged'"))
    with pytest.raises(BuildError, match=r"stopped at\nc/thirty"):
        rebase(checkout, "1.3.0")
    assert tracked(checkout) == before
    assert checkout.pin.version == "1.2.3"
    Git(conflicted)("rebase", "--skip")

    assert "Dropped: c/thirty.patch." in rebase(checkout, "1.3.0")
    assert check(checkout).startswith("Patches: 2.")
    stage(checkout)
    expected = CLASHING.replace("= 55", "= 'merged'").replace("= 20", "= 'ours'")
    assert fork.read() == expected
    assert conflicted.exists()


def test_aborted_rebase_starts_again(checkout, conflicted):
    Git(conflicted)("rebase", "--abort")
    with pytest.raises(BuildError, match=r"stopped at\na/five"):
        rebase(checkout, "1.3.0")


def test_conflict_markers_are_not_exported(checkout, conflicted):
    before = tracked(checkout)
    Git(conflicted)("add", "--all")
    with pytest.raises(BuildError, match=r"stopped at\nc/thirty"):
        rebase(checkout, "1.3.0")
    Git(conflicted)("rebase", "--skip")
    with pytest.raises(BuildError, match=r"a/five\.patch holds conflict markers"):
        rebase(checkout, "1.3.0")
    assert tracked(checkout) == before


def test_patches_that_changed_meanwhile_are_not_overwritten(checkout, conflicted):
    resolve(conflicted, "precious")
    (checkout.patches / "series").write_text("a/five.patch\n")
    before = tracked(checkout)
    with pytest.raises(BuildError, match="patches/ has changed since"):
        rebase(checkout, "1.3.0")
    assert tracked(checkout) == before
    assert (conflicted / "vllm/engine.py").read_text() == "precious"


def test_unexported_work_is_not_left_behind(fork, checkout, release):
    release({})
    fork.edit("step_9 = 9", "precious")
    with pytest.raises(BuildError, match="would be left behind"):
        rebase(checkout, "1.3.0")


def test_missing_wheel_changes_nothing_until_it_is_there(checkout, release, index):
    release({})
    before, wheel = tracked(checkout), index.files.pop(WHEEL)
    with pytest.raises(BuildError, match=r"cannot download the x86-64 wheel"):
        rebase(checkout, "1.3.0")
    assert tracked(checkout) == before
    index.files[WHEEL] = wheel
    assert "now pins 1.3.0" in rebase(checkout, "1.3.0")


@pytest.mark.parametrize(
    ("version", "complaint"),
    [
        ("../latest", "is not a version"),
        ("1.2.3", "already pins"),
        ("9.9", "cannot download the source archive of vLLM 9.9"),
    ],
)
def test_wrong_version_changes_nothing(checkout, release, version, complaint):
    release({})
    before = tracked(checkout)
    with pytest.raises(BuildError, match=complaint):
        rebase(checkout, version)
    assert tracked(checkout) == before
    assert not [path for path in checkout.build.glob("rebase-*") if path.is_dir()]


def test_report_names_imports_that_broke_and_a_new_torch(checkout, release):
    checkout.overlay.mkdir(parents=True)
    (checkout.overlay / "ours.py").write_text(
        "import vllm._C, vllm._version\nfrom vllm import engine, longtail\n"
        "def late():\n    from vllm.engine import step_1, step_12\n"
    )
    release(
        {
            "vllm/engine.py": ENGINE.replace("step_12 =", "renamed ="),
            "vllm/_version.py": None,
            "requirements/cuda.txt": "torch==9.0\n",
        }
    )
    report = try_rebase(checkout, "1.3.0")
    assert section(report, "Imports") == [
        "vllm._version, in vllm/longtail/ours.py",
        "vllm.engine.step_12, in vllm/longtail/ours.py",
    ]
    assert "became torch==9.0" in section(report, "Requirements")[0]


def test_report_names_packages_that_we_import_and_upstream_dropped(checkout, release):
    folder = checkout.staged / "requirements"
    folder.mkdir()
    (folder / "common.txt").write_text("orjson\nPyYAML>=6\nregex\nlark\nunused\n")
    checkout.overlay.mkdir(parents=True)
    (checkout.overlay / "ours.py").write_text(
        "import json, regex, lark\nfrom yaml.loader import Loader\n"
        "def late():\n    import orjson\n"
    )
    release({"requirements/common.txt": "regex\n", "requirements/cuda.txt": "lark\n"})
    assert section(try_rebase(checkout, "1.3.0"), "Packages") == [
        f"{name}, in vllm/longtail/ours.py" for name in ("lark", "orjson", "pyyaml")
    ]


def test_a_release_whose_torch_has_no_volta_build_stops_the_move(checkout, release):
    release({"requirements/cuda.txt": "torch==2.15.0\n"})
    before = tracked(checkout)
    for _ in range(2):
        with pytest.raises(BuildError, match="last torch with a Volta build"):
            rebase(checkout, "1.3.0")
    assert tracked(checkout) == before
    assert not (checkout.build / "rebase-1.3.0").exists()


@pytest.mark.slow
def test_findings_on_the_real_release_with_planted_news(tmp_path):
    real = rebase_findings.Checkout()
    for entry in real.staged.iterdir():
        if entry.name in ("csrc", "requirements"):
            subprocess.run(["cp", "-r", entry, tmp_path], check=True)
        else:
            (tmp_path / entry.name).symlink_to(entry)
    (tmp_path / "csrc/planted_kernel.cu").touch()
    with (tmp_path / "requirements/cuda.txt").open("a") as requirements:
        requirements.write("\nplanted-package\ntorchvision==9.1\n")

    found = rebase_findings.findings(real, tmp_path)
    *kernels, required, packages, imports = found.values()

    assert len(kernels) == 2
    for _heading, line in kernels:
        assert "csrc/planted_kernel.cu is neither built nor excluded" in line
    assert any("torchvision==9.1, but sm70 takes" in line for line in required)
    assert any("now requires planted-package" in line for line in required)
    assert all("planted-package" in line or "==9.1" in line for line in required)
    assert packages == imports == []
