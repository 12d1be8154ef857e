"""Logical volumes."""

import re

from lab import Stack
from lab.disk_io import declare_idle_domain, get_disk_capacity
from lab.programs import MIB, declare_resource, deploy_program, import_resources, set_properties
from lab.records import list_records
from lab.volumes import declare_volume

from .storage import (
    USER_DATA,
    assert_confined,
    assert_contents,
    declare_custom_pool,
    declare_filled_volumes,
    declare_logical_pool,
    read_disk,
)
from .vm import DATA_DEVICE


def write_stale_data(hypervisor):
    hypervisor.run_command("qemu-io", "-fraw", "-c", f"write -P {ord('x')} 1M 64M", DATA_DEVICE)


def test_logical_volumes_from_every_source_have_no_stale_data(stack, hypervisor, server, tmp_path):
    write_stale_data(hypervisor)
    volumes = declare_filled_volumes(stack, server, "vg")
    seed = declare_resource(
        "CloudInitDisk", name="seed", pool="${vg.name}", userData=USER_DATA + "#" * 9000
    )
    program = {
        "vg": declare_logical_pool(),
        "custom": declare_custom_pool(),
        **volumes,
        "overlay": declare_volume("overlay", pool="${custom.name}", baseVolumeId="${raw.id}"),
        "seed": seed,
        "vm": declare_idle_domain(
            "vm", "${clone.id}", "${overlay.id}", cloudInitDiskId="${seed.id}"
        ),
    }
    deploy_program(stack, program)
    assert_confined(hypervisor, "vm")
    assert_contents(stack, hypervisor, [*volumes, "overlay"])
    disk = hypervisor.get_xml("domain", "vm").find("devices/disk")
    assert (disk.get("type"), disk.find("driver").get("type")) == ("block", "raw")
    assert list_records(hypervisor).keys() == {*volumes, "overlay", "seed"}

    set_properties(seed, userData=USER_DATA)
    deploy_program(stack, program)
    content = read_disk(hypervisor, "/dev/vg/seed")
    assert [USER_DATA.encode() in content, b"##" in content, b"xx" in content] == [
        True,
        False,
        False,
    ]
    stack.assert_clean()

    other_stack = Stack(tmp_path / "other", hypervisor.uri)
    import_resources(other_stack, "CloudInitDisk", {"seed": "vg/seed"})
    other_stack.run_preview("--expect-no-changes")

    stack.run_destroy()
    assert hypervisor.run_command("lvs", "--noheadings").strip() == ""
    assert (hypervisor.list_objects().keys(), list_records(hypervisor)) == ({"network"}, {})


def test_running_guest_sees_lvextend_and_keeps_its_logical_volume(stack, hypervisor):
    write_stale_data(hypervisor)
    data = declare_volume("data", pool="${vg.name}", size="8MiB")
    program = {
        "vg": declare_logical_pool(),
        "data": data,
        # The device mapper's name for the same volume.
        "vm": declare_idle_domain("vm", disks=[{"blockDevice": "/dev/mapper/vg-data"}]),
    }
    program["vm"]["options"] = {"dependsOn": ["${data}"]}
    deploy_program(stack, program)
    runtime_id = hypervisor.run_virsh("domid", "vm")

    set_properties(data, size="30MiB")
    stack.write_program(program)
    hypervisor.run_script(re.search(r"`(lvextend [^`]+)`", stack.run_preview(fails=True))[1])
    assert get_disk_capacity(hypervisor, "vm") == 8 * MIB
    stack.run_up()
    assert get_disk_capacity(hypervisor, "vm") == 32 * MIB
    hypervisor.run_command("lvextend", "--size=40M", "/dev/vg/data")
    set_properties(data, size="40MiB")
    deploy_program(stack, program)
    assert get_disk_capacity(hypervisor, "vm") == 40 * MIB
    assert read_disk(hypervisor, "/dev/vg/data").count(0) == 40 * MIB
    assert hypervisor.run_virsh("domid", "vm") == runtime_id
    stack.assert_clean()

    del program["data"]
    program["vm"]["options"] = {}
    program["config"] = declare_resource("Combustion", pool="${vg.name}", content="#!/bin/sh\n")
    assert "is not file-based" in deploy_program(stack, program, fails=True)
    del program["config"]
    assert "in use by the guest `vm`" in deploy_program(stack, program, fails=True)
