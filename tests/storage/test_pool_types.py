"""Pools of every type, and their backing storage."""

import base64

import pytest

from lab import PlannedStep
from lab.programs import (
    declare_resource,
    define_domain,
    deploy_program,
    format_file_disk_xml,
    get_import_error,
    get_resource_states,
    import_resources,
    set_properties,
)
from lab.storage import LOOPBACK, create_loop_device

pytestmark = pytest.mark.version_dependent

LIBVIRT_DIRECTORY = "/var/lib/libvirt"
SERVER_HOSTS = [{"name": LOOPBACK}]
TARGET_IQN = "iqn.2021-10.test.lab:store"
INITIATOR_IQN = "iqn.2021-10.test.lab:host"


def declare_pool(name, pool_type, path=None, initialize=None, /, **source):
    inputs = {"name": name, "type": pool_type, "path": path, "initialize": initialize}
    return declare_resource("Pool", **inputs, source=source or None)


def get_device_signature(hypervisor, device):
    """Returns the type of the file system or partition table on `device`, as a list."""
    return hypervisor.run_command("wipefs", "--noheadings", "--output=TYPE", device).split()[-1:]


def test_every_pool_type_is_valid_and_round_trips_through_import(stack, hypervisor):
    chap_auth = {"username": "lab", "secretId": "${chap.id}"}
    ceph_auth = {"username": "libvirt", "secretId": "${ceph.id}"}
    monitors = [{"name": LOOPBACK, "port": 3300}, {"name": "::1"}]
    pools = {
        "fs": declare_pool(
            "fs", "fs", f"{LIBVIRT_DIRECTORY}/fs", devices=["/dev/labx"], format="xfs"
        ),
        "nfs": declare_pool(
            "nfs", "netfs", f"{LIBVIRT_DIRECTORY}/nfs", hosts=SERVER_HOSTS, dir="/export"
        ),
        "cifs": declare_pool(
            "cifs",
            "netfs",
            f"{LIBVIRT_DIRECTORY}/cifs",
            hosts=SERVER_HOSTS,
            dir="/share",
            format="cifs",
        ),
        "group": declare_pool("group", "logical"),
        "lvm": declare_pool("lvm", "logical", name="vg0", devices=["/dev/labv", "/dev/labw"]),
        "disk": declare_pool("disk", "disk", devices=["/dev/laby"], format="dos"),
        "iscsi": declare_pool(
            "iscsi", "iscsi", hosts=SERVER_HOSTS, devices=[f"{TARGET_IQN}2"], auth=chap_auth
        ),
        "direct": declare_pool(
            "direct",
            "iscsi-direct",
            hosts=SERVER_HOSTS,
            devices=[TARGET_IQN],
            initiator=INITIATOR_IQN,
        ),
        "scsi": declare_pool("scsi", "scsi", adapter="host0"),
        "rbd": declare_pool("rbd", "rbd", hosts=monitors, name="vms", auth=ceph_auth),
        "zfs": declare_pool("zfs", "zfs", name="tank/vms", devices=["/dev/labz"]),
    }
    expected_inputs = {
        name: resource["properties"] | {"running": False} for name, resource in pools.items()
    }
    for resource in pools.values():
        # With `extraXml`, libvirt validates the whole definition against its schema.
        set_properties(resource, running=False, extraXml="<pool/>")
    key = base64.b64encode(b"a ceph key").decode()
    secrets = {
        "chap": declare_resource(
            "Secret", usage={"type": "iscsi", "name": "chap"}, value="password"
        ),
        "ceph": declare_resource("Secret", usage={"type": "ceph", "name": "ceph"}, value=key),
    }
    deploy_program(stack, pools | secrets)
    stack.assert_clean()

    ids = {name: state["id"] for name, state in get_resource_states(stack).items()}
    chap_auth["secretId"], ceph_auth["secretId"] = ids["chap"], ids["ceph"]
    expected_attributes = {
        ("rbd", "source/auth[@type='ceph']/secret", "uuid"): ids["ceph"],
        ("iscsi", "source/auth[@type='chap']/secret", "uuid"): ids["chap"],
        ("rbd", "source/host", "port"): "3300",
        ("direct", "source/initiator/iqn", "name"): INITIATOR_IQN,
        ("nfs", "source/dir", "path"): "/export",
        ("lvm", "source/device[2]", "path"): "/dev/labw",
    }
    assert {
        location: hypervisor.get_xml("pool", location[0]).find(location[1]).get(location[2])
        for location in expected_attributes
    } == expected_attributes

    stack.run_pulumi("state", "delete", "--all", "--yes")
    stack.write_program({})
    program = import_resources(stack, "Pool", {name: name for name in pools})
    assert {name: resource["properties"] for name, resource in program.items()} == expected_inputs
    assert stack.get_planned_steps() == {}

    hypervisor.run_virsh("pool-define-as", "paths", "mpath", "--target", "/dev/mapper")
    assert "type `mpath`, which Pool does not support" in get_import_error(stack, "Pool", "paths")


