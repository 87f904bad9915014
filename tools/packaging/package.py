"""Put the vllm package together: as copies for a wheel, as links for development."""

import shutil
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from tools.base.cache import link, locked, remove
from tools.base.checkout import Checkout
from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.base.git import Git
from tools.base.hardware import table
from tools.binaries.elf import is_elf
from tools.packaging import cuda
from tools.packaging.compile import compile_target
from tools.packaging.libtorch import Torch
from tools.packaging.metadata import Metadata, read_metadata
from tools.packaging.recipes import Recipe, select_recipe
from tools.upstream import series
from tools.upstream.stage import has_unexported_work, stage

_VERSION_FILE = "_version.py"


@dataclass(frozen=True)
class Package:
    checkout: Checkout
    recipe: Recipe
    torch: Torch
    metadata: Metadata

    @property
    def target(self) -> table.Target:
        return self.recipe.target

    @property
    def folder(self) -> Path:
        """Where this target's intermediate files go."""
        return self.checkout.build / self.target.name


def prepare() -> Package:
    """Choose the target and stage upstream. Nothing is compiled yet."""
    checkout, recipe = Checkout(), select_recipe()
    stage(checkout)
    torch = recipe.find_torch()
    return Package(checkout, recipe, torch, read_metadata(checkout, recipe, torch))


def build_copy(package: Package, site: Path) -> list[Path]:
    """Compile, write the whole package to site/vllm, and return its libraries."""
    checkout = package.checkout
    with locked(package.folder):
        copy_python(checkout, package.metadata.version, site)
        binaries = _binaries(package, package.folder / "for-wheel")
        _copy({site / path: file for path, file in binaries.items()})
        return [site / path for path, file in binaries.items() if is_elf(file)]


def build_editable(package: Package) -> None:
    """Compile, and make build/editable/vllm a view of the staged tree and our code."""
    checkout = package.checkout
    if has_unexported_work(checkout.staged):
        announce(f"Using work in {checkout.staged} that is not exported to patches/")
    with locked(package.folder):
        binaries = _binaries(package, package.folder / "installed")
        # Ours land in the checkout's vllm/longtail/, where git ignores them.
        wanted = {checkout.editable / path: file for path, file in binaries.items()}
        shared = {folder for path in wanted for folder in path.parents}
        link_python(checkout, package.metadata.version, shared)
        for folder in (checkout.editable / "vllm", checkout.editable / "vllm/longtail"):
            for stale in set(folder.glob("*.so*")) - set(wanted):
                stale.unlink()
        for path, library in wanted.items():
            link(path, library)


def _binaries(package: Package, prefix: Path) -> dict[Path, Path]:
    """Put what the target adds to the Python under `prefix`.

    Each file is returned by its place in a wheel.
    """
    checkout = package.checkout
    if not package.target.toolkit.is_compiled:
        root = cuda.unpack_binaries(checkout, prefix)
        return {f.relative_to(root): f for f in root.rglob("*") if f.is_file()}
    project = compile_target(checkout, package.recipe, package.torch)
    return {path: prefix / path for path in project.install(prefix)}


def copy_python(checkout: Checkout, version: str, site: Path) -> None:
    if has_unexported_work(checkout.staged):
        raise BuildError(
            f"{checkout.staged} has work that patches/ does not, and a wheel is built "
            "from patches/ alone. Run `python -m tools.patches export`, or set the "
            "work aside with `python -m tools.patches apply --force`."
        )
    ours = site / "vllm" / "longtail"
    tracked = Git(checkout.staged)("ls-files", "-z", "vllm").strip("\0").split("\0")
    copies = {site / name: checkout.staged / name for name in tracked}
    patches = ["series", *series.listed_names(checkout.patches)]
    for name in ("upstream.toml", *(f"patches/{name}" for name in patches)):
        copies[ours / "provenance" / name] = checkout.root / name
    remove(site / "vllm")
    _copy(copies)
    left_out = shutil.ignore_patterns("__pycache__", "*.so", "*.so.*", ".*")
    shutil.copytree(checkout.overlay, ours, ignore=left_out, dirs_exist_ok=True)
    _write_version(checkout, version, site / "vllm")


def _copy(sources: dict[Path, Path]) -> None:
    for destination, source in sources.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, destination)


def link_python(
    checkout: Checkout, version: str, shared: Set[Path] = frozenset()
) -> None:
    """`shared` are folders of the view that will hold more than the staged tree's."""
    view = checkout.editable / "vllm"
    _link_entries(view, checkout.staged / "vllm", shared)
    link(view / "longtail", checkout.overlay)
    for entry in view.iterdir():
        if not entry.exists():
            entry.unlink()
    _write_version(checkout, version, view)


def _link_entries(view: Path, source: Path, shared: Set[Path]) -> None:
    for entry in source.iterdir():
        path = view / entry.name
        if path in shared:
            # A link would send the added files into the staged tree.
            remove(path)
            _link_entries(path, entry, shared)
        elif entry.name not in (_VERSION_FILE, "__pycache__"):
            link(path, entry)


def _write_version(checkout: Checkout, version: str, package_folder: Path) -> None:
    """Upstream's version file with lines that name the fork."""
    parsed = Version(version)
    text = (checkout.staged / "vllm" / _VERSION_FILE).read_text() + (
        f"\n__version__ = version = {version!r}\n"
        f"__version_tuple__ = version_tuple = {(*parsed.release, parsed.local)!r}\n"
    )
    path = package_folder / _VERSION_FILE
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
