"""The files under patches/, and the commit messages that stand for their headers."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.base.errors import BuildError

_NAME = re.compile(r"[\w-]+/[\w-]+\.patch", re.ASCII)
# A field may continue on indented lines, as a git trailer may.
_FIELD = re.compile(r"^(Remove-When|Test|Patch):(.*(?:\n[ \t]+\S.*)*)\n?", re.MULTILINE)


@dataclass(frozen=True)
class Patch:
    name: str  # its path under patches/
    subject: str
    reason: str
    remove_when: str
    test: str
    diff: str

    @property
    def text(self) -> str:
        """The patch as a file."""
        return f"Subject: {self._header}\n{self.diff}"

    @property
    def message(self) -> str:
        """The patch's commit message in the staged tree."""
        return f"{self._header}Patch: {self.name}\n"

    @property
    def files(self) -> list[str]:
        """The upstream files that it changes."""
        return re.findall(r"^diff --git a/(.+) b/\1$", self.diff, re.MULTILINE)

    @property
    def new_files(self) -> list[str]:
        """Those of `files` that it creates."""
        return re.findall(
            r"^diff --git a/(.+) b/\1\nnew file ", self.diff, re.MULTILINE
        )

    @property
    def _header(self) -> str:
        return (
            f"{self.subject}\n\n{self.reason}\n\n"
            f"Remove-When: {self.remove_when}\nTest: {self.test}\n"
        )


def parse_commit(message: str, diff: str, where: str, name: str = "") -> Patch:
    """Make a patch of a commit. `where` names it in errors."""
    subject, _, body = message.partition("\n")
    fields = {key: " ".join(value.split()) for key, value in _FIELD.findall(body)}
    patch = Patch(
        name=name or fields.get("Patch", ""),
        subject=subject.strip(),
        reason=_FIELD.sub("", body).strip(),
        remove_when=fields.get("Remove-When", ""),
        test=fields.get("Test", ""),
        diff=diff,
    )
    parts = {
        "a Subject": patch.subject,
        "a paragraph that says why it exists": patch.reason,
        "a Remove-When field": patch.remove_when,
        "a Test field": patch.test,
        "a Patch field": patch.name,
        "a diff": patch.diff,
    }
    if missing := [part for part, value in parts.items() if not value]:
        raise BuildError(
            f"{where} lacks {' and '.join(missing)}. See docs/dev/patches.md for the "
            "form."
        )
    _check_name(patch.name, where)
    return patch


def parse_file(name: str, text: str) -> Patch:
    header, diff_start, diff = text.partition("\ndiff --git ")
    has_subject = header.startswith("Subject:")
    message = header.removeprefix("Subject:") if has_subject else f"\n{header}"
    return parse_commit(message, diff_start[1:] + diff, f"patches/{name}", name)


def listed_names(folder: Path) -> list[str]:
    names = _read(folder / "series", "Restore it with git.").split()
    for name in names:
        _check_name(name, "patches/series")
    _check_distinct(names, "patches/series")
    return names


def read_text(folder: Path, name: str) -> str:
    return _read(folder / name, "Restore it, or take it out of patches/series.")


def read_series(folder: Path) -> list[Patch]:
    return [parse_file(name, read_text(folder, name)) for name in listed_names(folder)]


def digest(patches: Sequence[Patch]) -> str:
    listing = json.dumps([[patch.name, patch.text] for patch in patches])
    return hashlib.sha256(listing.encode()).hexdigest()


def unlisted_names(folder: Path) -> list[str]:
    present = {str(path.relative_to(folder)) for path in folder.rglob("*.patch")}
    return sorted(present - set(listed_names(folder)))


def write_series(folder: Path, patches: Sequence[Patch]) -> None:
    """Make `folder` hold `patches`, deleting the listed files that they replace."""
    texts = {patch.name: patch.text for patch in patches}
    _check_distinct([patch.name for patch in patches], "the staged tree")
    for name in unlisted_names(folder):
        if name in texts and read_text(folder, name) != texts[name]:
            raise BuildError(
                f"the export would overwrite patches/{name}, which is not in "
                "patches/series. Move that file, or change the commit's Patch field."
            )
    dropped = set(listed_names(folder)) - set(texts)
    for name, text in texts.items():
        _write(folder / name, text)
    _write(folder / "series", "".join(f"{name}\n" for name in texts))
    for name in dropped:
        (folder / name).unlink()


def _check_name(name: str, where: str) -> None:
    if not _NAME.fullmatch(name):
        raise BuildError(
            f"{where} names the patch {name!r}. Use the form topic/name.patch, with "
            "letters, digits, hyphens and underscores."
        )


def _check_distinct(names: Sequence[str], where: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise BuildError(f"{where} has {name} twice. Merge or rename one of them.")


def _read(path: Path, remedy: str) -> str:
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}. {remedy}") from error


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(text.encode(errors="surrogateescape"))
    partial.replace(path)
