"""Migrations between two stock hypervisors, and storage moves on one."""

from uuid import uuid4

import pytest

from lab.disk_io import declare_idle_domain
from lab.programs import declare_resource, deploy_program, set_properties
from lab.records import list_records
from lab.volumes import declare_volume

from .storage import (
    CUSTOM_PATH,
    IMAGE,
    USER_DATA,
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
from .vm import StockHypervisor

# libvirt takes the first free ports for the memory and for the disks.
MIGRATION_PORTS = (49152, 49153)
NFS_PORT = 2049
UNUSED_HOST_OBJECTS = {"network": ["default"]}
WRITTEN_SECTOR = b"\x07" * 512


@pytest.fixture
def destination(hypervisor):
    """A second VM, whose migration ports are on the loopback of `hypervisor`."""
    with StockHypervisor() as destination:
        destination.run_script(f"""
            hostname second; echo 127.0.0.1 second >>/etc/hosts
            echo 'host_uuid = "{uuid4()}"' >>/etc/libvirt/libvirtd.conf
            systemctl restart libvirtd
        """)
        for port in MIGRATION_PORTS:
            hypervisor.forward_port_to(destination, port)
        yield destination


def set_host(program, host):
    for resource in program.values():
        set_properties(resource, host=host.uri)
    set_properties(program["vm"], migration={"transport": "tcp", "address": "127.0.0.1"})


def write_first_sector(hypervisor, disk_index):
    run_qemu_io(hypervisor, "vm", disk_index, "write -f -P 7 0 512")


def assert_disk_starts_with(hypervisor, path, expected, image_format="raw"):
    content = read_disk(hypervisor, path, image_format)
    is_expected = content == expected.ljust(len(content), b"\0")
    assert is_expected


def test_confined_guest_migrates_with_an_overlay_and_a_logical_volume(
    stack, hypervisor, destination
):
    write_images(stack)
    program = {
        "custom": declare_custom_pool(),
        "vg": declare_logical_pool(),
        "base": declare_volume("base", pool="${custom.id}", source="image.qcow2"),
        "root": declare_volume("root", pool="${custom.id}", baseVolumeId="${base.id}"),
        "data": declare_volume("data", pool="${vg.id}", size="8MiB"),
        "seed": declare_resource("CloudInitDisk", pool="${custom.id}", userData=USER_DATA),
        "vm": declare_idle_domain("vm", "${root.id}", "${data.id}", cloudInitDiskId="${seed.id}"),
    }
    set_host(program, hypervisor)
    deploy_program(stack, program)
    for disk_index in range(2):
        write_first_sector(hypervisor, disk_index)

    set_host(program, destination)
    assert "downtime" in deploy_program(stack, program)
    assert_confined(destination, "vm")
    assert [read_first_byte(destination, "vm", index) for index in range(2)] == [b"\x07"] * 2
    assert_disk_starts_with(
        destination, f"{CUSTOM_PATH}/root", WRITTEN_SECTOR + IMAGE[512:], "qcow2"
    )
    assert_disk_starts_with(destination, "/dev/vg/data", WRITTEN_SECTOR)
    assert (hypervisor.list_objects(), list_records(hypervisor)) == (UNUSED_HOST_OBJECTS, {})
    stack.assert_clean()
    destination.run_virsh("destroy vm; start vm")
    assert read_first_byte(destination, "vm") == b"\x07"


def test_volumes_on_nfs_are_neither_copied_nor_deleted(stack, hypervisor, destination):
    export_directory(hypervisor, "nfs", "root_squash,insecure")
    destination.forward_port_to(hypervisor, NFS_PORT)
    program = {
        "nfs": declare_nfs_pool("nfs"),
        "data": declare_volume("data", pool="${nfs.id}", size="8MiB"),
        "seed": declare_resource("CloudInitDisk", pool="${nfs.id}", userData=USER_DATA),
        "vm": declare_idle_domain("vm", "${data.id}", cloudInitDiskId="${seed.id}"),
    }
    set_host(program, hypervisor)
    deploy_program(stack, program)
    write_first_sector(hypervisor, 0)
    inodes = hypervisor.run_command("ls", "-i", "/exports/nfs")

    set_host(program, destination)
    assert "the storage is shared" in deploy_program(stack, program)
    assert_confined(destination, "vm")
    assert read_first_byte(destination, "vm") == b"\x07"
    assert hypervisor.run_command("ls", "-i", "/exports/nfs") == inodes
    assert (hypervisor.list_objects(), list_records(hypervisor)) == (UNUSED_HOST_OBJECTS, {})
    stack.assert_clean()
    stack.run_destroy()
    assert hypervisor.run_command("ls", "/exports/nfs") == ""


def test_disk_of_a_confined_guest_moves_to_a_logical_volume_and_back(stack, hypervisor):
    write_images(stack)
    root = declare_volume("root", pool="${custom.id}", baseVolumeId="${base.id}", size="6MiB")
    program = {
        "custom": declare_custom_pool(),
        "vg": declare_logical_pool(),
        "base": declare_volume("base", pool="${custom.id}", source="image.qcow2"),
        "root": root,
        "vm": declare_idle_domain("vm", "${root.id}"),
    }
    deploy_program(stack, program)
    write_first_sector(hypervisor, 0)

    moves = [
        ({"name": "overlay"}, f"{CUSTOM_PATH}/overlay", "qcow2"),
        ({"pool": "${vg.id}", "baseVolumeId": None}, "/dev/vg/overlay", "raw"),
        ({"pool": "${custom.id}", "format": "qcow2"}, f"{CUSTOM_PATH}/overlay", "qcow2"),
    ]
    for inputs, path, image_format in moves:
        set_properties(root, **inputs)
        deploy_program(stack, program)
        assert hypervisor.run_virsh("domblklist", "vm").split() == ["vda", path]
        assert read_first_byte(hypervisor, "vm") == b"\x07"
        assert_disk_starts_with(hypervisor, path, WRITTEN_SECTOR + IMAGE[512:], image_format)
    assert_confined(hypervisor, "vm")
    assert hypervisor.list_objects()["volume"] == ["custom/base", "custom/overlay"]
    stack.assert_clean()
