"""Have setuptools wrap what tools.packaging.package builds."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

from tools.base.cache import locked, remove
from tools.base.commands import announce
from tools.binaries.platform_tag import platform_tag
from tools.packaging.package import Package, build_copy, build_editable

# Our libraries use no Python API, and upstream's only the stable one of this release.
PYTHON_ABI = "cp311"


def setup_arguments(package: Package) -> dict[str, Any]:
    checkout = package.checkout
    libraries: list[Path] = []
    scratch = package.folder / "setuptools"

    class BuildPackage(build_ext):
        def run(self) -> None:
            if self.editable_mode:
                build_editable(package)
            else:
                libraries.extend(build_copy(package, Path(self.build_lib)))
                announce("Packing the wheel")

    class PackWheel(bdist_wheel):
        def run(self) -> None:
            with locked(scratch):
                # setuptools would pack whatever an interrupted build left there.
                remove(scratch)
                super().run()
                remove(scratch)

        def get_tag(self) -> tuple[str, str, str]:
            platform = platform_tag(libraries) if libraries else super().get_tag()[2]
            return PYTHON_ABI, "abi3", platform

    def relative(folder: Path) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder.relative_to(checkout.root))

    readme = checkout.root / "README.md"
    return {
        **asdict(package.metadata),
        "long_description": readme.read_text("utf-8") if readme.exists() else "",
        "long_description_content_type": "text/markdown",
        # One placeholder for all the package, which BuildPackage writes in full.
        "ext_modules": [Extension("vllm._C", sources=[])],
        "packages": [],
        # An editable install then puts this folder on sys.path. An import hook
        # would lose to the checkout's own vllm/ when Python runs from the root.
        "package_dir": {"": relative(checkout.editable)},
        "cmdclass": {"build_ext": BuildPackage, "bdist_wheel": PackWheel},
        "options": {
            "build": {"build_base": relative(scratch)},
            # Kept off sys.path: upstream picks its platform by the version in it.
            "egg_info": {"egg_base": relative(package.folder)},
        },
        # Otherwise each of 4,000 files is logged twice.
        "verbose": 0,
    }
