"""Choose the torch whose headers and libraries a build compiles against.

torch is not a build requirement: pip would install its gigabytes a second time.
"""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tools.base import index
from tools.base.cache import cache_dir, create_once, remove
from tools.base.errors import BuildError
from tools.base.installed import find_distribution

DEFAULT_VERSION = "2.14.1"


@dataclass(frozen=True)
class TorchNeeds:
    versions: str
    library: str


@dataclass(frozen=True)
class Torch:
    version: str  # without a local part such as +cpu
    installed_at: Path | None = None
    # Built for other hardware than the target: the wheel is only a compile check.
    for_compile_check: bool = False

    def folder(self) -> Path:
        """The installed package, or else its include/ and lib/ in the cache."""
        cached = cache_dir() / "torch" / self.version
        return self.installed_at or create_once(cached, self._fetch)

    def _fetch(self, partial: Path) -> None:
        requirement = f"torch=={self.version}"
        downloads = partial / "downloads"
        try:
            wheel = index.download(
                requirement, lambda name: name.endswith(".whl"), downloads
            )
            with zipfile.ZipFile(wheel) as archive:
                for member in archive.infolist():
                    if member.filename.startswith(("torch/include/", "torch/lib/")):
                        member.filename = member.filename.removeprefix("torch/")
                        archive.extract(member, partial)
        except (index.Unavailable, zipfile.BadZipFile) as error:
            raise BuildError(
                f"this environment has no suitable torch, and {requirement} cannot be "
                f"downloaded: {error}.\nInstall it, then run the command again."
            ) from error
        remove(downloads)


def choose_torch(needs: TorchNeeds, folders: Iterable[str] | None = None) -> Torch:
    """The torch installed in `folders` if it meets `needs`, or else the default."""
    if installed := find_distribution("torch", folders):
        version = Version(installed.version)
        folder = Path(str(installed.locate_file("torch")))
        if (
            SpecifierSet(needs.versions).contains(version, prereleases=True)
            and (folder / "lib" / needs.library).exists()
        ):
            return Torch(version.public, folder)
    return Torch(DEFAULT_VERSION)
