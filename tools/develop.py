"""Bring parts of .venv up to date. A part that is current costs about a second."""

import argparse
import compileall
import sys
from dataclasses import asdict
from pathlib import Path

from packaging.requirements import Requirement

from tools.base import toolchain
from tools.base.errors import BuildError
from tools.base.failure_report import reporting
from tools.base.pip import pip_install
from tools.hip.requirements import held_back, vendor_pins
from tools.packaging import torch_index
from tools.packaging.package import Package, build_editable, prepare

_VENV = Path(sys.prefix)


def install_torch(package: Package) -> None:
    required = package.metadata.install_requires
    if index := package.target.toolkit.torch_index:
        torch_index.install_builds(_VENV, required, index)
    elif not package.recipe.vendor_torch:
        torch = [line for line in required if Requirement(line).name == "torch"]
        pip_install(_VENV, "torch", torch)


def install_requirements(package: Package) -> None:
    required = package.metadata.install_requires
    if package.recipe.vendor_torch:
        required = [*required, *vendor_pins()]
        if apart := held_back(package.checkout.staged):
            pip_install(
                _VENV,
                "held-back packages",
                ["--no-deps", *apart],
            )
    elif package.target.toolkit.torch_index:
        install_torch(package)
    pip_install(_VENV, "requirements", required)


def install_development_tools(package: Package) -> None:
    path = package.checkout.root / "requirements" / "dev.txt"
    pip_install(_VENV, "development tools", [f"--requirement={path}"], path.read_text())


def install_engine(package: Package) -> None:
    if package.torch.for_compile_check:
        raise BuildError(
            f"{package.target.name} needs ROCm and its torch to run, and this machine "
            "has only the cross compiler. `make check-hip` is what that is for."
        )
    # A missing toolchain is better found before gigabytes are downloaded.
    package.recipe.cmake_arguments()
    install_requirements(package)
    # torch may have arrived just now, and is then the one to compile against.
    package = prepare()
    build_editable(package)
    # As pip does. Where Python may not write bytecode, every process would compile it.
    compileall.compile_dir(package.checkout.staged / "vllm", quiet=2)
    options = ["--quiet", "--no-deps", "--no-build-isolation"]
    editable = f"--editable={package.checkout.root}"
    pip_install(_VENV, "vllm", [*options, editable], asdict(package.metadata))


_PARTS = {
    "torch": install_torch,
    "requirements": install_requirements,
    "engine": install_engine,
    "tools": install_development_tools,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.develop", description=__doc__
    )
    parser.add_argument("parts", nargs="+", choices=_PARTS)
    parts = parser.parse_args().parts
    package = prepare()
    toolchain.link_missing_programs(_VENV / "bin")
    for part in parts:
        _PARTS[part](package)


if __name__ == "__main__":
    with reporting():
        main()
