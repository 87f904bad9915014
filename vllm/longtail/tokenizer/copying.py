"""Copy a model's folder, so that nothing done to the copy reaches the original."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from vllm.longtail.checkpoint.folder import MAX_FILE_BYTES, Folder
from vllm.longtail.checkpoint.report import CheckpointError, Report
from vllm.longtail.checkpoint.view import Changes

from .discovery import WEIGHT_SUFFIXES

_FICLONE = 0x40049409  # the fcntl module has it from Python 3.12
_CHUNK_BYTES = 16 << 20


def check_output(model: Path, output: Path) -> None:
    if output.resolve().is_relative_to(model.resolve()):
        cause = "is inside the model's folder, which is never written to."
    elif output.exists() and (not output.is_dir() or any(output.iterdir())):
        cause = "exists and is not an empty folder."
    else:
        return
    raise CheckpointError(output, f"{cause} Give another --output.")


@contextmanager
def creating(output: Path) -> Iterator[Path]:
    """A path at which to make a folder, which becomes `output` if all goes well."""
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    # An existing one may be a mount point or a shell's working directory.
    beside = output if output.exists() else output.parent
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=beside) as tmp:
        yield (copy := Path(tmp, "copy"))
        if output.exists():
            for entry in copy.iterdir():
                entry.rename(output / entry.name)
        else:
            copy.rename(output)


def require_space(needed: int, copy: Path, remedy: str = "") -> None:
    """`copy` is from `creating`."""
    if needed > (free := shutil.disk_usage(copy).free):
        raise CheckpointError(
            copy.parents[1],
            f"has {tqdm.format_sizeof(free, 'B')} free, and the copy takes "
            f"{tqdm.format_sizeof(needed, 'B')}. Give another --output{remedy}.",
        )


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
    require_space(
        needed, folder, ", or pass --link to share the weights with the original"
    )
    with tqdm(desc="Copying", total=needed, unit="B", unit_scale=True, delay=1) as bar:
        for source, target in targets.items():
            with source.open("rb") as original, target.open("wb") as copy:
                while chunk := original.read(_CHUNK_BYTES):
                    bar.update(copy.write(chunk))
