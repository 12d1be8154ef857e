"""An HTTP server on loopback that acts as an image mirror."""

import ctypes
import hashlib
import re
import ssl
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from .guest import Guest
from .hypervisor import Hypervisor
from .process import run_command

Handler = Callable[[BaseHTTPRequestHandler], None]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Message


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


def send_response(
    request: BaseHTTPRequestHandler, body: bytes, status: int = HTTPStatus.OK
) -> None:
    """Sends a complete response."""
    request.send_response(status)
    request.send_header("Content-Length", str(len(body)))
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(body)


def send_range_response(
    request: BaseHTTPRequestHandler,
    content: bytes,
    *,
    max_bytes: int | None = None,
    has_validator: bool = True,
) -> None:
    """Responds with an ETag and range support. The body is truncated after `max_bytes`."""
    etag = f'"{zlib.crc32(content[:: 1 + len(content) // 4096])}"'
    requested_range = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    body = memoryview(content)
    if request.headers["If-None-Match"] == etag:
        request.send_response(HTTPStatus.NOT_MODIFIED)
        body = body[:0]
    elif requested_range and request.headers.get("If-Range", etag) == etag:
        start = int(requested_range[1])
        body = body[start : int(requested_range[2] or len(content)) + 1]
        request.send_response(HTTPStatus.PARTIAL_CONTENT)
        request.send_header(
            "Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        )
    else:
        request.send_response(HTTPStatus.OK)
    request.send_header("Accept-Ranges", "bytes")
    if has_validator:
        request.send_header("ETag", etag)
    request.send_header("Content-Length", str(len(body)))
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(body[:max_bytes])


def send_redirect(request: BaseHTTPRequestHandler, location: str) -> None:
    request.send_response(HTTPStatus.FOUND)
    request.send_header("Location", location)
    request.send_header("Content-Length", "0")
    request.end_headers()


def create_certificate(path: Path) -> Path:
    """Writes a self-signed certificate for the loopback address to `path`, with its key."""
    run_command(
        *("openssl", "req", "-config", "/dev/null", "-x509", "-noenc", "-subj", "/CN=mirror"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", path, "-out", path),
        *("-addext", "subjectAltName=IP:127.0.0.1"),
    )
    return path


class HttpServer:
    """Serves the guest's image, the files that tests add, and a SHA256SUMS file of them all.

    With `hypervisor`, it listens on the loopback of that network namespace. With `certificate`, a
    PEM file that includes the key, it serves HTTPS. Used as an HTTP proxy, it answers every request
    itself.
    """

    def __init__(
        self, hypervisor: Hypervisor | None = None, certificate: Path | None = None, port: int = 0
    ) -> None:
        self.requests: list[Request] = []
        self._files: dict[str, bytes] = {}
        self._handlers: dict[str, Handler] = {}
        dispatch = self._dispatch_request

        class RequestHandler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                dispatch(self)

            def do_HEAD(self) -> None:
                dispatch(self)

            def log_message(self, format: str, *args: object) -> None:
                """Disables logging, since `requests` records every request."""

        def create_listener() -> ThreadingHTTPServer:
            if hypervisor:
                with Path(f"/proc/{hypervisor.pid}/ns/net").open("rb") as namespace:
                    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return _Listener(("127.0.0.1", port), RequestHandler)

        # A socket stays in the network namespace of the thread that created it.
        with ThreadPoolExecutor(1) as executor:
            self._http_server = executor.submit(create_listener).result()
        self.port = self._http_server.server_port
        self._scheme = "https" if certificate else "http"
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            self._http_server.socket = tls.wrap_socket(self._http_server.socket, server_side=True)
        self.image_url = self.add_file("guest.qcow2", Guest().image.read_bytes())
        self.checksum_file_url = self.add_handler(
            "SHA256SUMS", lambda request: send_response(request, self._format_checksum_file())
        )
        threading.Thread(target=self._http_server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http_server.shutdown()
        self._http_server.server_close()

    def get_url(self, name: str) -> str:
        return f"{self._scheme}://127.0.0.1:{self.port}/{name}"

    def add_file(self, name: str, content: bytes) -> str:
        """Serves a file, and returns its URL."""
        self._files[name] = content
        return self.add_handler(name, lambda request: send_response(request, content))

    def add_ranged_file(self, name: str, content: bytes) -> str:
        """Serves a file with an ETag and range support, and returns its URL."""
        self._files[name] = content
        return self.add_handler(name, lambda request: send_range_response(request, content))

    def get_request_headers(self, name: str, header: str) -> list[str | None]:
        """The value of `header` in each request for the file `name`."""
        return [r.headers[header] for r in self.requests if _get_file_name(r.path) == name]

    def add_handler(self, name: str, handler: Handler) -> str:
        """Registers `handler` for GET and HEAD of `name`, and returns its URL."""
        self._handlers[name] = handler
        return self.get_url(name)

    def _format_checksum_file(self) -> bytes:
        files = self._files.items()
        return "".join(f"{hashlib.sha256(c).hexdigest()}  {name}\n" for name, c in files).encode()

    def _dispatch_request(self, request: BaseHTTPRequestHandler) -> None:
        self.requests.append(Request(request.command, request.path, request.headers))
        if handler := self._handlers.get(_get_file_name(request.path)):
            # A client may disconnect before the end of the response.
            with suppress(ConnectionError, ssl.SSLEOFError):
                handler(request)
        else:
            request.send_error(HTTPStatus.NOT_FOUND)


def _get_file_name(target: str) -> str:
    return urlsplit(target).path.removeprefix("/")
