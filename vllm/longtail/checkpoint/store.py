"""Where a checkpoint's files are: in a folder, or in a repository of the hub."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import filter_repo_objects

from vllm import envs
from vllm.transformers_utils.repo_utils import hf_api, hf_fs, list_repo_files

from .folder import Folder
from .locate import locate

_READ_AHEAD_BYTES = 1 << 16
_READ = (".safetensors", ".bin", ".pt", ".json")


@dataclass(frozen=True)
class Store:
    name: str
    # For a repository, its snapshot, which may lack the weights.
    path: Path

    @cached_property
    def files(self) -> frozenset[str]:
        """At the top level, with links that lead nowhere."""
        return Folder(self.path).names

    def version(self) -> Hashable:
        """Changes when a file does."""
        files = (f for f in self.path.iterdir() if f.suffix in _READ and f.is_file())
        return frozenset(
            (f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files
        )

    def has(self, file: str) -> bool:
        return (self.path / file).is_file()

    def local_path(self, file: str) -> Path | None:
        return self.path / file

    def open(self, file: str) -> IO[bytes]:
        return (self.path / file).open("rb")

    def read_json(self, file: str) -> Any:
        return Folder(self.path).read_json(file)

    def download(self, files: Sequence[str]) -> Path:
        """The folder that then has them."""
        return self.path


@dataclass(frozen=True)
class Repository(Store):
    listing: frozenset[str]
    revision: str | None
    cache_dir: str | None

    @cached_property
    def files(self) -> frozenset[str]:
        return frozenset(file for file in self.listing if "/" not in file)

    def has(self, file: str) -> bool:
        return file in self.listing

    def local_path(self, file: str) -> Path | None:
        path = try_to_load_from_cache(self.name, file, self.cache_dir, self.revision)
        return Path(path) if isinstance(path, str) else None

    def open(self, file: str) -> IO[bytes]:
        if path := self.local_path(file):
            return path.open("rb")
        return hf_fs().open(
            f"{self.name}/{file}", revision=self.revision, block_size=_READ_AHEAD_BYTES
        )

    def read_json(self, file: str) -> Any:
        folder = self.path if (self.path / file).exists() else self.download([file])
        return Folder(folder).read_json(file)

    def download(self, files: Sequence[str]) -> Path:
        return Path(
            hf_api().snapshot_download(
                self.name,
                allow_patterns=list(files),
                cache_dir=self.cache_dir,
                revision=self.revision,
            )
        )


def find_store(
    model: str | Path,
    revision: str | None = None,
    cache_dir: str | None = None,
    ignore_patterns: str | list[str] | None = None,
) -> Store | None:
    """None for what is neither, which upstream then reports."""
    name = str(model)
    if (path := locate(name, {"revision": revision, "cache_dir": cache_dir})) is None:
        return None
    is_local = Path(name).is_dir() or envs.VLLM_USE_MODELSCOPE
    if is_local or not (listing := _listing(name, revision)):
        return Store(name, path)
    kept = frozenset(filter_repo_objects(listing, ignore_patterns=ignore_patterns))
    return Repository(name, path, kept, revision, cache_dir)


@cache
def _listing(repository: str, revision: str | None) -> list[str]:
    """Empty if the hub is out of reach, so that what the cache has is all there is."""
    try:
        return list_repo_files(repository, revision=revision)
    except Exception:
        return []
