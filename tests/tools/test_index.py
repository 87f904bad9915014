"""Downloading from package indexes on loopback that fail, ask for a login or hide
behind a proxy."""

import os
from itertools import repeat

import pytest

from tests.tools.mirror import (
    CUT_SHORT,
    HANG_UP,
    self_signed,
    serve_mirror,
    serve_socks,
)
from tools.base import index, network

PAGE, FILE = "/simple/tool/", "tool-1.0.tar.gz"
CONTENT = b"more than the ten bytes of a download that breaks off"
FILES = {PAGE: f'<a href="/{FILE}?key=secret">x</a>'.encode(), f"/{FILE}": CONTENT}


@pytest.fixture
def settings(monkeypatch):
    """pip's settings, which test_fetch.py reads through pip itself."""
    settings = {}
    monkeypatch.setattr(index, "pip_settings", lambda: settings)
    monkeypatch.setattr(network, "PAUSES", (0, 0))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return settings


@pytest.fixture
def mirror(settings):
    with serve_mirror() as mirror:
        mirror.files, mirror.login = dict(FILES), "owner:secret"
        settings["index-url"] = f"{mirror.url(mirror.login)}/simple"
        yield mirror


@pytest.fixture
def other():
    with serve_mirror() as other:
        other.files = dict(FILES)
        yield other


@pytest.fixture
def download(tmp_path):
    return lambda: index.download("tool==1.0", FILE.__eq__, tmp_path).read_bytes()


@pytest.fixture
def refusal(download, capsys):
    def refusal():
        with pytest.raises(index.Unavailable) as raised:
            download()
        assert "secret" not in str(raised.value) + capsys.readouterr().err
        return str(raised.value)

    return refusal


@pytest.mark.parametrize("path", [PAGE, FILE])
@pytest.mark.parametrize("faults", [[503, 429], [HANG_UP], [CUT_SHORT]], ids=str)
def test_a_passing_fault_is_retried(mirror, download, path, faults):
    mirror.faults[path] = iter(faults)
    assert download() == CONTENT
    assert mirror.count(path) == len(faults) + 1


@pytest.mark.parametrize("path", [PAGE, FILE])
@pytest.mark.parametrize(
    ("fault", "words", "requests"),
    [
        (503, "answers 503 Service Unavailable", 3),
        (403, "answers 403 Forbidden: it refuses access", 1),
        (HANG_UP, "Server disconnected", 3),
        (CUT_SHORT, "without sending complete message body", 3),
    ],
)
def test_a_lasting_fault_is_named(mirror, refusal, path, fault, words, requests):
    mirror.faults[path] = repeat(fault)
    message = refusal()
    assert words in message and mirror.address in message
    assert "is not in" not in message
    assert mirror.count(path) == requests


def test_a_wrong_password_is_named(mirror, refusal):
    mirror.login = "owner:another"
    message = refusal()
    assert message.endswith(
        "401 Unauthorized: the user or password is missing or wrong"
    )


def test_an_index_that_is_down_does_not_hide_another(
    mirror, other, settings, download, refusal
):
    mirror.faults[PAGE] = repeat(HANG_UP)
    settings["extra-index-url"] = f"{other.url()}/simple"
    assert download() == CONTENT
    other.files.clear()
    assert refusal().endswith(f"); it is not in {other.url()}/simple")


def test_plain_http_needs_a_trusted_host(other, settings, download, refusal):
    settings |= {"index-url": "http://mirror.invalid/simple", "proxy": other.url()}
    assert refusal().endswith("needs https, or its host in PIP_TRUSTED_HOST")
    settings["trusted-host"] = "mirror.invalid"
    assert download() == CONTENT


@pytest.mark.parametrize("trusted", ["", "127.0.0.1"])
@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_the_proxy_is_used(
    mirror, other, settings, download, monkeypatch, variable, trusted
):
    settings["trusted-host"] = trusted
    monkeypatch.setenv(variable, other.address)
    assert download() == CONTENT
    assert not mirror.requests


def test_a_socks_proxy_is_used(mirror, other, download, monkeypatch):
    with serve_socks(other) as proxy:
        monkeypatch.setenv("all_proxy", proxy)
        assert download() == CONTENT
    assert not mirror.requests


@pytest.mark.parametrize("exempt", ["127.0.0.1", "localhost,127.0.0.0/8"])
def test_a_proxy_that_is_not_used_does_no_harm(
    mirror, other, download, refusal, monkeypatch, exempt
):
    monkeypatch.setenv("all_proxy", f"socks://owner:secret@{other.address}")
    assert "is not http, https, socks5 or socks5h" in refusal()
    monkeypatch.setenv("no_proxy", exempt)
    assert download() == CONTENT
    assert not other.requests


def test_a_proxy_that_fails_is_named(mirror, other, settings, refusal):
    settings["proxy"] = other.url("owner:secret")
    other.faults[PAGE] = repeat(HANG_UP)
    assert f"through the proxy http://***@{other.address}" in refusal()
    other.faults[PAGE] = repeat(407)
    assert "the proxy's user or password" in refusal()


def test_an_unknown_certificate_is_named(settings, download, refusal, tmp_path):
    tls, certificate = self_signed(tmp_path)
    with serve_mirror(tls) as mirror:
        mirror.files = FILES
        settings["index-url"] = f"https://{mirror.address}/simple"
        assert "set PIP_CERT" in refusal()
        settings["cert"] = str(tmp_path / "typo.pem")
        assert "cannot read the certificates in" in refusal()
        for remedy in ({"cert": str(certificate)}, {"trusted-host": mirror.address}):
            settings |= {"cert": "", **remedy}
            assert download() == CONTENT
            (tmp_path / FILE).unlink()
