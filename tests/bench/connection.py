"""ctypes bindings to libvirt's C library. Calls from several threads run concurrently."""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_void_p
from typing import Self

_LIBVIRT = ctypes.CDLL("libvirt.so.0")
_LIBC = ctypes.CDLL(None)
_LIBVIRT.virGetLastErrorMessage.restype = c_char_p
# Failures are raised, so libvirt need not print them too.
_SILENT_ERROR_HANDLER = CFUNCTYPE(None, c_void_p, c_void_p)(lambda *_: None)
_LIBVIRT.virInitialize()
_LIBVIRT.virSetErrorFunc(None, _SILENT_ERROR_HANDLER)


class LibvirtError(Exception):
    pass


def call_int_function(function: str, *arguments: object) -> int:
    """Calls a function that returns a count or a status."""
    status: int = _LIBVIRT[function](*_encode_arguments(arguments))
    if status < 0:
        raise _get_last_error(function)
    return status


def call_string_function(function: str, *arguments: object) -> str:
    """Calls a function that returns a string, and frees that string."""
    pointer = _call_pointer_function(function, *arguments)
    result = ctypes.string_at(pointer).decode()
    _LIBC.free(pointer)
    return result


class Connection:
    def __init__(self, uri: str) -> None:
        self.pointer = _call_pointer_function("virConnectOpen", uri)
        self._handles: list[tuple[str, c_void_p]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for kind, handle in self._handles:
            call_int_function(f"vir{kind}Free", handle)
        call_int_function("virConnectClose", self.pointer)

    def get_handle(
        self, kind: str, verb: str, *arguments: object, parent: c_void_p | None = None
    ) -> c_void_p:
        """Calls `vir<kind><verb>` on `parent` or else on the connection, and returns the handle."""
        handle = _call_pointer_function(f"vir{kind}{verb}", parent or self.pointer, *arguments)
        self._handles.append((kind, handle))
        return handle


def _call_pointer_function(function: str, *arguments: object) -> c_void_p:
    entry = _LIBVIRT[function]
    entry.restype = c_void_p
    if address := entry(*_encode_arguments(arguments)):
        return c_void_p(address)
    raise _get_last_error(function)


def _encode_arguments(arguments: tuple[object, ...]) -> list[object]:
    return [item.encode() if isinstance(item, str) else item for item in arguments]


def _get_last_error(function: str) -> LibvirtError:
    return LibvirtError(f"{function}: {_LIBVIRT.virGetLastErrorMessage().decode()}")
