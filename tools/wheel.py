"""Build the selected target's wheel into dist/, and print its path."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from setuptools import build_meta

from tools.base.checkout import Checkout
from tools.base.failure_report import reporting


def build_wheel(checkout: Checkout) -> Path:
    dist = checkout.root / "dist"
    dist.mkdir(exist_ok=True)
    checkout.build.mkdir(exist_ok=True)
    os.chdir(checkout.root)
    # Built aside, so that dist/ never holds half a wheel.
    with tempfile.TemporaryDirectory(dir=checkout.build) as scratch:
        name = build_meta.build_wheel(scratch)
        return Path(scratch, name).replace(dist / name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheel", description=__doc__)
    parser.parse_args()
    # Standard output carries the path alone, for `make check-sm70` to read.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as result:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        print(build_wheel(Checkout()), file=result)


if __name__ == "__main__":
    with reporting():
        main()
