"""What the build needs to know about the sm70 target."""

from pathlib import Path

from tools.base import conda
from tools.sm70 import toolkit


def cmake_arguments() -> list[str]:
    """Check the toolchain, and return the arguments that make CMake use it."""
    return [
        *toolkit.cmake_arguments(toolkit.provide_toolkit().nvcc),
        f"-DCUTLASS_INCLUDE_DIR={cutlass_headers()}",
    ]


def cutlass_headers() -> Path:
    """Return CUTLASS's include folder, which upstream would clone from a git host."""
    return conda.install("cutlass", ["cutlass=4.3"]) / "include"
