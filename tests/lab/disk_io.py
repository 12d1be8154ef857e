"""Disk I/O through a running QEMU, which accesses the same bytes as the guest's device."""

import os
import re
import time
from typing import Any

from .hypervisor import Hypervisor
from .process import wait_until
from .programs import MIB, declare_resource
from .stack import Json

MARKER_BYTES = 16
_SECTOR_BYTES = 512


def declare_idle_domain(
    name: str | None, *volume_ids: str, options: Json | None = None, **properties: Any
) -> Json:
    """A running Domain with no operating system, and a virtio disk for each of `volume_ids`."""
    disks = [{"volumeId": volume_id} for volume_id in volume_ids] or None
    defaults = {"memory": "64MiB", "running": True, "shutdownTimeout": "0s", "disks": disks}
    return declare_resource("Domain", options, name=name, **defaults | properties)


def format_disk_xml(path: str, target: str = "vda", image_format: str = "raw") -> str:
    return (
        f"<disk type='file' device='disk'><driver name='qemu' type='{image_format}'/>"
        f"<source file='{path}'/><target dev='{target}' bus='virtio'/></disk>"
    )


def create_raw_image(hypervisor: Hypervisor, path: str, marker: str = "") -> str:
    """Creates a raw image of 1 MiB that starts with `marker`, and returns `path`."""
    hypervisor.get_path(path).parent.mkdir(parents=True, exist_ok=True)
    hypervisor.get_path(path).write_bytes(marker.encode().ljust(MIB, b"\0"))
    set_unique_mtime(hypervisor, path)
    return path


def set_unique_mtime(hypervisor: Hypervisor, path: str) -> None:
    """The provider detects links by equal timestamps, which files written in one tick also have."""
    os.utime(hypervisor.get_path(path), ns=(time.time_ns(),) * 2)


def create_overlay(
    hypervisor: Hypervisor, path: str, backing_path: str, backing_format: str = "raw"
) -> str:
    """Creates a qcow2 overlay of `backing_path` without libvirt, and returns `path`."""
    hypervisor.get_path(path).parent.mkdir(parents=True, exist_ok=True)
    hypervisor.run_command(
        "qemu-img", "create", "-fqcow2", "-F", backing_format, "-b", backing_path, path
    )
    return path


def write_marker(hypervisor: Hypervisor, domain: str, marker: str, target: str = "vda") -> None:
    """Writes `marker` to the first sector of the virtio disk `target`."""
    assert len(marker) <= MARKER_BYTES
    hypervisor.get_path("/run/marker").write_bytes(marker.encode().ljust(_SECTOR_BYTES, b"\0"))
    output = _run_qemu_io(hypervisor, domain, target, f"write -f -s /run/marker 0 {_SECTOR_BYTES}")
    assert f"wrote {_SECTOR_BYTES}/{_SECTOR_BYTES} bytes" in output, output


def read_marker(hypervisor: Hypervisor, domain: str, target: str = "vda") -> str:
    """The first bytes of the virtio disk `target` as Latin-1, up to the first NUL."""
    output = _run_qemu_io(hypervisor, domain, target, f"read -v 0 {MARKER_BYTES}")
    hex_dump = re.search(rf"00000000: +((?:[0-9a-f]{{2}} ){{{MARKER_BYTES}}})", output)
    assert hex_dump, output
    return bytes.fromhex(hex_dump[1]).partition(b"\0")[0].decode("latin-1")


def write_pattern(hypervisor: Hypervisor, domain: str, offset: int, value: int) -> None:
    """Fills the sector of `vda` at the byte `offset` with the byte `value`."""
    command = f"write -f -P {value} {offset} {_SECTOR_BYTES}"
    assert "wrote" in _run_qemu_io(hypervisor, domain, "vda", command)


def read_pattern(hypervisor: Hypervisor, domain: str, offset: int) -> int:
    """The byte of `vda` at `offset`."""
    output = _run_qemu_io(hypervisor, domain, "vda", f"read -v {offset} 1")
    return int(output.partition(f"{offset:08x}:")[2].split()[0], 16)


def read_marker_after_restart(hypervisor: Hypervisor, domain: str, target: str = "vda") -> str:
    """Like `read_marker`, in a new QEMU that is started from the persistent definition."""
    if is_running(hypervisor, domain):
        hypervisor.run_virsh("destroy", domain)
    hypervisor.run_virsh("start", domain)
    return read_marker(hypervisor, domain, target)


def get_disk_capacity(hypervisor: Hypervisor, domain: str, target: str = "vda") -> int:
    return int(hypervisor.run_virsh("domblkinfo", domain, target).split()[1])


def get_disk_sources(hypervisor: Hypervisor, domain: str) -> dict[str, str]:
    """The source of each target in the persistent definition."""
    rows = hypervisor.run_virsh("domblklist", domain, "--inactive").splitlines()
    return dict(map(str.split, rows))


def is_running(hypervisor: Hypervisor, domain: str) -> bool:
    return hypervisor.run_virsh("domstate", domain) == "running"


def _run_qemu_io(hypervisor: Hypervisor, domain: str, target: str, command: str) -> str:
    """Returns the output of `command`, which QEMU prints to its log and not to the monitor."""
    definition = hypervisor.get_xml("domain", domain, inactive=False)
    alias = definition.find(f"devices/disk/target[@dev='{target}']/../alias")
    assert alias is not None, f"the running domain {domain} has no disk {target}"
    device = f"/machine/peripheral/{alias.get('name')}/virtio-backend"
    log_file = hypervisor.get_path(f"/var/log/libvirt/qemu/{domain}.log")
    offset = log_file.stat().st_size
    monitor_command = f'qemu-io -d {device} "{command}"'
    error = hypervisor.run_virsh("qemu-monitor-command", domain, "--hmp", monitor_command)
    assert not error, error

    def read_output() -> str | None:
        output = log_file.read_bytes()[offset:].decode(errors="replace")
        return output if "ops/sec" in output or "failed" in output else None

    return wait_until(f"the output of `{command}` on {target} of {domain}", read_output, timeout=30)
