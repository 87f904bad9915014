"""A folder as it would be with some files changed, for code that takes a path."""

from collections.abc import Mapping
from pathlib import Path

# New content by file name; None takes the file away.
Changes = Mapping[str, bytes | None]


def make_view(original: Path, changes: Changes, scratch: Path) -> Path:
    # transformers names a checkpoint's Python package after its folder.
    view = scratch / (original.absolute().name or "model")
    _lay_over(original, changes, view)
    return view


def _lay_over(original: Path, changes: Changes, target: Path) -> None:
    """Make `target` read as `original` with `changes`, by links to the rest."""
    target.mkdir()
    nested: dict[str, dict[str, bytes | None]] = {}
    for name, content in changes.items():
        first, _, rest = name.partition("/")
        if rest:
            nested.setdefault(first, {})[rest] = content
        elif content is not None:
            (target / name).write_bytes(content)
    for entry in original.iterdir():
        if entry.name in nested:
            _lay_over(entry, nested[entry.name], target / entry.name)
        elif entry.name not in changes:
            (target / entry.name).symlink_to(entry.absolute())
