"""Copy a model's folder, so that nothing done to the copy reaches the original."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from tqdm import tqdm

from vllm.longtail.checkpoint.folder import MAX_FILE_BYTES, Folder
from vllm.longtail.checkpoint.report import CheckpointError, Report
from vllm.longtail.checkpoint.view import Changes

from .discovery import WEIGHT_SUFFIXES

_FICLONE = 0x40049409  # the fcntl module has it from Python 3.12
_CHUNK_BYTES = 16 << 20


def copy_model(folder: Folder, changes: Changes, target: Path, *, link: bool) -> None:
    """With `link`, large files are shared with the original instead."""
    to_copy = {}
    for relative in _files(folder, target):
        if str(relative) in changes:
            continue
        source, copy = folder.path / relative, target / relative
        if not source.is_file():
            folder.report.warn(str(relative), "left out, as it is no file")
        elif link and _is_large(source):
            _link(source, copy, folder.report)
        elif not _clone(source, copy):
            to_copy[source] = copy
    _copy_bytes(to_copy, target)
    for name, content in changes.items():
        if content is not None:
            (target / name).write_bytes(content)


def _files(folder: Folder, target: Path) -> Iterator[Path]:
    """Their paths within the model. Each one's folder is made under `target` first."""
    for root, subfolders, names in os.walk(folder.path, followlinks=True):
        here = Path(root)
        relative = here.relative_to(folder.path)
        (target / relative).mkdir()
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "checkpoint"))
            and not here.resolve().is_relative_to((here / name).resolve())
        ]
        yield from (relative / name for name in names)


def _is_large(file: Path) -> bool:
    return file.name.endswith(WEIGHT_SUFFIXES) or file.stat().st_size > MAX_FILE_BYTES


def _link(source: Path, target: Path, report: Report) -> None:
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        target.symlink_to(source.resolve())
        report.warn(
            "weights", "are symbolic links, as hard links are not possible here"
        )


def _clone(source: Path, target: Path) -> bool:
    """On Btrfs, XFS and ZFS the two then share their blocks until one is written."""
    with source.open("rb") as original, target.open("wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            return False
    return True


def _copy_bytes(targets: Mapping[Path, Path], folder: Path) -> None:
    needed = sum(source.stat().st_size for source in targets)
    if needed > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(
            folder.parents[1],
            f"has {tqdm.format_sizeof(free, 'B')} free, and the copy takes "
            f"{tqdm.format_sizeof(needed, 'B')}. Give another --output, or pass --link "
            "to share the weights with the original.",
        )
    with tqdm(desc="Copying", total=needed, unit="B", unit_scale=True, delay=1) as bar:
        for source, target in targets.items():
            with source.open("rb") as original, target.open("wb") as copy:
                while chunk := original.read(_CHUNK_BYTES):
                    bar.update(copy.write(chunk))
