"""The cpu wheel's requirements, as changes to those of upstream's CPU wheel."""

from pathlib import Path

from packaging.utils import canonicalize_name

from tools.base.errors import BuildError
from tools.base.requirement_files import read_requirements

_DROPPED = {
    "intel-openmp": "the kernels share torch's own OpenMP library",
    "setuptools": "pinned only for upstream's build",
    "torch": "replaced by the release that the kernels are compiled against",
    "triton": "the Triton-free model runner is used",
}


def requirements(upstream_dir: Path, torch_version: str) -> list[str]:
    """Return the wheel's whole Requires-Dist, extras aside."""
    folder = upstream_dir / "requirements"
    kept = list(read_requirements(folder / "common.txt"))
    for requirement in read_requirements(folder / "cpu.txt"):
        if canonicalize_name(requirement.name) not in _DROPPED:
            kept.append(requirement)
    for requirement in kept:
        if requirement.url:
            raise BuildError(
                f"upstream now takes {requirement.name} from {requirement.url}, which "
                f"is not a package index. Drop or replace it in {__file__}."
            )
    # Upstream's CPU kernels are not on libtorch's stable ABI.
    return [*map(str, kept), f"torch=={torch_version}"]
