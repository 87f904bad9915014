"""Which of upstream's sources go into which extension of a wheel."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools.base.errors import BuildError
from tools.extensions.exclusions import Exclusion, unlisted
from tools.extensions.language import Language

_SCRIPT = Path(__file__).with_name("list_extensions.cmake")
_SUFFIXES = {".c", ".cc", ".cpp", ".cu"}


def all_sources(upstream_dir: Path) -> set[str]:
    """Every translation unit in upstream's csrc/."""
    return {
        path.relative_to(upstream_dir).as_posix()
        for path in (upstream_dir / "csrc").rglob("*")
        if path.suffix in _SUFFIXES
    }


def extension_sources(
    upstream_dir: Path,
    excluded: Sequence[Exclusion],
    language: Language,
    cmake: str | None = None,
) -> dict[str, list[str]]:
    """What upstream's own CMake would compile, less the `excluded` sources."""
    with tempfile.TemporaryDirectory() as scratch:
        listing = subprocess.run(
            [
                cmake or _find_cmake(),
                f"-DUPSTREAM_DIR={upstream_dir.absolute()}",
                f"-DLANGUAGE={language.name}",
                f"-DPython_EXECUTABLE={sys.executable}",
                "-P",
                _SCRIPT,
            ],
            cwd=scratch,
            capture_output=True,
            text=True,
        )
    found = re.findall(r"^-- source (\S+) (.+)$", listing.stdout, re.MULTILINE)
    if listing.returncode or not found:
        raise BuildError(
            f"cannot read the sources from {upstream_dir / 'CMakeLists.txt'}:\n"
            f"{listing.stderr}Update {_SCRIPT} for this upstream release."
        )
    extensions: dict[str, list[str]] = {}
    for extension, source in dict.fromkeys(found):
        if unlisted([source], excluded):
            extensions.setdefault(extension, []).append(source)
    return extensions


def _find_cmake() -> str:
    """Prefer this environment's CMake, since the system's may be too old."""
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts"))
    if not (cmake := cmake or shutil.which("cmake")):
        raise BuildError("cmake was not found. Run `make dev`, or `pip install cmake`.")
    return cmake
