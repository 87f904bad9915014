"""As much of the Hugging Face hub as its client needs, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        files = {
            file.name: file.read_bytes() for file in (self.server.root / name).glob("*")
        }
        listing = {
            file: {"type": "file", "path": file, "size": len(data), "oid": _hash(data)}
            for file, data in files.items()
        }
        if rest.startswith("/resolve/"):
            return self._send_file(files.get(rest.split("/", 3)[3]))
        if rest.startswith("/tree/"):
            answer = list(listing.values())
        elif rest.startswith("/paths-info/"):
            form = self.rfile.read(int(self.headers["Content-Length"])).decode()
            answer = [listing[p] for p in parse_qs(form)["paths"] if p in listing]
        else:
            siblings = [{"rfilename": file} for file in files]
            answer = {"id": name, "sha": COMMIT, "siblings": siblings}
        self._send(200, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def _send_file(self, data):
        if data is None:
            return self._send(404, b"", **{"X-Error-Code": "EntryNotFound"})
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self._send(206, data[int(span[1]) : int(span[2]) + 1])
        self._send(200, data, ETag=_hash(data))

    def _send(self, status, body, **headers):
        self.send_response(status)
        headers |= {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serve_hub(root):
    """Gives its address. The repository owner/name is that folder under `root`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
