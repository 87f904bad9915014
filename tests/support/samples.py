"""Small GPU libraries for tests. Each takes seconds to compile, so they are cached."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from tools.base.cache import cache_dir, create_once


def compile_once(filename, text, *commands, headers=()):
    """Return a folder in which `commands` have run beside the source. Do not change it.

    `headers` are those that the source includes from outside the compiler's toolkit.
    """
    programs = [Path(shutil.which(command[0])).stat() for command in commands]
    inputs = (
        (filename, text, commands),
        [(program.st_size, program.st_mtime) for program in programs],
        [header.read_bytes() for header in headers],
    )

    def run(folder):
        folder.mkdir(exist_ok=True)
        (folder / filename).write_text(text)
        for command in commands:
            subprocess.run(command, cwd=folder, check=True)

    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    return create_once(cache_dir() / "samples" / digest, run)


def cuda_library(toolkit, text, *flags):
    """Like our extensions, it links CUDA's runtime and does not hold it."""
    runtime = ["-cudart=shared", f"-L{toolkit.library('libcudart.so').parent}"]
    command = [*toolkit.command(), "-shared", "-Xcompiler=-fPIC", *runtime, *flags]
    folder = compile_once("sample.cu", text, [*command, "sample.cu", "-o", "sample.so"])
    return folder / "sample.so"
