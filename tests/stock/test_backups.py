"""Backups of a confined guest's disks, between a directory, a volume group and an NFS export."""

from lab.disk_io import declare_idle_domain
from lab.programs import deploy_program, get_resource_states, set_properties
from lab.records import list_other_secrets
from lab.volumes import declare_volume

from .storage import (
    IMAGE,
    assert_confined,
    declare_custom_pool,
    declare_logical_pool,
    declare_nfs_pool,
    export_directory,
    read_disk,
    read_first_byte,
    run_qemu_io,
    write_images,
)


def test_confined_guest_is_backed_up_to_lvm_and_nfs(stack, hypervisor):
    export_directory(hypervisor, "nfs", "root_squash")
    write_images(stack)
    program = {
        "custom": declare_custom_pool(),
        "vg": declare_logical_pool(),
        "nfs": declare_nfs_pool("nfs"),
        "base": declare_volume("base", pool="${custom.id}", source="image.qcow2"),
        "root": declare_volume("root", pool="${custom.id}", baseVolumeId="${base.id}"),
        "data": declare_volume("data", pool="${vg.id}", size="8MiB"),
        "vm": declare_idle_domain("vm", "${root.id}", "${data.id}"),
    }
    deploy_program(stack, program)
    hypervisor.run_virsh("snapshot-create-as vm --disk-only --diskspec vdb,snapshot=no")
    for disk_index in range(2):
        run_qemu_io(hypervisor, "vm", disk_index, "write -f -P 7 0 512")

    program |= {
        "to-lvm": declare_volume("to-lvm", pool="${vg.id}", cloneFrom="${root.id}"),
        "to-nfs": declare_volume("to-nfs", pool="${nfs.id}", cloneFrom="${root.id}"),
        "from-lvm": declare_volume("from-lvm", pool="${custom.id}", cloneFrom="${data.id}"),
    }
    deploy_program(stack, program)
    assert_confined(hypervisor, "vm")
    # libvirt has rewritten the guest's profile for each copy.
    run_qemu_io(hypervisor, "vm", 0, "write -f -P 8 0 512")
    assert [read_first_byte(hypervisor, "vm", index) for index in range(2)] == [b"\x08", b"\x07"]

    set_properties(program["vm"], running=False)
    program["stopped"] = declare_volume(
        "stopped", {"dependsOn": ["${vm}"]}, pool="${custom.id}", cloneFrom="${root.id}"
    )
    deploy_program(stack, program)
    expected_contents = {
        "to-lvm": b"\x07" * 512 + IMAGE[512:],
        "to-nfs": b"\x07" * 512 + IMAGE[512:],
        "from-lvm": b"\x07" * 512,
        "stopped": b"\x08" * 512 + IMAGE[512:],
    }
    states = get_resource_states(stack)
    for name, expected in expected_contents.items():
        outputs = states[name]["outputs"]
        # Root can read an NFS volume only on the server's side.
        path = outputs["path"].replace("/data/nfs", "/exports/nfs")
        content = read_disk(hypervisor, path, outputs["format"])
        is_expected = content == expected.ljust(outputs["capacityBytes"], b"\0")
        assert is_expected, name
    assert list_other_secrets(hypervisor) == []
    stack.assert_clean()
