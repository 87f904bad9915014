"""Follow the README on fresh Debian systems, and build and check the sm70 wheel there.

It needs root and debootstrap, and checks the last commit. A system that fails is
kept, and the next run goes on in it.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools.base.cache import create_once, remove
from tools.base.checkout import Checkout
from tools.base.commands import announce, require, run
from tools.base.errors import BuildError
from tools.base.network import with_retries

# All that the README asks for.
_BASE = ("ca-certificates", "git", "make", "python3", "python3-venv")
# Debian's release, and further packages.
SYSTEMS = {
    "debian-11": ("bullseye", ()),
    "debian-13": ("trixie", ()),
    "debian-13-gcc": ("trixie", ("g++", "python3-dev")),
}
# How this machine reaches its mirrors.
_NETWORK_FILES = ("etc/hosts", "etc/resolv.conf", "etc/ssl/certs/ca-certificates.crt")
_PASSED_ON = re.compile(r"(PIP|HF|CONDA|SSL|REQUESTS)_.*|.*_PROXY|MAX_JOBS", re.I)
# The mounts end with the command, so removing a system never reaches through one.
_ENTER = """
root=$1 command=$2; shift 2
for folder in /dev /sys "$@"; do
  mkdir -p "$root$folder" && mount --rbind "$folder" "$root$folder" || exit
done
mount -t proc proc "$root/proc" && exec chroot "$root" sh -c "cd /src && $command"
"""
_WHEEL_TAG = "manylinux_2_28_x86_64"


@dataclass(frozen=True)
class System:
    root: Path
    shared: Sequence[Path]

    def command(self, line: str) -> list[str | Path]:
        enter = ["unshare", "--mount", "sh", "-c", _ENTER, "sh"]
        return [*enter, self.root, line, *self.shared]

    @staticmethod
    def environment() -> dict[str, str]:
        return {
            **{k: v for k, v in os.environ.items() if _PASSED_ON.fullmatch(k)},
            "HOME": "/root",
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            # Each system fetches its own copy of the compilers.
            "CCACHE_COMPILERCHECK": "content",
        }

    def run(self, line: str) -> None:
        failure = f"`{line}` failed in {self.root}."
        run(self.command(line), env=self.environment(), failure=failure)


def install(name: str, root: Path) -> None:
    suite, extra = SYSTEMS[name]
    options = ["--variant=minbase", f"--include={','.join([*_BASE, *extra])}"]
    announce(f"Installing {name} into {root}")
    create_once(
        root,
        lambda folder: run(
            [require("debootstrap", "debootstrap"), *options, suite, folder],
            failure=f"debootstrap could not install {name}.",
            quiet=True,
        ),
    )
    if (root / "usr/bin/cc").is_symlink() != bool(extra):
        raise BuildError(f"{root} is not {name}: check its compiler, and delete it.")
    for file in _NETWORK_FILES:
        shutil.copyfile(Path("/", file), root / file)
    git = ["git", "-C", str(root / "src")]
    (root / "src").mkdir(exist_ok=True)
    for step in (["init"], ["fetch", str(Checkout().root)], ["checkout", "FETCH_HEAD"]):
        run([*git, *step], failure=f"cannot clone into {root}.", quiet=True)


def chat(system: System) -> str:
    """Run `make serve`, and say what it answered and how long after the build."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with subprocess.Popen(
        system.command(f"make serve PORT={port}"),
        env=system.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as server:
        try:
            built_at = time.monotonic()
            for line in server.stdout or ():
                print(line, end="", flush=True)
                if line.startswith(".venv/bin/vllm serve"):
                    built_at = time.monotonic()
                if "Application startup complete" in line:
                    # It says so just before it listens.
                    answer = with_retries(partial(_ask, port), _is_refused)
                    seconds = time.monotonic() - built_at
                    return f"{answer!r}, {seconds:.0f} s after the build"
            raise BuildError(f"`make serve` stopped in {system.root}.")
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _is_refused(error: Exception) -> bool:
    return isinstance(getattr(error, "reason", None), ConnectionRefusedError)


def _ask(port: int) -> str:
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"messages": [question], "temperature": 0, "max_tokens": 16}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=300) as response:
        answer: str = json.load(response)["choices"][0]["message"]["content"]
    if "Paris" not in answer:
        raise BuildError(f"the server's answer is wrong: {answer!r}")
    return answer


def check_wheels(system: System) -> list[str]:
    remove(system.root / "src/dist")
    system.run("make wheel TARGET=cpu")
    system.run(".venv/bin/python -m tools.wheel_check dist/*.whl")
    system.run("make wheel TARGET=sm70")
    system.run("make check-sm70")
    wheels = sorted(path.name for path in system.root.glob("src/dist/*.whl"))
    for wheel in wheels:
        if _WHEEL_TAG not in wheel:
            raise BuildError(f"{wheel} is not {_WHEEL_TAG}.")
    return wheels


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.check_systems", description=__doc__
    )
    parser.add_argument("--system", action="append", choices=SYSTEMS, help="only this")
    parser.add_argument(
        "--share",
        action="append",
        default=[],
        type=lambda folder: Path(folder).resolve(),
        metavar="FOLDER",
        help="mount this folder at the same place in each system, such as ccache's",
    )
    arguments = parser.parse_args()
    if os.geteuid():
        raise BuildError("chroot needs root. Run this with sudo.")
    results = []
    for name in arguments.system or SYSTEMS:
        system = System(Checkout().build / "systems" / name, arguments.share)
        install(name, system.root)
        results.append(f"{name} answered {chat(system)}")
        results += [f"{name} built {wheel}" for wheel in check_wheels(system)]
        remove(system.root)
    print("\n".join(results))


if __name__ == "__main__":
    main()
