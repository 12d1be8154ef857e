"""Snapshot declarations, queries of what they leave on a host, and a scripted guest agent."""

import json
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

from .disk_io import declare_idle_domain, write_marker
from .hypervisor import Hypervisor
from .migration import run_in_guest
from .process import wait_until
from .programs import DEFAULT_POOL_PATH, declare_resource, deploy_program, set_properties
from .stack import Json, Stack
from .volumes import declare_volume

# libvirt's agent protocol is one JSON object per line. The guest's state is in its first sector.
_AGENT_SCRIPT = r"""
exec 3<>/dev/$(basename $(dirname $(grep -l guest_agent /sys/class/virtio-ports/*/name)))
set_state() {
    echo $1 >/run/state
    dd if=/run/state of=/dev/vda conv=sync,notrunc,fsync oflag=direct
}
set_state thawed
while read -r line <&3 || { usleep 100000; line=; }; do
    reply='"error":{"class":"CommandNotFound","desc":"The command is disabled"}'
    case "$(cat /run/state) $line" in
    *guest-sync*) id=${line##*:}; reply="\"return\":${id%%\}*}" ;;
    thawed*guest-get-time*) reply='"return":1' ;;
    thawed*guest-fsfreeze-freeze*)
        [ -e /run/refuse ] || { set_state frozen; reply='"return":1'; }
        while [ -e /run/stall ]; do usleep 100000; done ;;
    *guest-fsfreeze-thaw*) set_state thawed; reply='"return":1' ;;
    esac
    [ -z "$line" ] || echo "{$reply}" >&3
done
"""


def declare_snapshot(name: str | None, options: Json | None = None, **properties: Any) -> Json:
    """A DomainSnapshot of the Domain `vm`."""
    defaults = {"name": name, "domainId": "${vm.id}", "shutdownTimeout": "0s"}
    return declare_resource("DomainSnapshot", options, **defaults | properties)


def deploy_idle_guest(
    stack: Stack, hypervisor: Hypervisor, image_format: str = "qcow2", **properties: Any
) -> Json:
    """Runs `vm` with the marker `old` on the Volume `data`, and returns the program."""
    program = {
        "data": declare_volume("data", size="4MiB", format=image_format),
        "vm": declare_idle_domain("vm", "${data.id}", **properties),
    }
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "old")
    return program


def deploy_snapshot(
    stack: Stack, hypervisor: Hypervisor, image_format: str = "qcow2", **properties: Any
) -> Json:
    """The snapshot `before` has the marker `old`, and the guest `new`."""
    program = deploy_idle_guest(stack, hypervisor, image_format)
    program["snapshot"] = declare_snapshot("before", **properties)
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "new")
    return program


def revert_snapshot(stack: Stack, program: Json, trigger: str, name: str = "snapshot") -> str:
    set_properties(program[name], revertTrigger=trigger)
    return deploy_program(stack, program)


def get_undo_name(stack: Stack) -> str:
    return str(stack.get_resource_state("snapshot")["outputs"]["undoSnapshotName"])


def read_snapshot_marker(hypervisor: Hypervisor, name: str) -> str:
    """The marker on the first disk of `vm` in the snapshot `name`."""
    snapshot = ElementTree.fromstring(hypervisor.run_virsh("snapshot-dumpxml", "vm", name))
    path = snapshot.findall("domain/devices/disk/source")[0].attrib["file"]
    options = ["-l", name] if snapshot.findall("disks/disk[@snapshot='internal']") else []
    hypervisor.run_command("qemu-img", "convert", "-U", *options, path, "/run/snapshot")
    return hypervisor.get_path("/run/snapshot").read_bytes().partition(b"\0")[0].decode()


def list_snapshots(hypervisor: Hypervisor, domain: str = "vm") -> list[str]:
    return sorted(hypervisor.run_virsh("snapshot-list", domain, "--name").splitlines())


def list_files(hypervisor: Hypervisor, directory: str = DEFAULT_POOL_PATH) -> list[str]:
    return sorted(file.name for file in hypervisor.get_path(directory).iterdir())


def list_internal_snapshots(hypervisor: Hypervisor, path: str) -> list[str]:
    image_info = json.loads(hypervisor.run_command("qemu-img", "info", "-U", "--output=json", path))
    return sorted(snapshot["name"] for snapshot in image_info.get("snapshots", []))


def assert_no_snapshot_remains(hypervisor: Hypervisor, *file_names: str) -> None:
    """Asserts that `vm` writes to the default pool's only files, which have no snapshot."""
    assert list_snapshots(hypervisor) == []
    assert list_files(hypervisor) == sorted(file_names)
    for is_inactive in (True, False):
        definition = hypervisor.get_xml("domain", "vm", inactive=is_inactive)
        paths = [source.get("file", "") for source in definition.findall("devices/disk/source")]
        assert {PurePosixPath(path).name for path in paths if path} <= set(file_names)
    assert "pulumi-snapshots" not in hypervisor.run_virsh("dumpxml", "vm", "--inactive")
    for name in file_names:
        assert list_internal_snapshots(hypervisor, f"{DEFAULT_POOL_PATH}/{name}") == []


def start_scripted_agent(hypervisor: Hypervisor) -> None:
    """Runs an agent in the guest `vm` that writes `frozen` or `thawed` to the start of `vda`.

    It refuses to freeze while the guest has `/run/refuse`, and delays its answer while it has
    `/run/stall`.
    """
    script = f"cat >/run/agent <<'END'\n{_AGENT_SCRIPT}\nEND\n"
    run_in_guest(hypervisor, script + "sh /run/agent </dev/null >/dev/null 2>&1 &")
    wait_until("the agent", lambda: "state='connected'" in hypervisor.run_virsh("dumpxml", "vm"))
    wait_until("the agent's state", lambda: get_agent_state(hypervisor) == "thawed")


def get_agent_state(hypervisor: Hypervisor) -> str:
    """The state that the scripted agent has last written to the disk, as the guest reads it."""
    return run_in_guest(hypervisor, "dd if=/dev/vda count=1 iflag=direct 2>/dev/null | head -c 6")
