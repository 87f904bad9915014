"""A web server on loopback that fails as mirrors and proxies do."""

import base64
import http.server
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

CUT_SHORT = "cut short"
HANG_UP = "hang up"


@dataclass
class Mirror:
    """`faults` maps the end of a path to the answers that come before the right one.

    Each is a status, CUT_SHORT or HANG_UP. As a proxy it serves any host's paths.
    """

    address: str = ""
    files: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    login: str = ""
    requests: list = field(default_factory=list)

    def url(self, login=""):
        return f"http://{login}{'@' if login else ''}{self.address}"

    def count(self, end):
        return sum(request.endswith(end) for request in self.requests)

    def answer(self, path, authorization):
        expected = f"Basic {base64.b64encode(self.login.encode()).decode()}"
        if self.login and authorization != expected:
            return 401
        for end, answers in self.faults.items():
            if path.endswith(end) and (fault := next(answers, None)):
                return fault
        return 200 if path in self.files else 404


@contextmanager
def serve_mirror():
    mirror = Mirror()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            mirror.requests.append(self.path)
            path = urlsplit(self.path).path
            answer = mirror.answer(path, self.headers["Authorization"])
            if answer == HANG_UP:
                return
            status = 200 if answer == CUT_SHORT else answer
            body = mirror.files.get(path, b"") if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:10] if answer == CUT_SHORT else body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        mirror.address = f"127.0.0.1:{server.server_port}"
        try:
            yield mirror
        finally:
            server.shutdown()
