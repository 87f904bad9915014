"""Parts of ROCm from Debian's archive, for a compile check of a whole wheel.

They are fetched through a separate apt state and unpacked into the cache: no root is
needed, and the machine's own packages are left alone.
"""

import argparse
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tools.base.cache import cache_dir, create_once, remove
from tools.base.commands import announce, require, run
from tools.base.errors import BuildError

_PACKAGES = (
    *("libamdhip64-dev", "libhipblas-common-dev", "libhipblas-dev", "libhipcub-dev"),
    *("librocblas-dev", "librocprim-dev", "librocthrust-dev"),
)
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def rocm_headers(mirror: str | None = None) -> Path:
    """Return a folder that holds hip/, hipcub/ and the rest, fetching it once."""
    # No release is named, because ROCm moves from the one suite to the other; only
    # headers are used, so any recent one will do.
    suites = ("experimental", "unstable")
    return _unpack("rocm-headers", _PACKAGES, suites, mirror) / "usr" / "include"


def rocm_for_clang_17(mirror: str | None = None) -> tuple[Path, Path]:
    """ROCm 6's headers, as DTK's are, and device libraries that clang 17 can read."""
    packages = (*_PACKAGES, "rocm-device-libs-17")
    folder = _unpack("rocm-for-clang-17", packages, ("testing", "trixie"), mirror)
    return folder / "usr/include", next(folder.glob("usr/lib/**/amdgcn/bitcode"))


def _unpack(
    name: str, packages: Sequence[str], suites: Sequence[str], mirror: str | None
) -> Path:
    """apt takes each package from the first of `suites` that has it."""
    return create_once(
        cache_dir() / name,
        lambda partial: _fetch(partial, packages, suites, mirror or _own_mirror()),
    )


def _own_mirror() -> str:
    query = ["indextargets", "--format=$(REPO_URI)", "Label: Debian"]
    listed = subprocess.run(
        [require("apt-get", "apt"), *query], capture_output=True, text=True
    ).stdout.split()
    if not listed:
        raise BuildError(
            "a compile check of the whole wheel takes ROCm's headers from Debian, and "
            "apt lists no Debian mirror. On Debian, run `apt-get update`. Elsewhere, "
            "install debian-archive-keyring and name a mirror once: "
            "`python -m tools.hip.debian --mirror URL`."
        )
    return listed[0]


def _fetch(
    partial: Path, packages: Sequence[str], suites: Sequence[str], mirror: str
) -> None:
    announce(f"Fetching ROCm's headers from {mirror}")
    state = partial / "apt"
    (state / "lists" / "partial").mkdir(parents=True)
    (state / "sources.list").write_text(
        "".join(f"deb [signed-by={_KEYRING}] {mirror} {s} main\n" for s in suites)
    )
    settings = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "none",
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": "/dev/null",
        "Dir::Cache": state,
        "APT::Default-Release": suites[0],
        "APT::Update::Error-Mode": "any",
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    failure = f"apt cannot fetch ROCm's headers from {mirror}. Its message is above."
    run([*apt, "update"], failure=failure)
    run(["env", f"--chdir={state}", *apt, "download", *packages], failure=failure)
    for package in state.glob("*.deb"):
        run(["dpkg-deb", "-x", package, partial], failure=f"cannot unpack {package}.")
    remove(state)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.hip.debian")
    parser.add_argument("--mirror", help="of Debian's archive; by default apt's own")
    mirror = parser.parse_args().mirror
    print(rocm_headers(mirror), *rocm_for_clang_17(mirror), sep="\n")


if __name__ == "__main__":
    main()
