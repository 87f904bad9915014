"""Install conda-forge packages into the cache, with no root and no conda.

The bootstrap fetches a Python with this, so it also runs on Python 3.9, whose last
py-rattler is 0.25.
"""

import asyncio
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.base.cache import cache_dir, create_once, remove
from tools.base.errors import BuildError
from tools.base.network import status_may_pass, with_retries, without_credentials

MIRROR_VARIABLE = "CONDA_CHANNEL_ALIAS"
RETRIES_OF_A_REQUEST = 2


def prefix_of(name: str, specs: Sequence[str]) -> Path:
    """Where `install` puts these packages. It exists only once they are complete."""
    digest = hashlib.sha256("\n".join(sorted(specs)).encode()).hexdigest()
    return cache_dir() / "conda" / f"{name}-{digest[:12]}"


def install(name: str, specs: Sequence[str]) -> Path:
    """Return a prefix that holds `specs` (such as "ccache=4") and what they need."""
    prefix = prefix_of(name, specs)

    def create(link: Path) -> None:
        channel, wanted = _channel(), ", ".join(specs)
        print(f"Installing {wanted} from conda-forge into {prefix}", file=sys.stderr)
        # Packages embed the folder they are installed in, so it cannot be renamed once
        # it is complete. A link to it can.
        files = prefix.with_name(f"{prefix.name}.files")
        remove(files)
        try:
            with_retries(
                lambda: asyncio.run(_install(channel, specs, files)), _may_pass
            )
        except Exception as error:  # rattler's errors share no narrower base class
            remove(files)
            message = f"cannot install {wanted} from {channel}: {error}\n"
            raise BuildError(without_credentials(message) + _remedy(error)) from None
        link.symlink_to(files.name)

    return create_once(prefix, create)


def _channel() -> str:
    """conda-forge, at the mirror that conda's own variable names, if any."""
    mirror = os.environ.get(MIRROR_VARIABLE)
    if not mirror:
        return "conda-forge"
    if not re.match(r"(https?|file)://|/", mirror):
        raise BuildError(
            f"{MIRROR_VARIABLE} is not a URL or an absolute path. Start it with "
            "https://, or unset it."
        )
    return f"{mirror.rstrip('/').removesuffix('/conda-forge')}/conda-forge"


async def _install(channel: str, specs: Sequence[str], folder: Path) -> None:
    # Imported here so that looking a prefix up needs only the standard library.
    import rattler
    from rattler.networking import RetryMiddleware

    downloads = cache_dir() / "conda" / "downloads"
    # It retries a refused request, but not a download that breaks off.
    client = rattler.Client([RetryMiddleware(RETRIES_OF_A_REQUEST)])

    async def solve(sharded: bool) -> list[rattler.RepoDataRecord]:
        config = rattler.SourceConfig(sharded_enabled=sharded)
        return await rattler.solve(
            [channel],
            specs,
            gateway=rattler.Gateway(downloads / "index", config, client=client),
            virtual_packages=rattler.VirtualPackage.detect(),
        )

    try:
        records = await solve(sharded=True)
    except Exception as error:
        # Mirrors without the sharded index answer 403 and more, and rattler falls back
        # to the whole index only after a 404.
        if "shards" not in str(error):
            raise
        records = await solve(sharded=False)
    await rattler.install(
        records,
        target_prefix=folder,
        cache_dir=downloads / "packages",
        client=client,
        show_progress=sys.stderr.isatty(),
    )


def _status(error: Exception) -> int:
    """The HTTP status, or 0. rattler's errors hold only text."""
    found = re.search(r"HTTP status \w+ error \((\d{3})", str(error))
    return int(found[1]) if found else 0


def _may_pass(error: Exception) -> bool:
    if status := _status(error):
        return status_may_pass(status)
    broken = re.search("sending request|response body", str(error))
    return bool(broken) and "certificate" not in str(error)


def _remedy(error: Exception) -> str:
    mirror = "a mirror that has conda-forge/ under its URL"
    if _status(error) in (401, 403):
        return (
            f"The server refuses access. Set {MIRROR_VARIABLE} to {mirror}, with the "
            "right user and password in the URL if it needs them."
        )
    if "certificate" in str(error):
        return (
            "Set SSL_CERT_FILE to the certificates that your network uses, or "
            f"{MIRROR_VARIABLE} to {mirror}."
        )
    if _may_pass(error):
        return (
            "Retrying did not help. Check the network and the proxy and run the "
            f"command again, or set {MIRROR_VARIABLE} to {mirror}."
        )
    if "os error" in str(error):
        return f"Make room in {cache_dir()}, or set XDG_CACHE_HOME to another folder."
    return f"If the server lacks these packages, set {MIRROR_VARIABLE} to {mirror}."
