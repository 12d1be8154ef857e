"""A proxy on a hypervisor's socket that records libvirt RPCs, and disconnects at a chosen one."""

import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Self

from .hypervisor import Hypervisor
from .network_proxy import close_sockets

# Length, program, version, procedure, type, serial, status.
_HEADER = struct.Struct(">7I")
_REMOTE_PROGRAM = 0x20008086
_CALL, _REPLY = 0, 1
# These open or close a connection or identify the host, concurrently with the other calls.
_HANDSHAKE_PROCEDURES = {1, 2, 7, 59, 60, 66, 157, 360, 361}
_DOMAIN_SHUTDOWN, _DOMAIN_DESTROY = 33, 12


class Disconnect(Enum):
    """When the connection closes, and whether the hypervisor stays unreachable for that run."""

    BEFORE = "before the call"
    AFTER = "after the call"
    BEFORE_PERMANENT = "before the call, permanently"
    AFTER_PERMANENT = "after the call, permanently"

    @property
    def is_permanent(self) -> bool:
        return self in (Disconnect.BEFORE_PERMANENT, Disconnect.AFTER_PERMANENT)

    @property
    def is_before_call(self) -> bool:
        return self in (Disconnect.BEFORE, Disconnect.BEFORE_PERMANENT)


@dataclass
class _ScheduledFault:
    remaining_calls: Counter[int]
    disconnect: Disconnect


class FaultProxy:
    """A second URI of `hypervisor`.

    It rewrites shutdown requests to forced stops, so that a guest without an OS stops too.
    """

    def __init__(self, hypervisor: Hypervisor, path: Path) -> None:
        self.uri = f"qemu+unix:///system?socket={path}"
        self.calls: list[int] = []
        """The procedure number of each call, as in libvirt's remote protocol."""
        self.has_injected_fault = False
        self.on_fault: Callable[[], object] = lambda: None
        """Called when the faulty call arrives."""
        self.rewrite_call: Callable[[int, bytes], bytes] = lambda _, body: body
        """Maps the procedure and the body of each message from the client to the body to send."""
        self._target_path = str(hypervisor.get_path("/run/libvirt/libvirt-sock"))
        self._fault: _ScheduledFault | None = None
        self._is_unreachable = False
        self._lock = threading.Lock()
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        close_sockets(self._listener)

    def schedule_fault(self, calls: Sequence[int], disconnect: Disconnect) -> None:
        """Disconnects once all of `calls` have arrived, in any order and among other calls."""
        self._fault, self.has_injected_fault = _ScheduledFault(Counter(calls), disconnect), False

    def clear_fault(self) -> None:
        self._fault, self._is_unreachable = None, False

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                downstream, _ = self._listener.accept()
                upstream = socket.socket(socket.AF_UNIX)
                upstream.connect(self._target_path)
                dropped_serials: set[int] = set()
                for forward in self._forward_requests, self._forward_replies:
                    threading.Thread(
                        target=forward, args=(downstream, upstream, dropped_serials), daemon=True
                    ).start()

    def _forward_requests(
        self, downstream: socket.socket, upstream: socket.socket, dropped_serials: set[int]
    ) -> None:
        with suppress(OSError):
            for header, body in _read_messages(downstream):
                _, program, _, procedure, message_type, serial, _ = header
                if (program, message_type) == (
                    _REMOTE_PROGRAM,
                    _CALL,
                ) and procedure not in _HANDSHAKE_PROCEDURES:
                    disconnect = self._record_call(procedure)
                    if disconnect and disconnect.is_before_call:
                        break
                    if disconnect:
                        dropped_serials.add(serial)
                    if procedure == _DOMAIN_SHUTDOWN:
                        header[3] = _DOMAIN_DESTROY
                new_body = self.rewrite_call(procedure, body)
                upstream.sendall(_HEADER.pack(_HEADER.size + len(new_body), *header[1:]) + new_body)
        _disconnect_client(downstream, upstream)
        with downstream, suppress(OSError):
            while downstream.recv(1 << 16):
                pass

    def _forward_replies(
        self, downstream: socket.socket, upstream: socket.socket, dropped_serials: set[int]
    ) -> None:
        with suppress(OSError):
            for header, body in _read_messages(upstream):
                if header[4] == _REPLY and header[5] in dropped_serials:
                    break
                downstream.sendall(_HEADER.pack(*header) + body)
        _disconnect_client(downstream, upstream)

    def _record_call(self, procedure: int) -> Disconnect | None:
        with self._lock:
            self.calls.append(procedure)
            if self._is_unreachable:
                return Disconnect.BEFORE_PERMANENT
            if not (fault := self._fault):
                return None
            fault.remaining_calls -= Counter([procedure])
            if fault.remaining_calls:
                return None
            self._fault, self._is_unreachable, self.has_injected_fault = (
                None,
                fault.disconnect.is_permanent,
                True,
            )
            self.on_fault()
            return fault.disconnect


def _read_messages(source: socket.socket) -> Iterator[tuple[list[int], bytes]]:
    with source.makefile("rb") as stream:
        while len(header_bytes := stream.read(_HEADER.size)) == _HEADER.size:
            header = list(_HEADER.unpack(header_bytes))
            yield header, stream.read(header[0] - _HEADER.size)


def _disconnect_client(downstream: socket.socket, upstream: socket.socket) -> None:
    """Half-closes the socket: the client reads EOF, as with TCP, and its writes still succeed.

    libvirt 9.0's client can crash if a write fails while another thread waits for a reply.
    """
    with suppress(OSError):
        downstream.shutdown(socket.SHUT_WR)
    close_sockets(upstream)
