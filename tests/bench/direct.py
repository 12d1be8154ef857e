"""The libvirt part of the floor: the minimum calls for a program, made concurrently.

It validates nothing, reads nothing back and does not check whether an object is in use.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import byref, c_longlong, c_size_t, c_ulonglong, c_void_p
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from lab import Hypervisor, run_command
from lab.programs import MIB

from . import definitions
from .connection import Connection, call_int_function, call_string_function
from .resources import (
    Domain,
    Entry,
    Image,
    Network,
    Pool,
    Program,
    Resource,
    Secret,
    Seed,
    Volume,
    get_volume_path,
)

Extents = Iterable[bytes | int]
"""Data, and the lengths of holes."""

_MAX_THREADS = 128
_MESSAGE_BYTES = MIB
_FIRST_MESSAGE_BYTES = 2 * MIB
"""The size of the first message of each data extent, as in the provider's upload."""
_LEASE_TIMEOUT = 120

# libvirt's constants.
_AFFECT_LIVE_AND_CONFIG = 3
_AFFECT_CONFIG = 2
_SPARSE = 1
_ISCSI = 3
_MODIFY, _DELETE, _ADD = 1, 2, 3
_SECTIONS = {"DhcpReservation": 4, "DnsRecord": 10}


def run_in_parallel(resources: Program, function: Callable[[Resource], object]) -> None:
    with ThreadPoolExecutor(_MAX_THREADS) as executor:
        list(executor.map(function, resources))


@cache
def build_seed_content(seed: Seed) -> bytes:
    """The result is cached, so that it can be built before the measurement starts."""
    if seed.kind != "CloudInitDisk":
        return seed.text.encode()
    with TemporaryDirectory() as directory:
        Path(directory, "user-data").write_text(seed.text)
        Path(directory, "meta-data").write_text(f"instance-id: {seed.name}\n")
        options = ("-quiet", "-no-pad", "-r", "-J", "-V", "cidata", "-o", "iso")
        run_command("genisoimage", *options, "user-data", "meta-data", cwd=Path(directory))
        return Path(directory, "iso").read_bytes()


