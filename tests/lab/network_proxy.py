"""A TCP proxy to a hypervisor that can count, delay, throttle, drop and close connections."""

import ctypes
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Queue
from typing import Self

from .hypervisor import Hypervisor

_CHUNK_BYTES = 64 << 10
_MAX_QUEUED_CHUNKS = 1024


class NetworkProxy:
    """Forwards a local loopback port to `target_port` on the loopback of `hypervisor`.

    It adds `delay` seconds to each round trip, regardless of the amount of data in flight.
    """

    def __init__(self, hypervisor: Hypervisor, target_port: int, *, delay: float = 0) -> None:
        self.connection_count = 0
        """The number of accepted connections."""
        self.sent_bytes = 0
        """The number of bytes forwarded to the hypervisor."""
        self.is_dropping_traffic = False
        """Whether it discards all data and keeps every connection open."""
        self.throttle_after_bytes: int | None = None
        """Throttles each connection that has sent more bytes than this. None disables it."""
        self._namespace = Path(f"/proc/{hypervisor.pid}/ns/net")
        self._target_port = target_port
        self._delay = delay
        self._sockets: list[socket.socket] = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops listening and closes all connections."""
        close_sockets(self._listener)
        self.close_connections()

    def close_connections(self) -> None:
        """Closes the open connections, and keeps listening."""
        while self._sockets:
            close_sockets(self._sockets.pop())

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                downstream, _ = self._listener.accept()
                self.connection_count += 1
                self._connect_upstream(downstream)

    def _connect_upstream(self, downstream: socket.socket) -> None:
        with ThreadPoolExecutor(1) as executor:
            upstream = executor.submit(self._create_upstream_socket).result()
        self._sockets += [downstream, upstream]
        if upstream.connect_ex(("127.0.0.1", self._target_port)):
            close_sockets(downstream)
            return
        for source, sink in (downstream, upstream), (upstream, downstream):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            destination = _create_delayed_socket(sink, self._delay / 2) if self._delay else sink
            arguments = (source, destination, source is downstream)
            threading.Thread(target=self._forward_data, args=arguments, daemon=True).start()

    def _create_upstream_socket(self) -> socket.socket:
        """Moves the calling thread permanently into the hypervisor's network namespace."""
        with self._namespace.open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"setns failed for {self._namespace}")
        return socket.socket()

    def _forward_data(
        self, source: socket.socket, sink: socket.socket, is_to_hypervisor: bool
    ) -> None:
        forwarded_bytes = 0
        with suppress(OSError):
            while data := source.recv(_CHUNK_BYTES):
                if self.is_dropping_traffic:
                    continue
                sink.sendall(data)
                if is_to_hypervisor:
                    forwarded_bytes += len(data)
                    self.sent_bytes += len(data)
                if (
                    self.throttle_after_bytes is not None
                    and forwarded_bytes > self.throttle_after_bytes
                ):
                    time.sleep(0.5)
        if not self.is_dropping_traffic:
            close_sockets(sink)


def _create_delayed_socket(sink: socket.socket, delay: float) -> socket.socket:
    """Returns a socket whose data and EOF reach `sink` after `delay` seconds."""
    writer, reader = socket.socketpair()
    queue: Queue[tuple[float, bytes]] = Queue(_MAX_QUEUED_CHUNKS)

    def enqueue_chunks() -> None:
        with reader:
            while data := reader.recv(_CHUNK_BYTES):
                queue.put((time.monotonic() + delay, data))
        queue.put((time.monotonic() + delay, b""))

    def send_chunks() -> None:
        while True:
            send_time, data = queue.get()
            time.sleep(max(0, send_time - time.monotonic()))
            if not data:
                return close_sockets(sink)
            with suppress(OSError):
                sink.sendall(data)

    for worker in enqueue_chunks, send_chunks:
        threading.Thread(target=worker, daemon=True).start()
    return writer


def close_sockets(*sockets: socket.socket) -> None:
    for connection in sockets:
        # `close` alone does not wake a thread that is blocked on the socket.
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
