"""Download one file from the package indexes that pip is configured to use."""

import ast
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import httpx2
from tqdm import tqdm
from unearth import Link, PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.collector import is_secure_origin
from unearth.errors import HashMismatchError, UnpackError

from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.base.index_client import IndexClient, describe, may_pass
from tools.base.network import with_retries, without_credentials

_SECTIONS_WEAKEST_FIRST = ("global", "install", ":env:")
_TRUE = ("1", "on", "true", "y", "yes")


class Unavailable(Exception):
    """The file could not be had. The caller knows the remedy."""

    def __init__(self, reason: str) -> None:
        super().__init__(without_credentials(reason))


def download(requirement: str, accept: Callable[[str], bool], folder: Path) -> Path:
    """Return the best file for `requirement` whose name `accept` takes.

    It is downloaded into `folder`, unless the index is a local one.
    """
    settings = pip_settings()
    try:
        with IndexClient(settings) as client:
            finder = _finder(settings, client)
            for package in finder.find_matches(requirement):
                if accept(package.link.filename):
                    return _download(finder, package.link, folder)
            raise Unavailable(_why_not_found(finder, client))
    except HashMismatchError as error:
        raise Unavailable("the download does not match the index's hash") from error
    except httpx2.HTTPError as error:
        raise Unavailable(describe(error)) from None
    except (httpx2.InvalidURL, UnpackError, OSError, ValueError) as error:
        raise Unavailable(str(error)) from None


def _download(finder: PackageFinder, link: Link, folder: Path) -> Path:
    def attempt() -> Path:
        try:
            return _download_with_progress(finder, link, folder)
        except httpx2.HTTPError:
            # Where the index gives no hash, unearth would take the part for the whole.
            (folder / link.filename).unlink(missing_ok=True)
            raise

    announce(f"Downloading {link.filename}")
    return with_retries(attempt, may_pass, describe)


def _download_with_progress(finder: PackageFinder, link: Link, folder: Path) -> Path:
    # A log gets every redrawing of the bar, so they are kept few.
    with tqdm(unit="B", unit_scale=True, delay=1, mininterval=2) as bar:

        def report(link: Link, completed: int, total: int | None) -> None:
            bar.total = total
            bar.update(completed - bar.n)

        return finder.download(link, folder, None, report)


def _why_not_found(finder: PackageFinder, client: IndexClient) -> str:
    lacking, reasons = [], list(client.faults.values())
    for url in (source["url"] for source in finder.sources):
        if url.startswith("http:") and not is_secure_origin(finder.session, Link(url)):
            reasons.append(f"{url} needs https, or its host in PIP_TRUSTED_HOST")
        elif not any(page.startswith(url.rstrip("/")) for page in client.faults):
            lacking.append(url)
    if lacking or not reasons:
        reasons.append(f"it is not in {', '.join(lacking) or 'any index'}")
    return "; ".join(reasons)


def pip_settings() -> dict[str, str]:
    """What `pip install` would take from its configuration files and variables."""
    listing = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True
    )
    if listing.returncode:
        complaint = without_credentials((listing.stderr or listing.stdout).strip())
        raise BuildError(
            f"`pip config list` failed: {complaint}\n"
            "Repair pip's configuration, then run the command again."
        )
    settings = {}
    for section in _SECTIONS_WEAKEST_FIRST:
        for line in listing.stdout.splitlines():
            key, _, value = line.partition("=")
            # pip passes over an empty value, such as an unused argument of an image.
            if key.startswith(f"{section}.") and value != "''":
                settings[key.removeprefix(f"{section}.")] = ast.literal_eval(value)
    return settings


def _finder(settings: Mapping[str, str], client: IndexClient) -> PackageFinder:
    # Not every index has every package, and unearth warns of each that does not.
    logging.getLogger("unearth").setLevel(logging.ERROR)
    finder = PackageFinder(
        client,  # type: ignore[arg-type]  # unearth's client fails its own protocol
        index_urls=settings.get("index-url", "").split(),
    )
    for url in settings.get("extra-index-url", "").split():
        finder.add_index_url(url)
    if settings.get("no-index", "").lower() in _TRUE:
        finder.sources.clear()
    client.auth = MultiDomainBasicAuth(
        prompting=False, index_urls=[source["url"] for source in finder.sources]
    )
    for place in map(os.path.expanduser, settings.get("find-links", "").split()):
        if "://" in place or Path(place).exists():
            finder.add_find_links(place)
    return finder
