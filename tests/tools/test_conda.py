"""Installing from conda-forge, against a channel on loopback."""

import hashlib
import io
import json
import tarfile
from itertools import repeat

import pytest

from tests.tools.mirror import CUT_SHORT, HANG_UP, serve_mirror
from tools.base import conda, network
from tools.base.errors import BuildError

PACKAGE = "tool-1-0.tar.bz2"
SHARDS = "repodata_shards.msgpack.zst"
RECORD = {
    "name": "tool",
    "version": "1",
    "build": "0",
    "build_number": 0,
    "depends": [],
    "subdir": "noarch",
}


def package():
    """One file, into which the installer writes the prefix."""
    members = {
        "info/index.json": json.dumps(RECORD),
        "info/files": "home\n",
        "info/has_prefix": "/placeholder text home\n",
        "home": "/placeholder",
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.fixture
def channel(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(network, "PAUSES", (0, 0))
    monkeypatch.setattr(conda, "RETRIES_OF_A_REQUEST", 0)
    content = package()
    record = {**RECORD, "sha256": hashlib.sha256(content).hexdigest()}
    repodata = json.dumps({"packages": {PACKAGE: record}}).encode()
    with serve_mirror() as mirror:
        mirror.files[f"/conda-forge/noarch/{PACKAGE}"] = content
        mirror.files["/conda-forge/noarch/repodata.json"] = repodata
        mirror.login = "owner:secret"
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", mirror.url(mirror.login))
        yield mirror


def refusal(capfd, specs=("tool",)):
    with pytest.raises(BuildError) as raised:
        conda.install("tool", specs)
    assert not conda.prefix_of("tool", specs).exists()
    assert "CONDA_CHANNEL_ALIAS" in str(raised.value)
    assert "secret" not in str(raised.value) + capfd.readouterr().err
    return str(raised.value)


def test_a_package_knows_its_prefix_and_is_fetched_once(channel):
    prefix = conda.install("tool", ["tool"])
    assert prefix == conda.prefix_of("tool", ["tool"])
    assert prefix.samefile((prefix / "home").read_text())
    channel.requests.clear()
    assert conda.install("tool", ["tool"]) == prefix
    assert not channel.requests


@pytest.mark.parametrize(
    ("file", "faults"),
    [
        ("noarch/repodata.json", [503, 429]),
        (PACKAGE, [503]),
        (PACKAGE, [HANG_UP]),
        (PACKAGE, [CUT_SHORT]),
    ],
)
def test_a_passing_fault_is_retried(channel, file, faults):
    channel.faults[file] = iter(faults)
    assert (conda.install("tool", ["tool"]) / "home").exists()
    assert channel.count(file) > len(faults)


def test_one_refused_request_does_not_restart_the_rest(channel, monkeypatch):
    monkeypatch.setattr(network, "PAUSES", ())
    monkeypatch.setattr(conda, "RETRIES_OF_A_REQUEST", 1)
    channel.faults[PACKAGE] = iter([503])
    assert (conda.install("tool", ["tool"]) / "home").exists()


@pytest.mark.parametrize("status", [403, 500])
def test_a_mirror_needs_no_sharded_index(channel, status):
    channel.faults[SHARDS] = repeat(status)
    assert (conda.install("tool", ["tool"]) / "home").exists()
    assert channel.count(SHARDS)


@pytest.mark.parametrize(
    ("status", "words", "requests"),
    [(503, "Retrying did not help", 3), (403, "refuses access", 1), (404, "lacks", 1)],
)
def test_a_lasting_fault_is_named(channel, capfd, status, words, requests):
    channel.faults[PACKAGE] = repeat(status)
    message = refusal(capfd)
    assert f"({status} " in message and words in message
    assert channel.count(PACKAGE) == requests
    channel.faults.clear()
    assert (conda.install("tool", ["tool"]) / "home").exists()


@pytest.mark.parametrize(
    ("mirror", "words"),
    [
        ("http://owner:old-secret@{}", "401 Unauthorized"),
        ("http://owner:secret@{}/t/secret-token", "404 Not Found"),
        ("owner:secret@{}", "is not a URL"),
    ],
)
def test_a_wrong_address_is_named(channel, capfd, monkeypatch, mirror, words):
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", mirror.format(channel.address))
    assert words in refusal(capfd)


def test_the_mirror_may_be_named_with_its_channel(channel, monkeypatch):
    mirror = f"{channel.url(channel.login)}/conda-forge/"
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", mirror)
    assert (conda.install("tool", ["tool"]) / "home").exists()


def test_a_version_that_the_mirror_lacks_is_named(channel, capfd):
    assert "No candidates were found for tool" in refusal(capfd, ["tool=2"])
