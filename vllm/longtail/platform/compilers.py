"""Let Triton and torch.compile find the compiler that the build fetched."""

import os
import shutil
import sys
from pathlib import Path


def expose_fetched_compiler() -> None:
    """The build links it beside Python, which is on PATH only in an active venv."""
    folder = str(Path(sys.executable).parent)
    for name in ("gcc", "g++"):
        if not shutil.which(name) and shutil.which(name, path=folder):
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
