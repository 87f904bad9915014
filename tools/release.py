"""What .github/workflows/release.yml takes from the table of hardware."""

import argparse
import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from packaging.utils import parse_wheel_filename

from tools.base.errors import BuildError
from tools.base.hardware import table

# Its torch has no CUDA libraries, which saves the cpu image gigabytes.
_CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
_BESIDE_VENDORS_TORCH = (
    "Install it in the image that it was built for, then do what "
    "docs/building.md says of packages that are installed apart."
)


def matrix(base_images: Mapping[str, str]) -> list[dict[str, str]]:
    """The inputs of target.yml for each target that can be built.

    A HIP target is built in its vendor's image, which `base_images` names by toolkit.
    """
    return [
        {
            "target": target.name,
            "dockerfile": f"docker/Dockerfile{'.hip' if target.toolkit.is_hip else ''}",
            "base-image": base_images.get(target.toolkit.name, ""),
            "torch-index": "" if target.chips else _CPU_TORCH_INDEX,
        }
        for target in table.TARGETS.values()
        if not target.toolkit.is_hip or base_images.get(target.toolkit.name)
    ]


def notes(url: str, wheels: Iterable[str]) -> str:
    """`url` is that of the folder that the wheels are downloaded from."""
    parts = ["CHANGELOG.md has the changes and any upgrade step."]
    for wheel in wheels:
        target = table.target_of(str(parse_wheel_filename(wheel)[1]))
        if target is None:
            raise BuildError(f"{wheel} names no target. Build it with `make wheel`.")
        command = ["pip", "install", f"{url}/{quote(wheel)}"]
        if index := target.toolkit.torch_index:
            command += ["--extra-index-url", index]
        parts.append(f"### `{target.name}`: {target.hardware}")
        if target.toolkit.is_hip:
            parts.append(_BESIDE_VENDORS_TORCH)
        parts.append(f"```sh\n{shlex.join(command)}\n```")
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.release", description=__doc__
    )
    commands = parser.add_subparsers(dest="command", required=True)
    jobs = commands.add_parser("matrix", help="print the targets to build, as JSON")
    vendors = {t.toolkit.name for t in table.TARGETS.values() if t.toolkit.is_hip}
    for toolkit in sorted(vendors):
        jobs.add_argument(
            f"--{toolkit}",
            default="",
            metavar="IMAGE",
            help="the vendor's image; without one, this toolkit's targets are left out",
        )
    text = commands.add_parser("notes", help="print how each wheel is installed")
    text.add_argument("url", help="of the folder that the wheels will be in")
    text.add_argument("wheels", nargs="+", type=Path)
    args = parser.parse_args()
    if args.command == "matrix":
        print(json.dumps(matrix({name: getattr(args, name) for name in vendors})))
    else:
        print(notes(args.url, (wheel.name for wheel in args.wheels)))


if __name__ == "__main__":
    main()
