"""A miniature upstream, a checkout that pins it, and a package index to serve it."""

import hashlib
import http.server
import io
import os
import subprocess
import tarfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tools.base.checkout import Checkout

UPSTREAM_FILES = {
    ".gitignore": "vllm/_version.py\n",
    "vllm/__init__.py": "",
    "vllm/_version.py": "__version__ = version = '1.2.3'\ncommit_id = 'gabc'\n",
    "vllm/engine.py": "".join(f"step_{n} = {n}\n" for n in range(40)),
    "vllm/configs/tuned.json": "{}\n",
    "vllm/windows.txt": "one\r\ntwo\r\n",
    "tests/__init__.py": "",
}


@dataclass
class Fork:
    checkout: Checkout
    archive: Path

    def release(self, files):
        """Make `files` the pinned upstream release."""
        with tarfile.open(self.archive, "w:gz") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(f"vllm-1.2.3/{name}")
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))
        digest = hashlib.sha256(self.archive.read_bytes()).hexdigest()
        (self.checkout.root / "upstream.toml").write_text(
            'version = "1.2.3"\nrevision = 4\n[sdist]\n'
            f'filename = "{self.archive.name}"\nsha256 = "{digest}"\n'
        )

    def git(self, *arguments):
        """Git in the staged tree, as a maintainer runs it."""
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", self.checkout.staged, *identity, *arguments]
        env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.check_output(command, env=env, text=True)

    def edit(self, old, new, name="vllm/engine.py"):
        path = self.checkout.staged / name
        assert old.encode() in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))

    def commit(self, name="topic/change.patch"):
        self.git("add", "--all")
        fields = f"Remove-When: never\nTest: upstream.toml\nPatch: {name}"
        self.git("commit", "-m", "Change a step", "-m", "It was wrong.", "-m", fields)

    def read(self, name="vllm/engine.py"):
        return (self.checkout.staged / name).read_bytes().decode()


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "vllm-longtail"


@pytest.fixture
def fork(tmp_path, monkeypatch, private_cache):
    checkout = Checkout(tmp_path / "a checkout")
    checkout.patches.mkdir(parents=True)
    (checkout.patches / "series").touch()
    fork = Fork(checkout, tmp_path / "vllm-1.2.3.tar.gz")
    fork.release(UPSTREAM_FILES)
    monkeypatch.setenv("LONGTAIL_UPSTREAM_ARCHIVE", str(fork.archive))
    return fork


@dataclass
class Index:
    url: str = ""
    files: dict = field(default_factory=dict)
    downloads: list = field(default_factory=list)
    cut_short: bool = False


@pytest.fixture
def index(monkeypatch):
    """An index on loopback, which pip's configuration names as the only one."""
    index = Index()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            if self.path.startswith("/files/"):  # as mirrors do
                self.send_response(302)
                self.send_header("Location", f"/storage/{name}")
                self.end_headers()
                return
            links = "".join(f'<a href="/files/{n}">{n}</a>' for n in index.files)
            body = index.files[name] if name else links.encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if name:
                index.downloads.append(name)
            self.wfile.write(body[:10] if name and index.cut_short else body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        index.url = f"http://127.0.0.1:{server.server_port}/simple"
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield index
        server.shutdown()
