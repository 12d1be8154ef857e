"""A proxy on a hypervisor's socket that reports another libvirt version, and counts holes."""

import socket
import struct
from contextlib import suppress
from pathlib import Path

from .fault_proxy import _HEADER, _REPLY, FaultProxy, _disconnect_client, _read_messages
from .hypervisor import Hypervisor

_GET_LIB_VERSION = 157
_STREAM_HOLE = 6


class VersionProxy(FaultProxy):
    """A second URI of `hypervisor` that reports `version`, with unchanged daemon behaviour."""

    def __init__(self, hypervisor: Hypervisor, path: Path, version: str) -> None:
        major, minor = map(int, version.split("."))
        self._version_reply = struct.pack(">Q", major * 1_000_000 + minor * 1000)
        self.hole_count = 0
        """The number of hole messages that clients have sent."""
        super().__init__(hypervisor, path)

    def _forward_requests(
        self, downstream: socket.socket, upstream: socket.socket, dropped_serials: set[int]
    ) -> None:
        with suppress(OSError):
            for header, body in _read_messages(downstream):
                self.hole_count += header[4] == _STREAM_HOLE
                upstream.sendall(_HEADER.pack(*header) + body)
        _disconnect_client(downstream, upstream)
        downstream.close()

    def _forward_replies(
        self, downstream: socket.socket, upstream: socket.socket, dropped_serials: set[int]
    ) -> None:
        with suppress(OSError):
            for header, body in _read_messages(upstream):
                is_version = header[3:5] == [_GET_LIB_VERSION, _REPLY]
                downstream.sendall(
                    _HEADER.pack(*header) + (self._version_reply if is_version else body)
                )
        _disconnect_client(downstream, upstream)
