"""Snapshots under AppArmor, of an overlay in a custom pool, a logical volume and an NFS file."""

from lab.disk_io import declare_idle_domain, get_disk_sources
from lab.programs import MIB, deploy_program, set_properties
from lab.snapshots import declare_snapshot, list_snapshots
from lab.volumes import declare_volume

from .storage import (
    CUSTOM_PATH,
    assert_confined,
    declare_custom_pool,
    declare_logical_pool,
    declare_nfs_pool,
    export_directory,
    read_first_byte,
    run_qemu_io,
)


def write_first_byte(hypervisor, value, disk_count=1):
    for index in range(disk_count):
        run_qemu_io(hypervisor, "vm", index, f"write -f -P {ord(value)} 0 512")


def test_internal_snapshot_with_memory_is_reverted_and_deleted(stack, hypervisor):
    (stack.project / "base").write_bytes(b"a" * MIB)
    program = {
        "custom": declare_custom_pool(),
        "base": declare_volume("base", pool="${custom.name}", source="base"),
        "top": declare_volume("top", pool="${custom.name}", baseVolumeId="${base.id}"),
        "vm": declare_idle_domain("vm", "${top.id}"),
        "snapshot": declare_snapshot("before", includeMemory=True),
    }
    deploy_program(stack, program)
    write_first_byte(hypervisor, "b")

    set_properties(program["snapshot"], revertTrigger="1")
    deploy_program(stack, program)
    assert hypervisor.run_virsh("domstate", "vm", "--reason") == "running (restored)"
    assert read_first_byte(hypervisor, "vm") == b"a"
    assert_confined(hypervisor, "vm")

    del program["snapshot"]
    deploy_program(stack, program)
    assert hypervisor.run_command("ls", CUSTOM_PATH).split() == ["base", "top"]
    stack.assert_clean()


def test_external_snapshot_is_merged_live_or_at_the_next_stop(stack, hypervisor):
    export_directory(hypervisor, "squashed", "root_squash")
    program = {
        "custom": declare_custom_pool(),
        "vg": declare_logical_pool(),
        "nfs": declare_nfs_pool("squashed"),
        "device": declare_volume("device", pool="${vg.name}", size="4MiB"),
        "file": declare_volume("file", pool="${nfs.name}", size="4MiB"),
        "vm": declare_idle_domain("vm", "${device.id}", "${file.id}"),
    }
    snapshot = declare_snapshot("before", pool="${custom.name}")

    def assert_merged(value):
        assert (get_disk_sources(hypervisor, "vm"), list_snapshots(hypervisor)) == (sources, [])
        files = hypervisor.run_command("find", CUSTOM_PATH, "/exports", "-type", "f").split()
        assert files == ["/exports/squashed/file"]
        assert [read_first_byte(hypervisor, "vm", index) for index in (0, 1)] == [value] * 2

    deploy_program(stack, program)
    sources = get_disk_sources(hypervisor, "vm")
    deploy_program(stack, program | {"snapshot": snapshot})
    write_first_byte(hypervisor, "a", 2)
    print(deploy_program(stack, program))

    deploy_program(stack, program | {"snapshot": snapshot})
    write_first_byte(hypervisor, "b", 2)
    set_properties(snapshot, revertTrigger="1")
    deploy_program(stack, program | {"snapshot": snapshot})
    assert [read_first_byte(hypervisor, "vm", index) for index in (0, 1)] == [b"a"] * 2
    write_first_byte(hypervisor, "c", 2)
    assert "stays until Pulumi next stops" in deploy_program(stack, program)
    stack.assert_clean()

    set_properties(program["vm"], running=False)
    deploy_program(stack, program)
    set_properties(program["vm"], running=True)
    deploy_program(stack, program)
    assert_merged(b"c")
    assert_confined(hypervisor, "vm")
    stack.assert_clean()
