"""Drive CMake and Ninja, through ccache."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cmake
import ninja

from tools.base import toolchain
from tools.base.cache import link, remove
from tools.base.checkout import Checkout
from tools.base.commands import announce, run
from tools.base.errors import CommandError
from tools.packaging.libtorch import Torch
from tools.packaging.recipes import Recipe

_CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
_NINJA = Path(ninja.BIN_DIR, "ninja")


@dataclass(frozen=True)
class CMakeProject:
    source: Path
    folder: Path
    compiler: str
    arguments: Sequence[str]
    # Whatever else makes every object stale when it changes.
    inputs: Sequence[str] = ()

    def build(self) -> None:
        """Configure if anything about the set-up changed, then compile."""
        jobs = toolchain.job_count()
        # Hashing paths relative to the checkout lets every clone share objects.
        env = {
            **os.environ,
            "CCACHE_BASEDIR": str(Checkout().root),
            "CCACHE_NOHASHDIR": "1",
        }
        configure = self._configure_command()
        stamp = self.folder / "configured.json"
        settings = json.dumps([*configure, *self.inputs])
        if not stamp.exists() or stamp.read_text() != settings:
            toolchain.check_host_tools(self.compiler)
            remove(self.folder)
            failure = "CMake could not configure the build. Its message is above."
            run(configure, env=env, quiet=True, failure=failure)
            stamp.write_text(settings)
        try:
            run(
                [_NINJA, "-C", self.folder, f"-j{jobs}"],
                env=env,
                errors_on_stdout=True,
                failure="the compile failed; the compiler's message is above. If it "
                "was killed for lack of memory, set MAX_JOBS=1. Finished objects are "
                "kept.",
            )
        except CommandError as error:
            error.commands.insert(0, configure)
            raise

    def install(self, prefix: Path) -> list[Path]:
        """Return the installed files, relative to `prefix`."""
        run(
            [_CMAKE, "--install", self.folder, "--prefix", prefix],
            quiet=True,
            failure=f"cannot install into {prefix}. Check that the disk has room.",
        )
        manifest = (self.folder / "install_manifest.txt").read_text().splitlines()
        return [Path(path).relative_to(prefix) for path in manifest]

    def _configure_command(self) -> list[str]:
        ccache = toolchain.find_ccache() or ""
        return [
            str(_CMAKE),
            f"-S{self.source}",
            f"-B{self.folder}",
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_MAKE_PROGRAM={_NINJA}",
            f"-DCMAKE_CXX_COMPILER={self.compiler}",
            f"-DCMAKE_CXX_COMPILER_LAUNCHER={ccache}",
            f"-DCMAKE_CUDA_COMPILER_LAUNCHER={ccache}",
            *self.arguments,
        ]


def compile_target(checkout: Checkout, recipe: Recipe, torch: Torch) -> CMakeProject:
    """Compile upstream's kernels and ours. The caller holds the target's lock."""
    target = recipe.target
    folder = checkout.build / target.name
    target_arguments = recipe.cmake_arguments()
    torch_folder = torch.folder()
    # Through this link the compile commands are the same for every environment.
    torch_link = folder / "torch"
    link(torch_link, torch_folder)
    project = CMakeProject(
        checkout.root,
        folder / "cmake",
        toolchain.cxx_compiler_for(recipe.arch),
        [
            f"-DLONGTAIL_TARGET={target.name}",
            f"-DLONGTAIL_ARCH={recipe.arch}",
            f"-DUPSTREAM_DIR={checkout.staged}",
            f"-DTORCH_DIR={torch_link}",
            f"-DPython_EXECUTABLE={_python()}",
            *target_arguments,
        ],
        inputs=[str(torch_folder), torch.version],
    )
    announce(f"Compiling for {target.name}, against torch {torch.version}")
    project.build()
    return project


def _python() -> Path:
    """One name for a venv's interpreter, so that `python3` does not reconfigure."""
    in_venv = sys.prefix != sys.base_prefix
    return Path(sys.prefix, "bin", "python") if in_venv else Path(sys.executable)
