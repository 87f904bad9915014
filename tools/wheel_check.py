"""Check what every target's wheel must get right. Run it where the wheel was built.

A target's machine code has a check of its own, such as tools.checks.sm70_wheel.
"""

import argparse
from pathlib import Path

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.checks.any_wheel import check_wheel


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.wheel_check", description=__doc__
    )
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    if problems := check_wheel(wheel, Checkout()):
        raise BuildError("\n  ".join([f"{wheel} fails its checks:", *problems]))
    print(f"{wheel.name} is well formed, and installs with --no-deps.")


if __name__ == "__main__":
    main()
