"""Reach a package index as pip does, and say what went wrong when it fails."""

import os
import ssl
from collections.abc import Mapping
from functools import partial
from typing import Any

import httpx2
from requests.utils import get_environ_proxies, select_proxy
from unearth.collector import LinkCollectError
from unearth.fetchers import PyPIClient

from tools.base.network import status_may_pass, with_retries

_HINTS = {
    401: "the user or password is missing or wrong",
    403: "it refuses access",
    407: "the proxy's user or password is missing or wrong",
}
_CERTIFICATE_HINT = "set PIP_CERT to the certificates that your network uses"


class IndexClient(PyPIClient):
    """`faults` says why each page that could not be read was passed over."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        trusted = settings.get("trusted-host", "").split()
        timeout = settings.get("timeout") or settings.get("default-timeout") or 30
        super().__init__(
            trusted_hosts=trusted,
            # unearth's own transport for a trusted host would bypass the proxy.
            mounts={f"all://{host}": _Transport(settings, False) for host in trusted},
            transport=_Transport(settings, True),
            follow_redirects=True,
            timeout=float(timeout),
        )
        self.faults: dict[str, str] = {}

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = super().send(request, **options)
        if response.is_error:
            response.close()
            response.raise_for_status()
        return response

    def request(self, method: str, url: Any, **options: Any) -> httpx2.Response:
        """Read a page. One index that is down does not hide the others' files."""
        attempt = partial(super().request, method, url, **options)
        try:
            return with_retries(attempt, may_pass, describe)
        except httpx2.HTTPError as error:
            if _status(error) != 404:
                self.faults[str(url)] = describe(error)
            raise LinkCollectError from error


class _Transport(httpx2.BaseTransport):
    """Chooses each request's proxy with the library that pip uses.

    httpx2's own choice fails on a proxy that it would never use, and reads no address
    ranges in no_proxy.
    """

    def __init__(self, settings: Mapping[str, str], verify: bool) -> None:
        self._proxy = settings.get("proxy")
        self._tls = _tls(settings, verify)
        self._by_proxy: dict[str | None, httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url = str(request.url)
        proxy = self._proxy or select_proxy(url, get_environ_proxies(url))
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        if proxy and not proxy.startswith(("http", "socks5")):
            raise httpx2.UnsupportedProtocol(
                f"the proxy {proxy} is not http, https, socks5 or socks5h"
            )
        if proxy not in self._by_proxy:
            self._by_proxy[proxy] = httpx2.HTTPTransport(self._tls, proxy=proxy)
        try:
            return self._by_proxy[proxy].handle_request(request)
        except httpx2.TransportError as error:
            if proxy:
                error.add_note(f"through the proxy {proxy}")
            raise

    def close(self) -> None:
        for transport in self._by_proxy.values():
            transport.close()


def _tls(settings: Mapping[str, str], verify: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    bundle = settings.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE")
    for file, load in (
        (bundle, context.load_verify_locations),
        (settings.get("client-cert"), context.load_cert_chain),
    ):
        try:
            if file:
                load(file)
        except OSError as error:
            raise OSError(f"cannot read the certificates in {file}: {error}") from error
    return context


def may_pass(error: Exception) -> bool:
    if status := _status(error):
        return status_may_pass(status)
    lasting = isinstance(error, httpx2.UnsupportedProtocol) or _is_distrusted(error)
    return isinstance(error, httpx2.TransportError) and not lasting


def describe(error: Exception) -> str:
    assert isinstance(error, httpx2.HTTPError)
    url = error.request.url
    if status := _status(error):
        fault = f"{url} answers {status} {httpx2.codes.get_reason_phrase(status)}"
        hint = _HINTS.get(status)
    else:
        route = " ".join([str(url), *getattr(error, "__notes__", [])])
        fault = f"cannot read {route} ({str(error) or type(error).__name__})"
        hint = _CERTIFICATE_HINT if _is_distrusted(error) else None
    return f"{fault}: {hint}" if hint else fault


def _status(error: Exception) -> int:
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code
    return 0


def _is_distrusted(error: Exception) -> bool:
    return "certificate" in str(error).lower()
