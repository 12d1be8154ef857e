"""The minimal guest: Debian's cloud kernel and busybox, with the scripts in `rootfs/`.

It runs DHCP on every NIC, brings hot-plugged NICs and vCPUs online, and handles ACPI shutdown
requests. The kernel argument `lab.nodhcp` disables DHCP, and `lab.deaf` disables the shutdown
handler. A clean shutdown writes `clean shutdown <boot id>` to the console and at offset 512 of
every writable disk.
"""

from pathlib import Path
from typing import TypedDict

from .project import LAB_DIRECTORY, require_artifact

REPORT_PORT = 7777
SHELL_PORT = 7778


class Guest:
    """The guest's files. `kernel` and `initrd` are paths on every hypervisor."""

    kernel = "/var/lib/libvirt/boot/vmlinuz"
    initrd = "/var/lib/libvirt/boot/initrd"

    def __init__(self) -> None:
        self.image = require_artifact("build/guest/disk.qcow2", "lab")
        """A BIOS-bootable disk image, as a path on the client."""
        self.cmdline = (LAB_DIRECTORY / "cmdline").read_text().strip()
        """The kernel arguments of `image`, which minimize boot time under emulation."""


def get_debian_image() -> Path:
    """A BIOS-bootable Debian image with cloud-init, Ignition, the guest agent and sshd."""
    return require_artifact("build/debian/disk.qcow2", "debian")


class Disk(TypedDict):
    name: str
    sizeBytes: int
    serial: str
    readOnly: bool
    head: str
    """The first 64 bytes, in hexadecimal."""
    cleanShutdownOf: str | None
    """The id of the last boot that shut down cleanly with this disk attached."""


class Nic(TypedDict):
    name: str
    mac: str
    addresses: list[str]
    """In CIDR notation."""


class GuestReport(TypedDict):
    """The hardware and first-boot data that a guest detects at the time of the request."""

    bootId: str
    memoryBytes: int
    """The kernel's `MemTotal`, which is slightly less than the domain's memory."""
    cpus: int
    cmdline: str
    product: str
    hwrng: bool
    agentPort: bool
    hvc0: bool
    disks: list[Disk]
    nics: list[Nic]
    share: str | None
    """With the kernel argument `lab.share`: the file `hello` in the virtiofs share `share`."""
    ignition: str | None
    combustion: str | None
    """The fw_cfg entries of Ignition and Combustion."""
    cidata: dict[str, str | None] | None
    """The cloud-init seed's four files by name, or None without a seed."""
