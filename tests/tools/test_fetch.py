import io
import zipfile

import pytest

from tools.base.errors import BuildError
from tools.base.index import pip_settings
from tools.packaging.libtorch import Torch
from tools.upstream.fetch import ARCHIVE_VARIABLE, fetch_sdist


@pytest.fixture
def pin(fork, index, monkeypatch):
    """The pin of a release that the index has, beside a wheel that pip would prefer."""
    monkeypatch.delenv(ARCHIVE_VARIABLE)
    monkeypatch.setattr("tools.base.network.PAUSES", ())
    index.files["vllm-1.2.3-py3-none-any.whl"] = b"not the sdist"
    index.files[fork.archive.name] = fork.archive.read_bytes()
    return fork.checkout.pin


def cached_archives(cache):
    return list(cache.rglob("*.tar.gz"))


def test_sdist_is_downloaded_once(fork, index, pin):
    for _ in range(2):
        assert fetch_sdist(pin).read_bytes() == fork.archive.read_bytes()
    assert index.downloads == [fork.archive.name]


def test_index_can_come_from_pips_file(fork, index, pin, tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(
        f"[install]\nindex-url = {index.url}\n"
        f"[global]\nindex-url = {tmp_path.as_uri()}\n"
    )
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    # The machine's own file may name further indexes.
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", tmp_path.as_uri())
    fetch_sdist(pin)
    assert index.downloads == [fork.archive.name]


def test_empty_variable_leaves_pips_file_in_force(fork, index, monkeypatch):
    file = fork.checkout.root / "pip.conf"
    file.write_text(f"[global]\nindex-url = {index.url}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(file))
    monkeypatch.setenv("PIP_INDEX_URL", "")
    assert pip_settings()["index-url"] == index.url


def test_no_index_with_find_links_stays_offline(fork, index, pin, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(BuildError, match="not in any index"):
        fetch_sdist(pin)
    monkeypatch.setenv("PIP_FIND_LINKS", str(fork.archive.parent))
    assert fetch_sdist(pin).read_bytes() == fork.archive.read_bytes()
    assert not index.downloads


def test_wrong_hash_names_both_and_keeps_nothing(fork, index, pin, private_cache):
    index.files[fork.archive.name] = b"tampered"
    with pytest.raises(BuildError, match=rf"has sha256 \w{{64}}.*{pin.sdist.sha256}"):
        fetch_sdist(pin)
    assert not cached_archives(private_cache)


def test_interrupted_download_does_not_poison_the_next(fork, index, pin, private_cache):
    index.cut_short = True
    with pytest.raises(BuildError, match=ARCHIVE_VARIABLE):
        fetch_sdist(pin)
    assert not cached_archives(private_cache)
    index.cut_short = False
    assert fetch_sdist(pin).read_bytes() == fork.archive.read_bytes()


def test_damaged_cache_entry_is_replaced(fork, pin):
    fetch_sdist(pin).write_bytes(b"bit rot")
    assert fetch_sdist(pin).read_bytes() == fork.archive.read_bytes()


def test_missing_release_names_the_index_but_not_its_password(index, pin, monkeypatch):
    index.files.clear()
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:hunter2@"))
    with pytest.raises(BuildError, match=r"not in .*127\.0\.0\.1") as raised:
        fetch_sdist(pin)
    assert "hunter2" not in str(raised.value)


def test_local_archive_is_verified_and_left_alone(fork, index):
    assert fetch_sdist(fork.checkout.pin) == fork.archive
    fork.archive.write_bytes(b"another file")
    with pytest.raises(BuildError, match=f"(?s)has sha256.*{ARCHIVE_VARIABLE}"):
        fetch_sdist(fork.checkout.pin)
    assert fork.archive.read_bytes() == b"another file"
    fork.archive.unlink()
    with pytest.raises(BuildError, match="is not a file"):
        fetch_sdist(fork.checkout.pin)


def test_only_torchs_headers_and_libraries_are_kept(index, private_cache):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in ("include/ATen/ATen.h", "lib/libc10.so", "nn/linear.py"):
            archive.writestr(f"torch/{name}", "content")
    index.files["torch-2.14.1-py3-none-any.whl"] = wheel.getvalue()
    folder = Torch("2.14.1").folder()
    kept = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    assert kept == {"include/ATen/ATen.h", "lib/libc10.so"}
