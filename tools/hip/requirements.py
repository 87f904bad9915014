"""A HIP wheel's requirements, as changes to those of upstream's ROCm wheel.

torch and Triton are the vendor's, and are not named: pip would replace one that did
not match with the index's own, which is built for CUDA. Run as a script, this
prints what must be installed apart from the wheel.
"""

from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.base.installed import find_distribution
from tools.base.requirement_files import read_requirements

_VENDOR_PACKAGES = ("torch", "torchaudio", "torchvision", "triton")
KEPT = frozenset({"numba"})
DROPPED = {
    "amd-quark": "an add-on for MI300's number formats",
    "apache-tvm-ffi": "launches TileLang kernels",
    "conch-triton-kernels": "an add-on whose layers our kernels replace",
    "datasets": "for benchmarks and tests",
    "fastsafetensors": "an optional loader",
    "grpcio": "for the optional gRPC server",
    "grpcio-reflection": "for the optional gRPC server",
    "mooncake-transfer-engine-rocm": "an add-on that links one ROCm release",
    "packaging": "for upstream's build",
    "peft": "for tests",
    "pytest-asyncio": "for tests",
    "runai-model-streamer": "an optional loader",
    "setuptools": "for upstream's build",
    "setuptools-rust": "for upstream's build",
    "setuptools-scm": "for upstream's build",
    "tensorizer": "an optional loader",
    "tilelang": "an add-on for newer chips",
    "timm": "requires torchvision, which the index has only for CUDA",
}
_OPENCV = "opencv-python-headless"


def requirements(upstream_dir: Path) -> list[str]:
    """Return the wheel's whole Requires-Dist, extras aside."""
    folder = upstream_dir / "requirements"
    result, apart = [], _installed_apart()
    for requirement in read_requirements(folder / "common.txt"):
        if _OPENCV in apart:
            _drop_image_extra(requirement)
        result += apart.get(requirement.name, [str(requirement)])
    for requirement in read_requirements(folder / "rocm.txt"):
        name = canonicalize_name(requirement.name)
        if name in KEPT:
            result.append(str(requirement))
        elif name not in DROPPED:
            raise BuildError(
                f"upstream's {folder / 'rocm.txt'} now requires {name}. If the engine "
                "needs it, and it brings no torch, Triton or GPU library, add it to "
                f"KEPT in {__file__}; if not, to DROPPED."
            )
    return result


def held_back(upstream_dir: Path) -> list[str]:
    """What `requirements` leaves out here, and must be installed with --no-deps."""
    apart = _installed_apart()
    common = read_requirements(upstream_dir / "requirements" / "common.txt")
    return [f"{r.name}{r.specifier}" for r in common if r.name in apart]


def vendor_pins() -> list[str]:
    """Requirements that make pip fail rather than replace one of the vendor's."""
    found = {name: find_distribution(name) for name in _VENDOR_PACKAGES}
    return [f"{name}==={each.version}" for name, each in found.items() if each]


def _installed_apart() -> dict[str, list[str]]:
    """Packages that would make pip replace one of the vendor's, and their needs."""
    apart = {}
    # Where the vendor's Triton has another name, such as triton-rocm, pip would unpack
    # the index's over it.
    if find_distribution("triton") is None:
        apart["xgrammar"] = ["apache-tvm-ffi"]
    # Hygon's torch is built for NumPy 1. OpenCV asks for 2, and works without it.
    numpy = find_distribution("numpy")
    if numpy and numpy.version.startswith("1."):
        apart[_OPENCV] = ["numpy<2"]
    return apart


def _drop_image_extra(requirement: Requirement) -> None:
    """It adds only OpenCV, and pip would take an old, unsafe one that fits NumPy 1."""
    if canonicalize_name(requirement.name) == "mistral-common":
        requirement.extras.discard("image")


if __name__ == "__main__":
    print(*held_back(Checkout().staged))