def test_inputs_are_validated_against_pool_type(stack):
    auth = {"username": "lab", "secretId": "0" * 32}
    invalid_pools = {
        "source.devices: does nothing": declare_pool("a", "dir", "/a", devices=["/dev/labx"]),
        "give the directory that the server exports": declare_pool(
            "b", "netfs", "/b", hosts=SERVER_HOSTS
        ),
        "give the kind of partition table": declare_pool("c", "disk", devices=["/dev/labx"]),
        "must be one of `gpt`, `dos`": declare_pool(
            "d", "disk", devices=["/dev/labx"], format="ext4"
        ),
        "can have only one item": declare_pool("e", "fs", "/e", devices=["/dev/labx", "/dev/laby"]),
        "give the file system to create": declare_pool(
            "f", "fs", "/f", True, devices=["/dev/labx"]
        ),
        "has no device to format": declare_pool("g", "logical", None, True),
        "does nothing in a pool of type `rbd`": declare_pool(
            "h", "rbd", "/h", hosts=SERVER_HOSTS, name="h"
        ),
        "does nothing in a pool of type `zfs`": declare_pool("i", "zfs", auth=auth),
        "without a LUN": declare_pool(
            "j", "iscsi-direct", hosts=SERVER_HOSTS, devices=[f"{TARGET_IQN}/1"]
        ),
        "without a scheme or a port": declare_pool(
            "k", "iscsi", hosts=[{"name": f"{LOOPBACK}:3260"}]
        ),
        "permission bits in octal": declare_resource(
            "Pool", path="/l", permissions={"mode": "rwx"}
        ),
    }
    for expected_error, resource in invalid_pools.items():
        stack.write_program({"pool": resource})
        assert expected_error in stack.run_preview(fails=True)


def test_initialize_formats_only_blank_devices(stack, hypervisor):
    blank_device, table_device, formatted_device = (
        create_loop_device(hypervisor) for _ in range(3)
    )
    hypervisor.run_command("mkfs.ext2", "-q", formatted_device)
    program = {
        "fs": declare_pool(
            "fs", "fs", f"{LIBVIRT_DIRECTORY}/fs", devices=[blank_device], format="ext4"
        ),
        "disk": declare_pool("disk", "disk", devices=[table_device], format="gpt"),
        "used": declare_pool("used", "disk", None, True, devices=[formatted_device], format="gpt"),
    }
    error_output = deploy_program(stack, program, "--continue-on-error", fails=True)
    assert error_output.count("If its device is blank, set `initialize`") == 2
    assert "run `wipefs --all`" in error_output
    assert [
        get_device_signature(hypervisor, device)
        for device in (blank_device, table_device, formatted_device)
    ] == [[], [], ["ext2"]]
    assert hypervisor.list_objects() == {"pool": ["default"]}

    hypervisor.run_command("wipefs", "--all", formatted_device)
    for resource in program.values():
        set_properties(resource, initialize=True)
    deploy_program(stack, program)
    hypervisor.run_virsh("vol-create-as fs data 1M; vol-create-as disk labb1 1M")
    define_domain(hypervisor, "user", format_file_disk_xml(f"{LIBVIRT_DIRECTORY}/fs/data"))
    hypervisor.run_virsh("start", "user")

    options = "<fs:mount_opts><fs:option name='noatime'/></fs:mount_opts>"
    namespace = "http://libvirt.org/schemas/storagepool/fs/1.0"
    set_properties(program["fs"], extraXml=f"<pool xmlns:fs='{namespace}'>{options}</pool>")
    assert "would disconnect a disk of the guest `user`" in deploy_program(
        stack, program, fails=True
    )
    hypervisor.run_virsh("destroy", "user")
    stack.run_up()
    assert "noatime" in hypervisor.run_command("findmnt", f"{LIBVIRT_DIRECTORY}/fs")

    assert "in use by the guest `user`" in stack.run_destroy("--continue-on-error", fails=True)
    hypervisor.run_virsh("undefine", "user")
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}

    # The devices are already formatted, so `initialize` does not format them again.
    stack.run_up()
    assert hypervisor.list_objects()["volume"] == ["disk/labb1", "fs/data", "fs/lost+found"]
    stack.assert_clean()


def test_directory_permissions_are_updated_in_place(stack, hypervisor):
    def get_permissions():
        return hypervisor.run_command(
            "stat", "--format=%a %u %g", f"{LIBVIRT_DIRECTORY}/own"
        ).strip()

    permissions = {"mode": "750", "owner": 64055, "group": 100}
    program = {
        "own": declare_resource(
            "Pool", name="own", path=f"{LIBVIRT_DIRECTORY}/own", permissions=permissions
        )
    }
    deploy_program(stack, program)
    assert get_permissions() == "750 64055 100"

    set_properties(program["own"], permissions={"mode": "0770", "group": 50})
    stack.write_program(program)
    changes = {"permissions.mode": "update", "permissions.group": "update"}
    assert stack.get_planned_steps() == {"own": PlannedStep("update", changes)}
    stack.run_up()
    assert get_permissions() == "770 64055 50"

    hypervisor.run_command("chmod", "777", f"{LIBVIRT_DIRECTORY}/own")
    hypervisor.run_virsh("pool-refresh", "own")
    stack.run_up("--refresh")
    assert get_permissions() == "770 64055 50"
    stack.assert_clean()
