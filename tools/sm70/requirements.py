"""The sm70 wheel's requirements, as changes to those of upstream's CUDA wheel."""

from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from tools.base.errors import BuildError
from tools.base.requirement_files import read_requirements

# PyTorch publishes no later release with sm70 code.
LAST_TORCH = (2, 14)
# The default builds of these are for CUDA 13, and have no sm70 code. The local version
# makes pip fail on them, instead of installing a torch that cannot use the card.
TORCH_BUILDS = {
    "torch": "2.14.0+cu126",
    "torchaudio": "2.11.1+cu126",
    "torchvision": "0.29.2+cu126",
}
KEPT = frozenset({"fastsafetensors", "instanttensor", "numba", "nvtx"})
DROPPED = {
    "apache-tvm-ffi": "launches FlashInfer, TileLang and CuTe DSL kernels",
    "flashinfer-python": "needs sm75",
    "humming-kernels": "needs sm75, and pulls in CUDA 13",
    "nvidia-cudnn-frontend": "serves FlashInfer's cuDNN attention",
    "nvidia-cutlass-dsl": "needs sm80, and pulls in CUDA 13",
    "pynvvideocodec": "an optional video decoder, not known to run on Volta",
    "quack-kernels": "needs sm90",
    "tilelang": "runs nvcc at run time, for kernels that need newer cards",
    "tokenspeed-mla": "needs sm100",
    "torchcodec": "an optional decoder whose default build links CUDA 13",
}


def requirements(upstream_dir: Path) -> list[str]:
    """Return the wheel's whole Requires-Dist, extras aside."""
    require_torch_for_volta(upstream_dir)
    folder = upstream_dir / "requirements"
    result = [str(common) for common in read_requirements(folder / "common.txt")]
    problems = []
    for requirement in read_requirements(folder / "cuda.txt"):
        name = canonicalize_name(requirement.name)
        if build := TORCH_BUILDS.get(name):
            result.append(f"{name}=={build}")
            if not requirement.specifier.contains(Version(build).public):
                problems.append(
                    f"upstream now requires {requirement}, but sm70 takes {build}. "
                    f"Move TORCH_BUILDS in {__file__} with it."
                )
        elif name in KEPT:
            result.append(str(requirement))
        elif name not in DROPPED:
            problems.append(
                f"upstream's {folder / 'cuda.txt'} now requires {name}. If it works "
                f"on Volta with CUDA 12, add it to KEPT in {__file__}; if not, to "
                "DROPPED."
            )
    if problems:
        raise BuildError("\n".join(problems))
    return result


def require_torch_for_volta(upstream_dir: Path) -> None:
    """Refuse an upstream release that needs a torch which cannot use a V100."""
    for requirement in read_requirements(upstream_dir / "requirements" / "cuda.txt"):
        if requirement.name == "torch" and any(
            bound.operator[0] in "=>~"
            and Version(bound.version.removesuffix(".*")).release[:2] > LAST_TORCH
            for bound in requirement.specifier
        ):
            raise BuildError(
                f"upstream now requires {requirement}, and {LAST_TORCH[0]}."
                f"{LAST_TORCH[1]} is the last torch with a Volta build, so the fork "
                "cannot move to this release. If a later torch has sm70 code after "
                f"all, raise LAST_TORCH in {__file__}."
            )
