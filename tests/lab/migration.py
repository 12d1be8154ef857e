"""Two hypervisors with a link between them, and a guest that writes numbered blocks."""

from collections.abc import Sequence
from typing import Any

from .guest import SHELL_PORT
from .hypervisor import Hypervisor
from .process import run_command, wait_until
from .programs import declare_booting_domain, declare_resource, set_properties
from .stack import Json

LINK_ADDRESSES = ("10.99.0.1", "10.99.0.2")
LINK_INTERFACE = "peer0"
GUEST_ADDRESS = "10.17.0.10"
POOL_PATH = "/var/lib/libvirt/pool"
# The guest's shutdown marker is below it.
_FIRST_SECTOR = 2048
_SECTOR_BYTES = 512


def link_hypervisors(first: Hypervisor, second: Hypervisor) -> None:
    """Connects their network namespaces, at `LINK_ADDRESSES`."""
    ends = [("name", LINK_INTERFACE, "netns", str(host.pid)) for host in (first, second)]
    run_command("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
    for host, address in zip((first, second), LINK_ADDRESSES, strict=True):
        host.run_command("ip", "address", "add", f"{address}/30", "dev", LINK_INTERFACE)
        host.run_command("ip", "link", "set", LINK_INTERFACE, "up")


def get_link_address(host: Hypervisor) -> str:
    row = host.run_command("ip", "-brief", "-4", "address", "show", LINK_INTERFACE)
    return row.split()[-1].partition("/")[0]


def get_received_bytes(host: Hypervisor) -> int:
    """The bytes that `host` has received over the link."""
    return int(host.run_command("cat", f"/sys/class/net/{LINK_INTERFACE}/statistics/rx_bytes"))


def declare_guest(*volumes: str, **properties: Any) -> dict[str, Json]:
    """A network, and the booting Domain `vm` at `GUEST_ADDRESS` with the Volumes `volumes`."""
    interface = {"networkId": "${net.id}", "addresses": [GUEST_ADDRESS], "waitForIp": True}
    defaults = {
        "name": "vm",
        "memory": "128MiB",
        "disks": [{"volumeId": f"${{{name}.id}}"} for name in volumes],
        "networkInterfaces": [interface],
    }
    return {
        "net": declare_resource("Network", mode="isolated", addresses=["10.17.0.0/24"]),
        "vm": declare_booting_domain(**defaults | properties),
    }


def set_host(program: dict[str, Json], host: Hypervisor, uri: str = "", **migration: Any) -> None:
    """Moves every resource to `host`, over unencrypted TCP unless `migration` says otherwise."""
    migration = {"transport": "tcp", "address": get_link_address(host)} | migration
    for resource in program.values():
        set_properties(resource, host=uri or host.uri)
        if resource["type"] == "libvirt:Domain":
            set_properties(
                resource, migration={k: v for k, v in migration.items() if v is not None}
            )


def assert_host_is_empty(host: Hypervisor) -> None:
    """Asserts that `host` has no object, record or file but its empty default pool."""
    objects = (host.list_objects(), host.run_virsh("secret-list"))
    assert objects == ({"pool": ["default"]}, ""), objects
    state_directories = ("qemu/nvram", "swtpm", "images", "pool")
    paths = [host.get_path(f"/var/lib/libvirt/{name}") for name in state_directories]
    assert [file for path in paths for file in path.rglob("*") if file.is_file()] == []


def run_in_guest(host: Hypervisor, script: str) -> str:
    """Runs `script` in the shell of the guest at `GUEST_ADDRESS`."""
    command = f'echo "$1" | nc -N -w 60 {GUEST_ADDRESS} {SHELL_PORT}'
    return host.run_command("sh", "-c", command, "sh", script + "\nexit")


class BlockWriter:
    """Makes the guest write one numbered sector after another to each of `disks`, past its cache.

    The guest counts the writes that have succeeded in its memory.
    """

    def __init__(self, host: Hypervisor, disks: Sequence[str] = ("vda",)) -> None:
        self._disks, self._count = disks, 0
        self.boot_id = host.get_guest_report(GUEST_ADDRESS)["bootId"]
        script = f"""
            echo 0 >/run/count
            for number in $(seq 0 9999); do
                printf '%-{_SECTOR_BYTES - 1}s\\n' $number >/run/block
                for disk in {" ".join(disks)}; do
                    dd if=/run/block of=/dev/$disk seek=$(({_FIRST_SECTOR} + number)) \\
                        oflag=direct conv=notrunc,fsync || break 2
                done
                echo $((number + 1)) >/run/next && mv /run/next /run/count
                usleep 300000
            done </dev/null >/dev/null 2>&1 &
        """
        run_in_guest(host, script)

    def assert_no_write_is_lost(self, host: Hypervisor) -> None:
        """Asserts that the same boot still writes on `host`, and reads back all of its blocks."""
        assert host.get_guest_report(GUEST_ADDRESS)["bootId"] == self.boot_id
        previous_count = self._read_count(host)
        wait_until("another write", lambda: self._read_count(host) > previous_count)
        self.assert_blocks_are_readable(host)

    def assert_blocks_are_readable(self, host: Hypervisor) -> None:
        """Asserts that the guest reads back each block that was counted at the last query."""
        assert self._count > 0
        for disk in self._disks:
            command = f"dd if=/dev/{disk} skip={_FIRST_SECTOR} count={self._count} iflag=direct"
            blocks = run_in_guest(host, f"{command} 2>/dev/null | tr -d ' '").split()
            assert blocks == [str(number) for number in range(self._count)], disk

    def _read_count(self, host: Hypervisor) -> int:
        self._count = int(run_in_guest(host, "cat /run/count"))
        return self._count