class DirectClient(Connection):
    def __init__(self, hypervisor: Hypervisor, uri: str | None = None) -> None:
        super().__init__(uri or hypervisor.uri)
        self.hypervisor = hypervisor

    def apply_changes(self, before: Program, after: Program) -> None:
        """Creates and updates resources. Each waits only for the objects that libvirt requires."""
        old = {resource.name: resource for resource in before}
        futures: dict[str, Future[None]] = {}

        def apply_change(resource: Resource) -> None:
            def wait_for_dependencies() -> None:
                for dependency in _get_dependencies(resource):
                    if dependency.name in futures:
                        futures[dependency.name].result()

            if resource.name in old:
                self._update_object(old[resource.name], resource, wait_for_dependencies)
            else:
                self._create_object(resource, wait_for_dependencies)

        with ThreadPoolExecutor(_MAX_THREADS) as executor:
            for resource in after:
                if resource != old.get(resource.name):
                    futures[resource.name] = executor.submit(apply_change, resource)
        for future in futures.values():
            future.result()

    def find_object(self, resource: Resource) -> tuple[str, c_void_p]:
        """The libvirt type name and the handle of the object that is or contains `resource`."""
        match resource:
            case Entry():
                return self.find_object(resource.network)
            case Secret():
                return "Secret", self.get_handle("Secret", "LookupByUsage", _ISCSI, resource.name)
            case Volume() | Seed():
                return "StorageVol", self.get_handle(
                    "StorageVol", "LookupByKey", get_volume_path(resource)
                )
        kind = {Pool: "StoragePool", Network: "Network", Domain: "Domain"}[type(resource)]
        return kind, self.get_handle(kind, "LookupByName", resource.name)

    def read_xml(self, resource: Resource) -> str:
        kind, handle = self.find_object(resource)
        return call_string_function(f"vir{kind}GetXMLDesc", handle, 0)

    def delete_object(self, resource: Resource) -> None:
        kind, handle = self.find_object(resource)
        match resource:
            case Entry():
                _update_network(
                    handle, _DELETE, resource.kind, definitions.format_entry_xml(resource)
                )
            case Volume() | Seed():
                call_int_function("virStorageVolDelete", handle, 0)
            case Secret() | Domain(network=None):
                call_int_function(f"vir{kind}Undefine", handle)
            case _:
                call_int_function(f"vir{kind}Destroy", handle)
                call_int_function(f"vir{kind}Undefine", handle)

    @cached_property
    def _pool(self) -> c_void_p:
        return self.get_handle("StoragePool", "LookupByName", "default")

    def _create_object(self, resource: Resource, wait_for_dependencies: Callable[[], None]) -> None:
        match resource:
            case Pool():
                pool = self.get_handle(
                    "StoragePool", "DefineXML", definitions.format_pool_xml(resource), 0
                )
                with_build = 1
                call_int_function("virStoragePoolCreate", pool, with_build)
                call_int_function("virStoragePoolSetAutostart", pool, resource.autostart)
            case Volume():
                wait_for_dependencies()
                self._create_volume(resource)
            case Seed():
                self._upload_extents(
                    self._define_volume(resource.name), [build_seed_content(resource)]
                )
            case Network():
                network = self.get_handle(
                    "Network", "DefineXML", definitions.format_network_xml(resource)
                )
                call_int_function("virNetworkCreate", network)
                call_int_function("virNetworkSetAutostart", network, 1)
            case Entry():
                _update_network(
                    self.find_object(resource)[1],
                    _ADD,
                    resource.kind,
                    definitions.format_entry_xml(resource),
                )
            case Secret():
                _set_secret_value(
                    self.get_handle(
                        "Secret", "DefineXML", definitions.format_secret_xml(resource), 0
                    ),
                    resource,
                )
            case Domain():
                domain = self.get_handle(
                    "Domain", "DefineXML", definitions.format_domain_xml(resource)
                )
                if resource.network:
                    wait_for_dependencies()
                    call_int_function("virDomainCreate", domain)
                    _wait_for_lease(domain)

    def _update_object(
        self, old: Resource, new: Resource, wait_for_dependencies: Callable[[], None]
    ) -> None:
        _, handle = self.find_object(new)
        match old, new:
            case _, Pool(autostart=autostart):
                call_int_function("virStoragePoolSetAutostart", handle, autostart)
            case _, Volume(size=size):
                call_int_function("virStorageVolResize", handle, c_ulonglong(size), 0)
            case _, Seed() as seed:
                self._upload_extents(handle, [build_seed_content(seed)])
            case _, Network(gateway_name=str(name)) as network:
                _update_network(
                    handle,
                    _ADD,
                    "DnsRecord",
                    definitions.format_dns_host_xml(network.get_ip(1), name),
                )
            case _, Entry(kind="DhcpReservation") as entry:
                _update_network(handle, _MODIFY, entry.kind, definitions.format_entry_xml(entry))
            case Entry() as old_entry, Entry() as entry:
                _update_network(
                    handle, _DELETE, entry.kind, definitions.format_entry_xml(old_entry)
                )
                _update_network(handle, _ADD, entry.kind, definitions.format_entry_xml(entry))
            case _, Secret() as secret:
                _set_secret_value(handle, secret)
            case Domain() as old_domain, Domain() as domain:
                scope = _AFFECT_LIVE_AND_CONFIG if domain.network else _AFFECT_CONFIG
                call_int_function("virDomainSetVcpusFlags", handle, domain.vcpu, scope)
                wait_for_dependencies()
                for position in range(len(old_domain.disks), len(domain.disks)):
                    disk = definitions.format_disk_xml(domain.disks[position], position)
                    call_int_function("virDomainAttachDeviceFlags", handle, disk, scope)

    def _create_volume(self, volume: Volume) -> None:
        if volume.clone_source:
            _, original = self.find_object(volume.clone_source)
            xml = definitions.format_volume_xml(volume.name, volume.format)
            self.get_handle("StorageVol", "CreateXMLFrom", xml, original, 0, parent=self._pool)
        elif not volume.image:
            self._define_volume(volume.name, volume.format, volume.size, volume.base)
        elif volume.is_downloaded_by_host:
            # libvirt has no download API, so this runs the equivalent command on the host. With
            # several requests in flight, qemu-img hangs intermittently.
            options = ("-m", "1", "-f", "raw", "-O", "raw")
            self.hypervisor.run_command(
                "qemu-img", "convert", *options, volume.image.source, get_volume_path(volume)
            )
            call_int_function("virStoragePoolRefresh", self._pool, 0)
        else:
            self._upload_extents(self._define_volume(volume.name), _read_extents(volume.image))

    def _define_volume(
        self, name: str, format: str = "raw", size: int = 0, base: Volume | None = None
    ) -> c_void_p:
        xml = definitions.format_volume_xml(name, format, size, base)
        return self.get_handle("StorageVol", "CreateXML", xml, 0, parent=self._pool)

    def _upload_extents(self, volume: c_void_p, extents: Extents) -> None:
        stream = self.get_handle("Stream", "New", 0)
        call_int_function(
            "virStorageVolUpload", volume, stream, c_ulonglong(0), c_ulonglong(0), _SPARSE
        )
        for extent in extents:
            if isinstance(extent, int):
                call_int_function("virStreamSendHole", stream, c_longlong(extent), 0)
            else:
                call_int_function("virStreamSend", stream, extent, c_size_t(len(extent)))
        call_int_function("virStreamFinish", stream)


def _get_dependencies(resource: Resource) -> list[Resource]:
    match resource:
        case Volume():
            return [other for other in (resource.base, resource.clone_source) if other]
        case Domain():
            return [other for other in (*resource.disks, resource.network, resource.seed) if other]
    return []


def _update_network(network: c_void_p, command: int, kind: str, xml: str) -> None:
    call_int_function(
        "virNetworkUpdate", network, command, _SECTIONS[kind], -1, xml, _AFFECT_LIVE_AND_CONFIG
    )


def _set_secret_value(handle: c_void_p, secret: Secret) -> None:
    call_int_function("virSecretSetValue", handle, secret.value, c_size_t(len(secret.value)), 0)


def _wait_for_lease(domain: c_void_p) -> None:
    # The polling interval of `wait_until` is too long for a lower bound.
    deadline = time.monotonic() + _LEASE_TIMEOUT
    while not call_int_function("virDomainInterfaceAddresses", domain, byref(c_void_p()), 0, 0):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {_LEASE_TIMEOUT} s for a lease")
        time.sleep(0.02)


def _read_extents(image: Image) -> Iterator[bytes | int]:
    if image.compressor:
        command = (image.compressor, "--decompress", "--stdout", image.source)
        with subprocess.Popen(command, stdout=subprocess.PIPE, pipesize=MIB) as decompressor:
            assert decompressor.stdout
            while data := decompressor.stdout.read(_MESSAGE_BYTES):
                yield data
        return
    with image.uncompressed_path.open("rb") as file:
        position, size = 0, image.uncompressed_path.stat().st_size
        while position < size:
            start = os.lseek(file.fileno(), position, os.SEEK_DATA)
            if start > position:
                yield start - position
            position = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            offsets = [
                start,
                *range(start + _FIRST_MESSAGE_BYTES, position, _MESSAGE_BYTES),
                position,
            ]
            for offset, end in pairwise(offsets):
                yield os.pread(file.fileno(), end - offset, offset)
