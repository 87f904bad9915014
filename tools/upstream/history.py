"""Turn patches into commits on top of upstream, and commits back into patches."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools.base.errors import BuildError
from tools.base.git import Git, GitError
from tools.upstream.series import Patch, parse_commit

BASE = "refs/tags/upstream"

_DIFF_OPTIONS = (
    "--patch",
    "--unified=3",
    "--diff-algorithm=myers",
    "--indent-heuristic",
    "--no-renames",
)
# Blob ids would make one patch's file change whenever an earlier patch does.
_BLOB_IDS = re.compile(r"^index [0-9a-f]+\.\.[0-9a-f]+.*\n", re.MULTILINE)


def commit_patches(repository: Path, patches: Sequence[Patch]) -> str:
    """Commit each patch in turn and return the last commit. No file or branch moves."""
    with tempfile.TemporaryDirectory() as scratch:
        git = Git(repository, {"GIT_INDEX_FILE": f"{scratch}/index"})
        tip = git("rev-parse", BASE)
        git("read-tree", tip)
        for patch in patches:
            try:
                # Unlike patch(1), git never drops context lines to find a fit.
                git("apply", "--cached", "--whitespace=nowarn", stdin=patch.diff)
            except GitError as error:
                raise BuildError(
                    f"patches/{patch.name} does not apply without fuzz:\n"
                    f"{error.output}\nRestore the file with git, or take it out of "
                    "patches/series and redo it as a commit (see docs/dev/patches.md)."
                ) from error
            tip = git("commit-tree", git("write-tree"), "-p", tip, stdin=patch.message)
    return tip


def read_patches(repository: Path, tip: str) -> list[Patch]:
    """Return the commits from upstream to `tip` as patches."""
    git = Git(repository)
    patches = []
    for commit in git("rev-list", "--reverse", f"{BASE}..{tip}").split():
        message = git.raw("cat-file", "commit", commit).partition("\n\n")[2]
        diff = git.raw("diff-tree", "--no-commit-id", *_DIFF_OPTIONS, commit)
        where = f"commit {commit[:10]} in {repository}"
        patches.append(parse_commit(message, _BLOB_IDS.sub("", diff), where))
    return patches


def changed_lines(repository: Path, tip: str) -> dict[str, int]:
    """Lines added plus lines removed, for each upstream file that `tip` changes."""
    table = Git(repository)("diff-tree", "-r", "--numstat", "--no-renames", BASE, tip)
    rows = (row.split("\t") for row in table.splitlines())
    return {path: int(added) + int(removed) for added, removed, path in rows}
