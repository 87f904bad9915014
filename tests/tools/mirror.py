"""A web server on loopback that fails as mirrors and proxies do."""

import base64
import http.server
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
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
    headers: dict = field(default_factory=dict)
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


def self_signed(folder):
    """A server's TLS settings for 127.0.0.1, and the certificate to trust."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    make = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=mirror -addext"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls, certificate


@contextmanager
def serve_mirror(tls=None):
    mirror = Mirror()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            # A file may be named with its query, as a hub's are.
            path = self.path if self.path in mirror.files else urlsplit(self.path).path
            mirror.requests.append(path)
            answer = mirror.answer(path, self.headers["Authorization"])
            if answer == HANG_UP:
                return
            status = 200 if answer == CUT_SHORT else answer
            body = mirror.files.get(path, b"") if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            for header in mirror.headers.items():
                self.send_header(*header)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:10] if answer == CUT_SHORT else body)

        do_HEAD = do_GET

        def handle(self):
            with suppress(ConnectionError):  # the client gave up on another request
                super().handle()

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with _serving(server) as mirror.address:
        yield mirror


@contextmanager
def serve_socks(mirror):
    """The URL of a SOCKS5 proxy that connects every client to `mirror`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                client.recv(512)
                client.sendall(reply)
            with socket.create_connection(mirror.address.split(":")) as server:
                while True:
                    source = select.select([client, server], [], [])[0][0]
                    if not (chunk := source.recv(65536)):
                        return
                    (server if source is client else client).sendall(chunk)

    with _serving(
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    ) as address:
        yield f"socks5://{address}"


@contextmanager
def _serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
