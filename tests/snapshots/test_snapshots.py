"""Snapshots of a booted guest that writes numbered blocks, and reads them back."""

import signal

import pytest

from lab import wait_until
from lab.interruptions import kill_plugin, restart_daemon
from lab.migration import GUEST_ADDRESS, BlockWriter, declare_guest, run_in_guest
from lab.programs import deploy_program, set_properties
from lab.snapshots import (
    assert_no_snapshot_remains,
    declare_snapshot,
    get_agent_state,
    list_snapshots,
    start_scripted_agent,
)
from lab.volumes import declare_volume

pytestmark = pytest.mark.no_dhcp_ping
FORMATS = ["qcow2", pytest.param("raw", marks=pytest.mark.slow)]


def declare_program(image_format, **properties):
    volumes = {name: declare_volume(name, size="16MiB", format=image_format) for name in "ab"}
    return volumes | declare_guest(*volumes, **properties)


def get_write_count(host):
    return int(run_in_guest(host, "cat /run/count"))


def count_blocks(host, disk):
    """The length of the sequence of numbered blocks, which must be all that `disk` has."""
    command = f"dd if=/dev/{disk} bs=256k skip=4 count=1 iflag=direct 2>/dev/null"
    blocks = run_in_guest(host, command).replace("\0", "").split()
    assert blocks == [str(number) for number in range(len(blocks))]
    return len(blocks)


def get_boot_id(host):
    return host.get_guest_report(GUEST_ADDRESS)["bootId"]


@pytest.mark.parametrize("image_format", FORMATS)
def test_revert_restores_all_disks_as_of_one_frozen_instant(image_format, stack, hypervisor):
    program = declare_program(image_format)
    deploy_program(stack, program)
    start_scripted_agent(hypervisor)
    writer = BlockWriter(hypervisor, ["vda", "vdb"])
    first_count = wait_until("a write", lambda: get_write_count(hypervisor))

    program["snapshot"] = declare_snapshot("before", shutdownTimeout="60s")
    deploy_program(stack, program)
    last_count = get_write_count(hypervisor) + 1
    assert get_agent_state(hypervisor) == "thawed"
    wait_until("later writes", lambda: get_write_count(hypervisor) > last_count + 1)
    writer.assert_no_write_is_lost(hypervisor)
    outputs = stack.get_resource_state("snapshot")["outputs"]
    assert outputs["sizeBytes"] > 0

    set_properties(program["snapshot"], revertTrigger="1")
    stack.write_program(program)
    assert (
        f"goes back to {outputs['createdAt']} on these disks: `vda`, `vdb`" in stack.run_preview()
    )
    stack.run_up()
    assert get_boot_id(hypervisor) != writer.boot_id
    counts = [count_blocks(hypervisor, disk) for disk in ("vda", "vdb")]
    assert first_count <= counts[1] <= counts[0] <= min(counts[1] + 1, last_count)
    assert get_agent_state(hypervisor) == "frozen"
    undo_name = stack.get_resource_state("snapshot")["outputs"]["undoSnapshotName"]
    assert list_snapshots(hypervisor) == ["before", undo_name]
    stack.assert_clean()

    writer = BlockWriter(hypervisor, ["vda", "vdb"])
    del program["snapshot"]
    deploy_program(stack, program)
    writer.assert_no_write_is_lost(hypervisor)
    assert_no_snapshot_remains(hypervisor, "a", "b")
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image_format", "firmware"), [("qcow2", "bios"), ("raw", "bios"), ("qcow2", "efi")]
)
def test_revert_with_memory_resumes_the_same_boot(image_format, firmware, stack, hypervisor):
    program = declare_program(image_format, firmware=firmware, memory="256MiB")
    deploy_program(stack, program)
    writer = BlockWriter(hypervisor, ["vda", "vdb"])
    run_in_guest(hypervisor, "echo old >/run/note")
    program["snapshot"] = declare_snapshot("before", includeMemory=True)
    deploy_program(stack, program)
    writer.assert_no_write_is_lost(hypervisor)
    stack.assert_clean()

    run_in_guest(hypervisor, "echo new >/run/note; dd if=/run/note of=/dev/vda conv=fsync")
    set_properties(program["snapshot"], revertTrigger="1")
    set_properties(program["a"], size="32MiB")
    assert "without its saved memory" not in deploy_program(stack, program)
    writer.assert_no_write_is_lost(hypervisor)
    assert run_in_guest(hypervisor, "cat /run/note").strip() == "old"
    assert get_agent_state(hypervisor) == "\0" * 6
    assert hypervisor.get_guest_report(GUEST_ADDRESS)["disks"][0]["sizeBytes"] == 32 << 20
    stack.assert_clean()

    program["c"] = declare_volume("c", size="1MiB", format=image_format)
    program["vm"]["properties"]["disks"].append({"volumeId": "${c.id}"})
    deploy_program(stack, program)
    set_properties(program["snapshot"], revertTrigger="2")
    stack.write_program(program)
    assert "its saved memory does not fit" in stack.run_preview()
    stack.run_up()
    report = hypervisor.get_guest_report(GUEST_ADDRESS)
    assert (report["bootId"] != writer.boot_id, len(report["disks"])) == (True, 3)
    stack.assert_clean()

    del program["snapshot"]
    deploy_program(stack, program)
    assert_no_snapshot_remains(hypervisor, "a", "b", "c")
    stack.assert_clean()


@pytest.mark.slow
def test_guest_is_thawed_whatever_fails(stack, hypervisor):
    program = declare_program("qcow2")
    deploy_program(stack, program)
    program["snapshot"] = declare_snapshot("before", quiesce=True)
    assert "Run qemu-guest-agent in the guest" in deploy_program(stack, program, fails=True)
    start_scripted_agent(hypervisor)
    run_in_guest(hypervisor, "touch /run/refuse")
    assert "could not freeze" in stack.run_up(fails=True)
    assert list_snapshots(hypervisor) == []
    run_in_guest(hypervisor, "rm /run/refuse")

    interruptions = [
        lambda up_process: up_process.send_signal(signal.SIGINT),
        kill_plugin,
        lambda _: restart_daemon(hypervisor),
    ]
    for interrupt in interruptions:
        run_in_guest(hypervisor, "touch /run/stall")
        with stack.start_up() as up_process:
            wait_until("the freeze", lambda: get_agent_state(hypervisor) == "frozen")
            interrupt(up_process)
            up_process.wait_for_output(fails=True)
        run_in_guest(hypervisor, "rm /run/stall")
        wait_until("the thaw", lambda: get_agent_state(hypervisor) == "thawed")

    run_in_guest(hypervisor, "touch /run/refuse")
    set_properties(program["snapshot"], quiesce=None)
    assert "as after a power failure" in deploy_program(stack, program)
    assert list_snapshots(hypervisor) == ["before"]
    stack.assert_clean()
