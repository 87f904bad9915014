"""The staged tree follows patches/, and never loses a maintainer's work."""

import shutil

import pytest

from tools.base.errors import BuildError
from tools.base.git import Git
from tools.upstream import stage as staging
from tools.upstream.stage import export, has_unexported_work, stage


@pytest.fixture
def checkout(fork):
    """Staged, with two exported patches."""
    stage(fork.checkout)
    fork.edit("step_5 = 5", "step_5 = 'five'")
    fork.commit("a/five.patch")
    fork.edit("two\r", "2\r", "vllm/windows.txt")
    (fork.checkout.staged / "vllm/added.py").write_text("no final newline")
    fork.commit("b/two.patch")
    export(fork.checkout)
    return fork.checkout


def drop_last_patch(checkout):
    (checkout.patches / "series").write_text("a/five.patch\n")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def uncommitted_edit(fork):
    fork.edit("step_30 = 30", "precious")


def untracked_file(fork):
    (fork.checkout.staged / "vllm/new.py").write_text("precious")


def unexported_commit(fork):
    uncommitted_edit(fork)
    fork.commit()


def test_fresh_stage_has_one_commit_per_patch(fork, checkout):
    exported_tree = fork.git("rev-parse", "HEAD^{tree}")
    shutil.rmtree(checkout.build)
    stage(checkout)
    assert fork.git("rev-parse", "HEAD^{tree}") == exported_tree
    assert fork.read("vllm/windows.txt") == "one\r\n2\r\n"
    names = fork.git("log", "--format=%(trailers:key=Patch,valueonly)", "upstream..")
    assert names.split() == ["b/two.patch", "a/five.patch"]


def test_restaging_rewrites_only_files_that_change(fork, checkout):
    engine = checkout.staged / "vllm/engine.py"
    before = engine.stat().st_mtime_ns
    drop_last_patch(checkout)
    stage(checkout)
    assert not (checkout.staged / "vllm/added.py").exists()
    assert engine.stat().st_mtime_ns == before


@pytest.mark.parametrize("work", [uncommitted_edit, untracked_file, unexported_commit])
def test_unexported_work_is_never_lost(fork, checkout, work):
    work(fork)
    before = snapshot(checkout.staged / "vllm")
    stage(checkout)
    drop_last_patch(checkout)
    for command in (stage, export):
        with pytest.raises(BuildError, match="apply --force"):
            command(checkout)
    assert snapshot(checkout.staged / "vllm") == before

    stage(checkout, force=True)
    assert not has_unexported_work(checkout.staged)
    saved = fork.git("branch", "--list", "saved/*").strip()
    assert "precious" in fork.git("grep", "precious", saved)


def test_new_pin_moves_the_old_tree_aside(fork, checkout):
    untracked_file(fork)
    (checkout.patches / "series").write_text("")
    fork.release({"vllm/engine.py": "newer\n"})
    stage(checkout)
    assert fork.read() == "newer\n"
    [kept] = checkout.build.glob("upstream-previous-*/vllm/new.py")
    assert kept.read_text() == "precious"


def test_interrupted_update_is_finished_by_the_next_run(fork, checkout, monkeypatch):
    class Interrupted(Git):
        def raw(self, *arguments, stdin=""):
            if arguments[0] == "checkout":
                fork.edit("2\r", "", "vllm/windows.txt")
                (checkout.staged / ".git/index.lock").touch()
                raise KeyboardInterrupt
            return super().raw(*arguments, stdin=stdin)

    drop_last_patch(checkout)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging, "Git", Interrupted)
        stage(checkout)
    stage(checkout)
    assert fork.read("vllm/windows.txt") == "one\r\ntwo\r\n"
    assert not has_unexported_work(checkout.staged)


def test_patch_that_does_not_apply_changes_nothing(fork, checkout):
    path = checkout.patches / "a/five.patch"
    path.write_text(path.read_text().replace("-step_5 = 5", "-step_5 = 6"))
    before = snapshot(checkout.staged / "vllm")
    with pytest.raises(BuildError, match=r"a/five\.patch does not apply"):
        stage(checkout)
    assert snapshot(checkout.staged / "vllm") == before


def test_export_ignores_the_users_git_settings(fork, checkout, tmp_path, monkeypatch):
    before = snapshot(checkout.patches)
    settings = (
        "[diff]\nnoprefix = true\ncontext = 9\nalgorithm = patience\n"
        "[core]\nautocrlf = true\n[color]\nui = always\n[commit]\ngpgsign = true\n"
    )
    (tmp_path / "gitconfig").write_text(settings)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_DIFF_OPTS", "--unified=1")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
    shutil.rmtree(checkout.build)
    stage(checkout)
    with (checkout.staged / ".git/config").open("a") as config:
        config.write(settings)
    export(checkout)
    assert snapshot(checkout.patches) == before


def test_export_deletes_a_dropped_patch_but_no_other_file(fork, checkout):
    (checkout.patches / "b/draft.patch").write_text("draft")
    fork.git("reset", "--hard", "HEAD~")
    export(checkout)
    assert [path.name for path in (checkout.patches / "b").iterdir()] == ["draft.patch"]
    assert (checkout.patches / "series").read_text() == "a/five.patch\n"


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        (None, "uncommitted changes"),
        ("", "lacks a Patch field"),
        ("../outside.patch", "topic/name.patch"),
        ("a/five.patch", "twice"),
        ("b/draft.patch", "would overwrite"),
    ],
)
def test_refused_export_writes_nothing(fork, checkout, name, complaint):
    (checkout.patches / "b/draft.patch").write_text("draft")
    uncommitted_edit(fork)
    if name is not None:
        fork.commit(name)
    before = snapshot(checkout.patches)
    with pytest.raises(BuildError, match=complaint):
        export(checkout)
    assert snapshot(checkout.patches) == before
