"""Get upstream's pinned archives, and prove that they are the pinned ones."""

import hashlib
import os
import shutil
from pathlib import Path

from tools.base import index
from tools.base.cache import cache_dir, create_once, remove
from tools.base.checkout import Archive, Pin
from tools.base.errors import BuildError

ARCHIVE_VARIABLE = "LONGTAIL_UPSTREAM_ARCHIVE"


def fetch_sdist(pin: Pin) -> Path:
    """Return the verified sdist: the user's own copy, or the cache's."""
    archive = pin.sdist
    if given := os.environ.get(ARCHIVE_VARIABLE):
        remedy = f"Point {ARCHIVE_VARIABLE} at {archive.filename}, or unset it."
        if not Path(given).is_file():
            raise BuildError(f"{given} is not a file. {remedy}")
        _verify(Path(given), given, archive, remedy)
        return Path(given).resolve()
    return _fetch(pin, archive, f"set {ARCHIVE_VARIABLE} to a local copy of the file.")


def fetch_wheel(pin: Pin) -> Path:
    """Return upstream's verified binary wheel, from the cache."""
    if pin.wheel is None:
        raise BuildError(
            "upstream.toml pins no binary wheel. Add a [wheel] table with the filename "
            f"and sha256 of the x86-64 wheel of vLLM {pin.version}."
        )
    offline = "set PIP_FIND_LINKS to a folder that holds the file."
    return _fetch(pin, pin.wheel, offline)


def _fetch(pin: Pin, archive: Archive, offline: str) -> Path:
    def download(folder: Path) -> None:
        folder.mkdir()
        try:
            found = index.download(
                f"vllm=={pin.version}", archive.filename.__eq__, folder
            )
        except index.Unavailable as error:
            raise BuildError(
                f"cannot download {archive.filename}: {error}.\nCheck the network and "
                f"`pip config list` and run the command again, or {offline}"
            ) from error
        remedy = (
            "Nothing was kept. If you moved the pin, correct its hash. Otherwise give "
            f"pip another index (PIP_INDEX_URL), or {offline}"
        )
        _verify(found, f"the index's {archive.filename}", archive, remedy)
        if found.parent != folder:
            shutil.copyfile(found, folder / archive.filename)

    folder = cache_dir() / "upstream" / archive.sha256
    cached = folder / archive.filename
    if folder.exists() and not (cached.is_file() and _sha256(cached) == archive.sha256):
        remove(folder)
    create_once(folder, download)
    return cached


def _verify(path: Path, description: str, archive: Archive, remedy: str) -> None:
    found = _sha256(path)
    if found != archive.sha256:
        raise BuildError(
            f"{description} has sha256 {found}, but upstream.toml pins "
            f"{archive.sha256}.\n{remedy}"
        )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
