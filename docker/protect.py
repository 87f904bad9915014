"""Make pip fail, in this environment, rather than replace vLLM or its torch."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import distributions
from pathlib import Path

# torch is only as good as the builds of Triton and of the GPU libraries beside it.
_PROTECTED = re.compile(
    r"vllm|torch(audio|vision)?|(pytorch-)?triton(-rocm)?|rocm(-sdk-.*)?"
    r"|nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cufile|curand|cusolver"
    r"|cusparse(lt)?|nccl|nvjitlink|nvshmem)(-cu\d+)?"
)
_FLOORS = Path(__file__).with_name("constraints.txt")


def installed_versions() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in distributions():
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        versions.setdefault(name, package.version)  # The first is the one imported.
    return versions


def pins(versions: Mapping[str, str], unless: Iterable[str]) -> list[str]:
    # A torch that comes with NumPy 1, as Hygon's does, cannot convert to NumPy 2.
    numpy = ["numpy<2\n"] if versions.get("numpy", "").startswith("1.") else []
    return numpy + [
        # ==2.14.1 would also admit 2.14.1+cpu.
        f"{name}{'==' if '+' in version else '==='}{version}\n"
        for name, version in sorted(versions.items())
        if _PROTECTED.fullmatch(name) and name not in unless
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to write pip's constraints")
    parser.add_argument(
        "--only-torch", action="store_true", help="for use before vLLM is installed"
    )
    arguments = parser.parse_args()
    versions = installed_versions()
    if not arguments.only_torch and "+longtail" not in versions.get("vllm", ""):
        sys.exit(f"error: {sys.executable} has no vLLM Longtail. Install it first.")
    lines = pins(versions, unless=["vllm"] if arguments.only_torch else [])
    file = arguments.file.absolute()
    try:
        file.write_text(_FLOORS.read_text() + "".join(lines))
    except OSError as error:
        sys.exit(f"error: cannot write {file}: {error.strerror}.")
    # As a URL, since pip splits this setting at spaces.
    setting = ["--site", "set", "install.constraint", file.as_uri()]
    sys.exit(subprocess.call([sys.executable, "-m", "pip", "config", *setting]))


if __name__ == "__main__":
    main()
