"""Boost.Context, which switches the host executor's fibers."""

import subprocess
from pathlib import Path

from tools.base import conda
from tools.base.toolchain import cxx_compiler


def cmake_arguments() -> list[str]:
    """Make `find_package(Boost COMPONENTS context)` succeed, fetching Boost if need be.

    The library is the shared one: conda-forge has no other, and Debian's static one is
    not position-independent.
    """
    query = [cxx_compiler(), "-print-file-name=libboost_context.so"]
    found = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    if Path(found).is_absolute():
        return []
    prefix = conda.install("libboost-context-dev", ["libboost-devel=1.86"])
    return [f"-DBoost_ROOT={prefix}"]
