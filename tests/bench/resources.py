"""A provider-neutral description of resources, which each contender translates."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lab import Guest
from lab.programs import DEFAULT_POOL_PATH, GIB

MEMORY_MIB = 256
"""The memory of every domain."""


@dataclass(frozen=True)
class Pool:
    name: str
    autostart: bool = True

    @property
    def path(self) -> str:
        return f"/var/lib/libvirt/{self.name}"


@dataclass(frozen=True)
class Image:
    uncompressed_path: Path
    """The file with the expected content of the volume."""
    source: str
    """Where contenders get it: a URL, or a path on the client."""
    format: Literal["raw", "qcow2"] = "qcow2"
    compressor: str | None = None
    """The program that compressed `source`."""


@dataclass(frozen=True)
class Volume:
    name: str
    size: int = GIB
    """Ignored with an `image`."""
    image: Image | None = None
    is_downloaded_by_host: bool = False
    """Whether the hypervisor downloads `image`."""
    clone_source: "Volume | None" = None
    """The volume to clone, which has the content `image`."""
    base: "Volume | None" = None

    @property
    def format(self) -> str:
        return self.image.format if self.image else "qcow2"


@dataclass(frozen=True)
class Seed:
    name: str
    kind: Literal["CloudInitDisk", "Ignition", "Combustion"] = "CloudInitDisk"
    hostname: str = "first"

    @property
    def text(self) -> str:
        file = {"path": "/etc/hostname", "contents": {"source": f"data:,{self.hostname}"}}
        config = {"ignition": {"version": "3.3.0"}, "storage": {"files": [file]}}
        return {
            "CloudInitDisk": f"#cloud-config\nhostname: {self.hostname}\n",
            "Ignition": json.dumps(config),
            "Combustion": f"#!/bin/sh\necho {self.hostname} >/etc/hostname\n",
        }[self.kind]


@dataclass(frozen=True)
class Network:
    """Isolated, with DHCP."""

    name: str
    number: int = 0
    gateway_name: str | None = None
    """A name in its DNS."""

    def get_ip(self, last_octet: int) -> str:
        return f"10.17.{self.number}.{last_octet}"


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Literal["DhcpReservation", "DnsRecord"]
    network: Network
    number: int
    suffix: str = "first"

    @property
    def hostname(self) -> str:
        return f"{self.name}-{self.suffix}"

    @property
    def ip(self) -> str:
        return self.network.get_ip(10 + self.number)

    @property
    def mac(self) -> str:
        return f"52:54:00:17:00:{self.number:02x}"


@dataclass(frozen=True)
class Secret:
    name: str
    value: str = "hush-first"


@dataclass(frozen=True)
class Domain:
    """With `network`, it runs and the deployment waits for its address. Otherwise it is stopped."""

    name: str
    disks: tuple[Volume, ...] = ()
    vcpu: int = 1
    max_vcpu: int | None = None
    network: Network | None = None
    seed: Seed | None = None
    boots_kernel: bool = False
    """Whether QEMU loads the kernel. Firmware polls its disk, so its time varies with CPU load."""

    @property
    def boot_inputs(self) -> dict[str, str]:
        """The direct kernel boot inputs, which have the same names in every provider."""
        if not self.boots_kernel:
            return {}
        return {"kernel": Guest.kernel, "initrd": Guest.initrd, "cmdline": Guest().cmdline}


Resource = Pool | Volume | Seed | Network | Entry | Secret | Domain
Program = Sequence[Resource]
"""Resources in dependency order. Their names are unique, and are valid identifiers."""


def get_type_name(resource: Resource) -> str:
    """The name of its resource type."""
    if isinstance(resource, Seed | Entry):
        return resource.kind
    return "Domain" if isinstance(resource, Domain) else type(resource).__name__


def get_volume_path(resource: Volume | Seed) -> str:
    return f"{DEFAULT_POOL_PATH}/{resource.name}"
