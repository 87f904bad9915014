"""Read upstream's requirement files."""

from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement


def read_requirements(path: Path) -> Iterator[Requirement]:
    """The requirements in one of upstream's files, less those of common.txt."""
    for line in path.read_text().splitlines():
        text = line.partition("#")[0].strip()
        if text and text != "-r common.txt":
            yield Requirement(text)
