"""A static web server on loopback, which misbehaves on request.

A fault is a function of the request handler. `server.inject(fault, "blobs/")` makes the next
request whose path holds that text meet it.
"""

import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    path: str
    headers: dict


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append(Request(self.path, dict(self.headers)))
        with suppress(OSError):
            self.server.fault_for(self.path)(self)

    def content(self):
        """The status and the bytes that an honest server would send."""
        file = self.server.root / unquote(urlsplit(self.path).path).lstrip("/")
        if not file.is_file():
            return 404, b"not found"
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        return 206 if start else 200, file.read_bytes()[start:]

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root, handler=Handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.tls = tls
        self.handshakes_to_drop = 0
        self.root = Path(root)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.requests = []
        self.closing = threading.Event()
        self._faults = []
        self._guard = threading.Lock()

    def get_request(self):
        connection, peer = super().get_request()
        if self.handshakes_to_drop:
            self.handshakes_to_drop -= 1
            with connection:
                connection.recv(1 << 16)
            raise OSError
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, peer

    def inject(self, fault, where="", times=1):
        self._faults.append([fault, where, times])

    def heal(self):
        self._faults.clear()

    def fault_for(self, path):
        with self._guard:
            for item in self._faults:
                if item[1] in path and item[2] > 0:
                    item[2] -= 1
                    return item[0]
        return honest

    def count(self, where):
        return sum(where in request.path for request in self.requests)

    def handle_error(self, *_arguments):
        pass  # clients get killed


@contextmanager
def serving(root, **options):
    server = Server(root, **options)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()


def private_tls(certificate):
    """Write a self-signed certificate for loopback, and return a server's context that has it."""
    secret = certificate.with_suffix(".key")
    request = "openssl req -x509 -newkey ed25519 -nodes -days 1 -subj /CN=kernelpkg-tests"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", secret], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, secret)
    return tls


ALWAYS = float("inf")


def honest(handler):
    handler.reply(*handler.content())


def status(code, **headers):
    return lambda handler: handler.reply(code, **headers)


def reset(handler):
    handler.close_connection = True


def stall(handler):
    handler.server.closing.wait(120)
    reset(handler)


def cut_halfway(handler):
    code, body = handler.content()
    handler.reply(code, body[: (len(body) + 1) // 2], length=len(body))
    reset(handler)


def stall_halfway(handler):
    cut_halfway(handler)
    stall(handler)


def drip(handler):
    code, body = handler.content()
    handler.reply(code, length=len(body))
    for position in range(len(body)):
        handler.wfile.write(body[position : position + 1])
        time.sleep(0.1)


def drip_headers(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
    while not handler.server.closing.wait(0.1):
        handler.wfile.write(b"z")


def ignore_range(handler):
    del handler.headers["Range"]
    honest(handler)


def wrong_bytes(handler):
    code, body = handler.content()
    handler.reply(code, body[:-1] + bytes([body[-1] ^ 1]))


def endless(handler):
    handler.reply(200, length=1 << 50)
    while not handler.server.closing.is_set():
        handler.wfile.write(bytes(1 << 20))


def login_page(handler):
    handler.reply(200, b"<!doctype html><title>Sign in</title>", Content_Type="text/html")
