"""Find another upstream release's archives, and write them into upstream.toml."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from packaging.version import InvalidVersion, Version

from tools.base import index
from tools.base.cache import cache_dir, create_once
from tools.base.checkout import Archive, Checkout, Pin
from tools.base.errors import BuildError


def parse_version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise BuildError(
            f"{text!r} is not a version. Name an upstream release, such as 0.36.0."
        ) from None


def download_sdist(version: str) -> tuple[Archive, Path]:
    return _download(version, "source archive", lambda name: name.endswith(".tar.gz"))


def download_wheel(version: str) -> tuple[Archive, Path]:
    name = re.compile(rf"vllm-{re.escape(version)}-.*-manylinux.*_x86_64\.whl")
    return _download(version, "x86-64 wheel", lambda found: bool(name.fullmatch(found)))


def write_pin(checkout: Checkout, pin: Pin) -> None:
    """Replace the values and keep the comments."""
    values: dict[tuple[str, str], str] = {
        ("", "version"): f'"{pin.version}"',
        ("", "revision"): str(pin.revision),
    }
    for table, archive in (("sdist", pin.sdist), ("wheel", pin.wheel)):
        if archive:
            values[table, "filename"] = f'"{archive.filename}"'
            values[table, "sha256"] = f'"{archive.sha256}"'
    path = checkout.root / "upstream.toml"
    table, lines = "", []
    for line in path.read_text().splitlines(keepends=True):
        if heading := re.match(r"\s*\[(\w+)\]", line):
            table = heading[1]
        elif (field := re.match(r"\s*(\w+)\s*=\s*([^\s#]+)", line)) and (
            value := values.get((table, field[1]))
        ):
            line = line[: field.start(2)] + value + line[field.end(2) :]
        lines.append(line)
    path.write_text("".join(lines))


def _download(
    version: str, what: str, accept: Callable[[str], bool]
) -> tuple[Archive, Path]:
    """The file goes where a build will look for it once it is pinned."""
    with tempfile.TemporaryDirectory(dir=cache_dir()) as scratch:
        try:
            found = index.download(f"vllm=={version}", accept, Path(scratch))
        except index.Unavailable as error:
            raise BuildError(
                f"cannot download the {what} of vLLM {version}: {error}.\n`pip index "
                "versions vllm` lists the releases. To work offline, set "
                "PIP_FIND_LINKS to a folder that holds the file."
            ) from error
        with found.open("rb") as file:
            archive = Archive(
                found.name, hashlib.file_digest(file, "sha256").hexdigest()
            )

        def keep(folder: Path) -> None:
            folder.mkdir()
            shutil.copyfile(found, folder / found.name)

        folder = create_once(cache_dir() / "upstream" / archive.sha256, keep)
    return archive, folder / archive.filename
