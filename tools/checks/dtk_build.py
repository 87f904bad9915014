"""Build a whole Hygon wheel against the fake DTK, with a clang 17 as DTK has.

The wheel is checked and then deleted, since it would run on no card.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tools.base import conda
from tools.base.cache import locked, remove
from tools.base.checkout import Checkout
from tools.base.commands import run
from tools.base.errors import BuildError
from tools.checks.hip_wheel import check_wheel
from tools.extensions import exclusions
from tools.extensions.language import HIP
from tools.hip import debian, fake_dtk, toolkit

_TARGET = "gfx928"
_CLANG_17 = ("clang-17=17.0", "clang-tools=17.0", "lld=17.0", "llvm-tools=17.0")
_BUILD = "import sys, setuptools.build_meta as b; b.build_wheel(sys.argv[1])"


def clang_17() -> toolkit.Toolkit:
    """The public compiler that is nearest to DTK's."""
    cross = toolkit.cross_toolkit(toolkit.install())
    if isinstance(cross, str):
        raise BuildError(f"the cross compiler {cross}.")
    programs = conda.install("hip-clang17", _CLANG_17) / "bin"
    headers, device_libraries = debian.rocm_for_clang_17()
    return replace(
        cross,
        compiler=programs / "clang-17",
        headers=headers,
        device_libraries=device_libraries,
        host_flags=(*cross.host_flags, "--driver-mode=g++"),
    )


def install_fake(folder: Path) -> dict[str, str]:
    """Return the variables that make a build use it."""
    base = clang_17()
    remove(folder)
    fake_dtk.install_toolkit(folder / "dtk", base)
    fake_dtk.install_torch(folder / "site", base)
    return {"ROCM_PATH": str(folder / "dtk"), "PYTHONPATH": str(folder / "site")}


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m tools.checks.dtk_build", description=__doc__
    ).parse_args()
    checkout = Checkout()
    folder = checkout.build / "fake-dtk"
    with locked(folder), tempfile.TemporaryDirectory(dir=checkout.build) as scratch:
        os.environ.update(install_fake(folder), LONGTAIL_TARGET=_TARGET)
        os.chdir(checkout.root)
        failure = "the build fails against the fake DTK. Its message is above."
        run([sys.executable, "-c", _BUILD, scratch], failure=failure)
        (wheel,) = Path(scratch).glob("*.whl")
        table = exclusions.load(HIP)
        if problems := check_wheel(wheel, table, code_for=fake_dtk.NEAREST_CHIP):
            raise BuildError(
                "\n  ".join([f"{wheel.name} fails its checks:", *problems])
            )
    print(f"{wheel.name} builds with clang 17. It has not met the real DTK.")


if __name__ == "__main__":
    main()
