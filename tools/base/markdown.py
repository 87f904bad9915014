"""Tables for the pages that commands write."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

_ESCAPES = str.maketrans({char: f"\\{char}" for char in "\\|<["})


def text_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are plain text: none can end its column, or start a tag or a link."""
    escaped = [[cell.translate(_ESCAPES) for cell in row] for row in rows]
    return tabulate(escaped, heading, tablefmt="github", disable_numparse=True)
