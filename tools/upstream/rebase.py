"""Move the pin and the patch series to another upstream release.

The series is replayed in a repository of its own, build/rebase-VERSION. The checkout
changes only once every patch is through.
"""

import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tools.base.cache import create_once, locked, remove
from tools.base.checkout import Archive, Checkout, Pin
from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.base.git import Git, GitError
from tools.upstream import history, rebase_pin, series, stage
from tools.upstream.series import Patch

_PREVIOUS = "refs/tags/previous"
_BRANCH = "rebased"
_STATE_FILE = ".git/longtail-rebase-v1.json"
_CONFLICT_MARKER = re.compile(r"^\+(<{7}|>{7}) ", re.MULTILINE)


@dataclass(frozen=True)
class ReleaseChecks:
    """What the rest of the fork asks of a release, given its tree."""

    # For the report, by heading.
    findings: Callable[[Checkout, Path], dict[str, list[str]]]
    # Raises if the fork cannot move to the release at all.
    require_usable: Callable[[Path], None]


@dataclass(frozen=True)
class _State:
    """What a rebase started from, and what it found."""

    series_digest: str
    sdist_filename: str
    sdist_sha256: str
    report: str


def try_rebase(checkout: Checkout, version: str, checks: ReleaseChecks) -> str:
    """Return the report, and leave nothing behind but the download in the cache."""
    version = rebase_pin.parse_version(version)
    checkout.build.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dry-run-", dir=checkout.build) as scratch:
        return _prepare(checkout, version, Path(scratch) / "tree", checks).report


def rebase(checkout: Checkout, version: str, checks: ReleaseChecks) -> str:
    """Start or continue the move. Raises at a conflict, with what to do about it."""
    version = rebase_pin.parse_version(version)
    if version == checkout.pin.version:
        raise BuildError(f"upstream.toml already pins {version}. Name another release.")
    tree = checkout.build / f"rebase-{version}"
    with locked(checkout.build / "rebasing"):
        if stage.has_unexported_work(stage.unpack(checkout)):
            raise BuildError(
                f"{checkout.staged} has work that patches/ does not, which would be "
                "left behind. Run `python -m tools.patches export`, or set the work "
                "aside with `python -m tools.patches apply --force`."
            )
        started_before = tree.exists()
        create_once(tree, lambda partial: _start(checkout, version, partial, checks))
        state = _read_state(tree)
        before = series.read_series(checkout.patches)
        if state.series_digest != series.digest(before):
            raise BuildError(
                f"patches/ has changed since the rebase in {tree} began. To go on, put "
                "patches/ back as it was. To start again, rename that folder: your "
                f"resolutions stay on its branch `{_BRANCH}`."
            )
        after = _replay(tree, "" if started_before else state.report)
        wheel = rebase_pin.download_wheel(version)[0] if checkout.pin.wheel else None
        sdist = Archive(state.sdist_filename, state.sdist_sha256)
        stage.write_patches(checkout, after)
        rebase_pin.write_pin(checkout, Pin(version, 1, sdist, wheel))
        if not started_before:  # nobody has worked in it
            remove(tree)
    kept = {patch.name for patch in after}
    dropped = ", ".join(patch.name for patch in before if patch.name not in kept)
    return (
        f"{state.report}\n\nupstream.toml now pins {version}. Patches exported: "
        f"{len(after)}. Dropped: {dropped or 'none'}.\n"
        + (f"{tree} is no longer needed.\n" if started_before else "")
        + "Settle what is listed above, then run `make test`."
    )


def _start(checkout: Checkout, version: str, tree: Path, checks: ReleaseChecks) -> None:
    _prepare(checkout, version, tree, checks)
    with suppress(OSError, ValueError):  # the report names a file that cannot be read
        checks.require_usable(tree)


