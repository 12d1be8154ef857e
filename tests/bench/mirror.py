"""An image mirror that limits the rate of each connection, and counts connections."""

import io
import select
import socket
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from typing import Any

from lab import HttpServer
from lab.http_server import send_range_response
from lab.programs import MIB

from .resources import Image

BYTES_PER_SECOND = 50 * MIB
"""The rate limit of each connection."""

_CHUNK_BYTES = MIB // 4
_MAX_CATCH_UP_SECONDS = 0.02
"""The delay that a connection may compensate with a burst, since sleeps overshoot."""


class MirroredImage:
    """One image on a server."""

    def __init__(
        self, server: HttpServer, image: Image, rate: float = BYTES_PER_SECOND, delay: float = 0
    ) -> None:
        """Each response starts after `delay` seconds."""
        self.peak_connection_count = 0
        """The maximum number of concurrent responses."""
        self.sent_bytes = 0
        self._rate, self._delay = rate, delay
        self._open_connections: set[socket.socket] = set()
        self._lock = threading.Lock()
        # The page cache could evict the file, which would add disk reads to the measurement.
        self._content = image.uncompressed_path.read_bytes()
        self.image = replace(
            image, source=server.add_handler(image.uncompressed_path.name, self._handle_request)
        )

    def _handle_request(self, request: BaseHTTPRequestHandler) -> None:
        with self._lock:
            self._open_connections.add(request.connection)
            self.peak_connection_count = max(
                self.peak_connection_count, sum(map(_is_open, self._open_connections))
            )
        # HTTP keep-alive, as on public mirrors.
        request.protocol_version, request.close_connection = "HTTP/1.1", False
        request.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        time.sleep(self._delay)
        try:
            request.wfile = _RateLimitedWriter(self, request.connection, self._rate)
            send_range_response(request, self._content)
        except OSError:
            request.close_connection = True
        finally:
            self.release_connection(request.connection)

    def release_connection(self, connection: socket.socket) -> None:
        with self._lock:
            self._open_connections.discard(connection)

    def add_sent_bytes(self, length: int) -> None:
        with self._lock:
            self.sent_bytes += length


class _RateLimitedWriter(io.BufferedIOBase):
    def __init__(self, mirror: MirroredImage, connection: socket.socket, rate: float) -> None:
        self._mirror, self._connection, self._rate = mirror, connection, rate
        self._next_send_time = time.monotonic()

    def write(self, data: Any, /) -> int:
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            # The sleep precedes the send, so that a new connection gets no initial burst.
            self._next_send_time = (
                max(self._next_send_time, time.monotonic() - _MAX_CATCH_UP_SECONDS)
                + len(chunk) / self._rate
            )
            time.sleep(max(0, self._next_send_time - time.monotonic()))
            # The client may send its next request before `sendall` of the last chunk returns.
            if isinstance(data, memoryview) and start + _CHUNK_BYTES >= len(data):
                self._mirror.release_connection(self._connection)
            self._connection.sendall(chunk)
            self._mirror.add_sent_bytes(len(chunk))
        return len(data)


def _is_open(connection: socket.socket) -> bool:
    """A client may have disconnected before the serving thread detects it."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return not poll.poll(0)
