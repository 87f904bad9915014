"""Print a release's notes: the command that installs each of its wheels."""

import argparse
import shlex
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from packaging.utils import parse_wheel_filename

from tools.packaging.targets import TARGETS

_BESIDE_VENDORS_TORCH = (
    "Install it in the image that it was built for, then do what "
    "docs/dev/hip-wheels.md says of packages that are installed apart."
)


def release_notes(address: str, wheels: Iterable[str]) -> str:
    """`address` is the folder that the wheels are downloaded from."""
    parts = ["CHANGELOG.md has the changes and any upgrade step."]
    for wheel in wheels:
        local_version = parse_wheel_filename(wheel)[1].local or ""
        target = TARGETS[local_version.split(".")[1]]
        command = ["pip", "install", f"{address}/{quote(wheel)}"]
        if target.torch_index:
            command += ["--extra-index-url", target.torch_index]
        parts.append(f"### `{target.name}`: {target.hardware}")
        if target.vendor_torch:
            parts.append(_BESIDE_VENDORS_TORCH)
        parts.append(f"```sh\n{shlex.join(command)}\n```")
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.release_notes", description=__doc__
    )
    parser.add_argument("address", help="of the folder that the wheels will be in")
    parser.add_argument("wheels", nargs="+", type=Path)
    args = parser.parse_args()
    print(release_notes(args.address, (wheel.name for wheel in args.wheels)))


if __name__ == "__main__":
    main()