def _prepare(
    checkout: Checkout, version: str, tree: Path, checks: ReleaseChecks
) -> _State:
    """Make `tree` a repository with the new release, and the series on the old one."""
    patches = series.read_series(checkout.patches)
    pinned = stage.unpack(checkout)
    tip = history.commit_patches(pinned, patches)
    sdist, archive = rebase_pin.download_sdist(version)
    stage.unpack_release(archive, version, tree)
    git = Git(tree)
    # git merges three ways and follows renamed files, given the old release too.
    git("fetch", "--no-tags", str(pinned), f"{tip}:refs/heads/{_BRANCH}")
    git("update-ref", _PREVIOUS, f"{tip}~{len(patches)}")
    announce(f"Trying the patches on vLLM {version}")
    sections = _survey(tree, patches) | checks.findings(checkout, tree)
    git("reset", "--hard", history.BASE)
    title = f"vLLM {checkout.pin.version} to {version}"
    state = _State(
        series.digest(patches), sdist.filename, sdist.sha256, _report(title, sections)
    )
    (tree / _STATE_FILE).write_text(json.dumps(asdict(state)))
    return state


def _survey(tree: Path, patches: Sequence[Patch]) -> dict[str, list[str]]:
    """Apply every patch as far as it goes, where a rebase would stop at the first."""
    git = Git(tree)
    conflicts, needless = [], []
    commits = git("rev-list", "--reverse", f"{_PREVIOUS}..{_BRANCH}").split()
    for patch, commit in zip(patches, commits, strict=True):
        try:
            git("cherry-pick", "--no-commit", commit)
        except GitError:
            if not (files := _unmerged(tree)):
                raise
            conflicts += _describe(patch, files)
            # Our side wins, so that a patch on top of this one is judged by itself.
            git("reset", "--hard")
            with suppress(GitError):
                git("cherry-pick", "--no-commit", "-Xtheirs", commit)
            git("add", "--update")
        else:
            if not git("diff-index", "--cached", "--name-only", "HEAD"):
                needless.append(patch.name)
        git("commit", "--allow-empty", "--message", patch.name)
    return {"Conflicts": conflicts, "No longer needed, as upstream has them": needless}


def _replay(tree: Path, preamble: str) -> list[Patch]:
    """Start or continue git's rebase, and return its result."""
    git = Git(tree, {"GIT_EDITOR": "true"})
    try:
        if (tree / ".git" / "rebase-merge").exists():
            git("rebase", "--continue")
        elif not git("branch", "--list", _BRANCH, "--contains", history.BASE):
            git("rebase", "--empty=drop", "--onto", history.BASE, _PREVIOUS, _BRANCH)
    except GitError:
        if not (files := _unmerged(tree)):
            raise
        print(preamble, end="\n\n" if preamble else "", flush=True)
        message = git("log", "-1", "--format=%B", "REBASE_HEAD")
        patch = series.parse_commit(message, "unread", f"REBASE_HEAD in {tree}")
        raise BuildError(
            "\n".join(["the rebase stopped at", *_describe(patch, files)])
            + f"\nIn {tree}, edit those files and `git add` them, or drop the patch "
            "with `git rebase --skip`. Then run this command again.\n"
            "`git diff previous upstream -- FILE` there shows what upstream changed."
        ) from None
    if git("branch", "--show-current") != _BRANCH:
        raise BuildError(f"run `git switch {_BRANCH}` in {tree}, then this again.")
    patches = stage.committed_patches(tree)
    for patch in patches:
        if _CONFLICT_MARKER.search(patch.diff):
            raise BuildError(
                f"{patch.name} holds conflict markers. In {tree}, take them out of its "
                "commit (`git rebase --interactive upstream`), then run this again."
            )
    return patches


def _unmerged(tree: Path) -> list[str]:
    status = Git(tree).raw("status", "--porcelain", "--untracked-files=no")
    kinds = {"UU": "", "AA": " (upstream added it too)", "DU": " (upstream removed it)"}
    return [
        line[3:] + kinds.get(line[:2], "")
        for line in status.splitlines()
        if "U" in line[:2] or line[:2] in ("AA", "DD")
    ]


def _describe(patch: Patch, files: Sequence[str]) -> list[str]:
    details = [*files, f"Remove-When: {patch.remove_when}"]
    return [patch.name, *(f"  {line}" for line in details)]


def _report(title: str, sections: Mapping[str, Sequence[str]]) -> str:
    lines = [title]
    for heading, entries in sections.items():
        lines += ["", f"{heading}:{'' if entries else ' none'}"]
        lines += [f"  {entry}" for entry in entries]
    return "\n".join(lines)


def _read_state(tree: Path) -> _State:
    try:
        return _State(**json.loads((tree / _STATE_FILE).read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise BuildError(
            f"{tree} is not a rebase that this command began ({error}). Rename that "
            "folder, and run the command again."
        ) from error
