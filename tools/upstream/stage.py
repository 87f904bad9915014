"""Keep build/upstream equal to the pinned release plus patches/series.

The tree is a git repository with one commit per patch. A maintainer works in it, so
nothing here overwrites a change that patches/ does not hold.
"""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tools.base.cache import create_once, locked
from tools.base.checkout import Checkout
from tools.base.commands import announce, require, run
from tools.base.errors import BuildError
from tools.base.git import Git
from tools.upstream import catalogue, history, series
from tools.upstream.fetch import fetch_sdist
from tools.upstream.series import Patch

_BRANCH = "longtail"
_STATE_FILE = ".git/longtail-v1.json"
_UNFINISHED_OPERATIONS = (
    "rebase-merge",
    "rebase-apply",
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
)


@dataclass(frozen=True)
class _State:
    """What this module last made of the tree."""

    sdist_sha256: str
    series_digest: str
    head: str
    updating: bool = False

    def save(self, tree: Path) -> None:
        partial = tree / f"{_STATE_FILE}.partial"
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(tree / _STATE_FILE)


def stage(checkout: Checkout, *, force: bool = False) -> Path:
    """Bring the staged tree up to date with patches/, and return it.

    Unexported work stays in place while patches/ is unchanged, and is otherwise an
    error. With `force` it moves to a branch.
    """
    tree = checkout.staged
    with locked(checkout.build / "staging"):
        patches = series.read_series(checkout.patches)
        state = _unpacked(checkout)
        force = force or state.updating
        if state.series_digest != series.digest(patches) or force:
            if not force and has_unexported_work(tree):
                raise _diverged(tree)
            _check_out(tree, state, patches)
    return tree


def unpack(checkout: Checkout) -> Path:
    """Return the staged repository, whatever patches its files have."""
    with locked(checkout.build / "staging"):
        _unpacked(checkout)
    return checkout.staged


def export(checkout: Checkout) -> list[Patch]:
    """Write the staged tree's commits to patches/."""
    tree = checkout.staged
    with locked(checkout.build / "staging"):
        state = _read_state(tree)
        if not state or state.updating:
            raise BuildError(
                f"{tree} is not staged. Run `python -m tools.patches apply` first."
            )
        if state.series_digest != series.digest(series.read_series(checkout.patches)):
            raise _diverged(tree)
        patches = committed_patches(tree)
        write_patches(checkout, patches)
        head = Git(tree)("rev-parse", "HEAD")
        replace(state, series_digest=series.digest(patches), head=head).save(tree)
    return patches


def committed_patches(tree: Path) -> list[Patch]:
    """The tree's commits as patches. Raises if those would not reproduce its files."""
    if _is_unfinished(tree) or _is_dirty(tree):
        raise BuildError(
            f"{tree} has uncommitted changes or an unfinished rebase: see `git "
            "status` there. Commit or drop them, then run the command again."
        )
    patches = history.read_patches(tree, "HEAD")
    as_read = [series.parse_file(patch.name, patch.text) for patch in patches]
    replayed = history.commit_patches(tree, as_read)
    if Git(tree)("diff-tree", "--name-only", replayed, "HEAD"):
        raise BuildError(
            f"the commits in {tree} cannot be written as patches. Keep them in "
            "one line on top of the tag `upstream`, with no merge."
        )
    return patches


def write_patches(checkout: Checkout, patches: Sequence[Patch]) -> None:
    series.write_series(checkout.patches, patches)
    catalogue.write(checkout, patches)


def has_unexported_work(tree: Path) -> bool:
    state = _read_state(tree)
    return (
        state is None
        or Git(tree)("rev-parse", "HEAD") != state.head
        or _is_unfinished(tree)
        or _is_dirty(tree)
    )


def _unpacked(checkout: Checkout) -> _State:
    tree, pin = checkout.staged, checkout.pin
    state = _read_state(tree)
    if state and state.sdist_sha256 == pin.sdist.sha256:
        return state
    archive = fetch_sdist(pin)
    if tree.exists():
        # It may hold branches and stashes, so it is never deleted.
        aside = tempfile.mkdtemp(prefix="upstream-previous-", dir=checkout.build)
        tree.rename(aside)
        announce(f"{tree} was not the pinned release. It is now {aside}")

    def create(partial: Path) -> None:
        head = unpack_release(archive, pin.version, partial)
        _State(pin.sdist.sha256, series.digest([]), head).save(partial)

    create_once(tree, create)
    return _unpacked(checkout)


def unpack_release(archive: Path, version: str, tree: Path) -> str:
    """Make `tree` a repository that holds the sdist, and return its one commit."""
    announce(f"Unpacking {archive.name}")
    tree.mkdir()
    # --touch: objects compiled from another release must look out of date.
    options = ("--strip-components=1", "--no-same-owner", "--touch")
    run(
        [require("tar", "tar"), "-xzf", archive, "-C", tree, *options],
        failure=f"cannot unpack {archive}. Check that the disk has room.",
    )
    return _commit_base(tree, version)


def _commit_base(tree: Path, version: str) -> str:
    git = Git(tree)
    git("init", "--template=")
    git("symbolic-ref", "HEAD", f"refs/heads/{_BRANCH}")
    info = tree / ".git" / "info"
    info.mkdir()
    # Keep files byte for byte, also under the maintainer's own git settings.
    (info / "attributes").write_text("* -text -filter -ident !diff\n")
    (info / "exclude").write_text("__pycache__/\n*.so\n")
    git("add", "--all", "--force")
    head = git("commit-tree", git("write-tree"), stdin=f"vLLM {version}\n")
    git("update-ref", "HEAD", head)
    git("update-ref", history.BASE, head)
    return head


def _check_out(tree: Path, state: _State, patches: Sequence[Patch]) -> None:
    if _is_unfinished(tree):
        raise BuildError(f"{tree} is in a rebase or merge. Finish or abort it first.")
    announce(f"Applying patches/series to {tree}")
    git = Git(tree)
    tip = history.commit_patches(tree, patches)
    if state.updating:
        (tree / ".git" / "index.lock").unlink(missing_ok=True)
    replace(state, updating=True).save(tree)
    if has_unexported_work(tree):
        _save_work(tree)
    # Only files that differ are rewritten, so only they are compiled again.
    git("checkout", "--force", "-B", _BRANCH, tip)
    _State(state.sdist_sha256, series.digest(patches), tip).save(tree)


def _save_work(tree: Path) -> None:
    git = Git(tree)
    if _is_dirty(tree):
        git("add", "--all")
        git("commit", "--allow-empty", "--message", "Uncommitted changes")
    branch = f"saved/{git('rev-parse', '--short', 'HEAD')}"
    git("update-ref", f"refs/heads/{branch}", "HEAD")
    announce(f"What {tree} held is kept on its branch {branch}")


def _diverged(tree: Path) -> BuildError:
    return BuildError(
        f"patches/ has changed since {tree} was staged, and the two must not "
        "overwrite each other.\nRun `python -m tools.patches apply --force`: it keeps "
        "the tree's unexported work on a branch there, to cherry-pick from."
    )


def _read_state(tree: Path) -> _State | None:
    try:
        return _State(**json.loads((tree / _STATE_FILE).read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _is_dirty(tree: Path) -> bool:
    status = ("status", "--porcelain", "--untracked-files=normal")
    return bool(Git(tree)("--no-optional-locks", *status))


def _is_unfinished(tree: Path) -> bool:
    return any((tree / ".git" / name).exists() for name in _UNFINISHED_OPERATIONS)
