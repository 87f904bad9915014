"""Choose the target, stage upstream, compile, and name the wheel: see tools/."""

import sys
from pathlib import Path

from setuptools import setup

# pip learns of requires-python only from this script, and tools/ needs 3.11 itself.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"error: vLLM needs Python 3.11 or newer, not {sys.version.split()[0]}. "
        "`make serve` and `make wheel` fetch one. On a Hygon DCU, use an image with "
        "such a Python (see docs/hygon.md)."
    )

# Build front ends do not put the checkout on sys.path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools.base.failure_report import reporting
from tools.packaging.package import prepare
from tools.packaging.setuptools_glue import setup_arguments

with reporting():
    setup(**setup_arguments(prepare()))
