"""A gcc whose libraries load on any Linux with glibc 2.28, wherever it runs.

It is conda-forge's gcc 12, which every CUDA 12 accepts, with glibc 2.28's headers,
which CUDA 12's do not clash with. Its programs need no root and no system compiler.
"""

import hashlib
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools.base import conda
from tools.base.cache import cache_dir, create_once

_TRIPLE = "x86_64-conda-linux-gnu"
_GCC = ("gcc_impl_linux-64=12", "gxx_impl_linux-64=12", "sysroot_linux-64=2.28")
# The newest whose symbol versions manylinux_2_28 allows.
_OLD_LIBSTDCXX = ("libstdcxx-ng=7",)
_DRIVERS = {"cc": "gcc", "gcc": "gcc", "c++": "g++", "g++": "g++"}


@dataclass(frozen=True)
class PortableGcc:
    prefix: Path
    programs: Path  # gcc, g++ and binutils, under their usual names

    @property
    def cxx(self) -> Path:
        return self.programs / "g++"

    @property
    def sysroot(self) -> Path:
        return self.prefix / _TRIPLE / "sysroot"


def install() -> PortableGcc:
    """Fetch the compiler into the cache, unless it is there."""
    prefix = conda.install("gcc", _GCC)
    old_libstdcxx = conda.install("libstdcxx", _OLD_LIBSTDCXX) / "lib/libstdc++.so.6"
    # Named for its flags, so that a change to them reconfigures every build.
    recipe = repr(
        [_flags(prefix, Path()), _link_spec(Path()), _libstdcxx(old_libstdcxx)]
    )
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    folder = cache_dir() / "portable-gcc" / digest[:12]
    create_once(folder, lambda partial: _write(partial, folder, prefix, old_libstdcxx))
    return PortableGcc(prefix, folder / "bin")


def _flags(prefix: Path, folder: Path) -> list[str]:
    return [
        f"-specs={folder}/specs",
        f"-idirafter{folder}/include",
        # Asserts in the standard headers would name this machine's cache.
        f"-ffile-prefix-map={prefix}/=",
    ]


def _link_spec(folder: Path) -> str:
    """As flags, these would make `gcc -v` try to link."""
    libraries = f"{folder}/lib".replace(" ", "\\ ")
    # Each library keeps its copy of the newer parts of libstdc++ to itself.
    return f"*link:\n+ -L{libraries} --exclude-libs libstdc++.a\n\n"


def _libstdcxx(old_libstdcxx: Path) -> str:
    """What the old library lacks is linked statically, as in the manylinux images.

    The rest stays shared: with a second copy of the locales, streams crash.
    """
    return f'GROUP("{old_libstdcxx}" -l:libstdc++.a)\n'


def _write(partial: Path, folder: Path, prefix: Path, old_libstdcxx: Path) -> None:
    for name in ("bin", "include", "lib"):
        (partial / name).mkdir(parents=True)
    # gcc's built-in specs, since conda's own add its prefix to every RPATH.
    gcc = prefix / "bin" / f"{_TRIPLE}-gcc"
    specs = subprocess.check_output([gcc, "-dumpspecs"], text=True)
    (partial / "specs").write_text(specs + _link_spec(folder))
    (partial / "lib" / "libstdc++.so").write_text(_libstdcxx(old_libstdcxx))
    # Debian's Python.h includes <x86_64-linux-gnu/python3.N/pyconfig.h>.
    (partial / "include/x86_64-linux-gnu").symlink_to("/usr/include/x86_64-linux-gnu")
    for binutil in (prefix / _TRIPLE / "bin").iterdir():
        (partial / "bin" / binutil.name).symlink_to(binutil)
    for name, driver in _DRIVERS.items():
        command = [f"{prefix}/bin/{_TRIPLE}-{driver}", *_flags(prefix, folder)]
        script = partial / "bin" / name
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        script.chmod(0o755)
