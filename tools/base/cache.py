"""The cache outside the checkout, safe against interruption and concurrent builds."""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tools.base.errors import BuildError


def cache_dir() -> Path:
    """Return the folder that every checkout on this machine shares, creating it."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home.absolute() / "vllm-longtail"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(
            f"cannot create the cache {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return folder


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes away from `path`. The lock dies with its holder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another build that is using {path}", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def remove(path: Path) -> None:
    """Delete a file, link or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link(path: Path, destination: Path) -> None:
    """Make `path` a link to `destination`, leaving it alone if it is one already."""
    if not path.is_symlink() or path.readlink() != destination:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(path)
        path.symlink_to(destination)


def create_once(path: Path, create: Callable[[Path], object]) -> Path:
    """Return `path`, first letting `create` make it under a temporary name.

    The file or folder appears whole or not at all.
    """
    if path.exists():
        return path
    with locked(path):
        if not path.exists():
            partial = path.with_name(f"{path.name}.partial")
            remove(partial)
            try:
                create(partial)
                partial.rename(path)
            finally:
                remove(partial)
    return path
