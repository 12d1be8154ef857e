"""Pools on NFS exports with `root_squash`."""

import re

from lab.disk_io import declare_idle_domain
from lab.programs import MIB, declare_resource, deploy_program, set_properties
from lab.records import list_records
from lab.volumes import declare_volume

from .storage import (
    QEMU_USER,
    USER_DATA,
    assert_confined,
    assert_contents,
    declare_filled_volumes,
    declare_nfs_pool,
    export_directory,
    read_disk,
    write_images,
)


def assert_owned_by_qemu(hypervisor, names):
    files = hypervisor.run_command("find", "/exports/nfs", "-type", "f", "-printf", r"%f %u %m\n")
    # libvirt adds QEMU's group when it opens a file as QEMU's user.
    actual = sorted(files.replace(" 660", " 600").splitlines())
    assert actual == [f"{name} {QEMU_USER} 600" for name in sorted(names)]


def assert_destroy_leaves_nothing(stack, hypervisor):
    stack.run_destroy()
    assert (hypervisor.run_command("ls", "/exports/nfs"), list_records(hypervisor)) == ("", {})


def test_volumes_are_written_as_the_qemu_user(stack, hypervisor, server):
    export_directory(hypervisor, "nfs", "root_squash")
    volumes = declare_filled_volumes(stack, server, "nfs")
    deploy_program(stack, {"nfs": declare_nfs_pool("nfs"), **volumes})
    assert_owned_by_qemu(hypervisor, volumes)
    assert_contents(stack, hypervisor, list(volumes))
    stack.assert_clean()


def test_volumes_are_resized_and_deleted(stack, hypervisor):
    export_directory(hypervisor, "nfs", "root_squash")
    volumes = {
        name: declare_volume(name, pool="${nfs.name}", size="1MiB", format=name)
        for name in ("raw", "qcow2")
    }
    program = {"nfs": declare_nfs_pool("nfs"), **volumes}
    deploy_program(stack, program)
    for resource in volumes.values():
        set_properties(resource, size="2MiB")
    deploy_program(stack, program)
    assert [len(read_disk(hypervisor, f"/exports/nfs/{name}", name)) for name in volumes] == [
        2 * MIB
    ] * 2
    assert_owned_by_qemu(hypervisor, volumes)
    stack.assert_clean()
    assert_destroy_leaves_nothing(stack, hypervisor)


def test_seeds_are_written_and_updated_as_the_qemu_user(stack, hypervisor):
    export_directory(hypervisor, "nfs", "root_squash")
    in_pool, config = {"pool": "${nfs.name}"}, '{"ignition":{"version":"3.3.0"}}'
    seeds = {
        "seed": declare_resource("CloudInitDisk", name="seed", userData=USER_DATA, **in_pool),
        "config": declare_resource("Ignition", name="config", content=config, **in_pool),
        "script": declare_resource("Combustion", name="script", content="#!/bin/sh\n", **in_pool),
    }
    seed_ids = {
        "cloudInitDiskId": "${seed.id}",
        "ignitionId": "${config.id}",
        "combustionId": "${script.id}",
    }
    program = {"nfs": declare_nfs_pool("nfs"), **seeds, "vm": declare_idle_domain("vm", **seed_ids)}
    deploy_program(stack, program)
    assert_confined(hypervisor, "vm")
    assert_owned_by_qemu(hypervisor, seeds)
    assert USER_DATA.encode() in read_disk(hypervisor, "/exports/nfs/seed")
    assert read_disk(hypervisor, "/exports/nfs/config").decode().strip() == config

    script = "#!/bin/sh\n" + "true\n" * 200
    set_properties(seeds["script"], content=script)
    deploy_program(stack, program)
    assert read_disk(hypervisor, "/exports/nfs/script").decode().strip() == script.strip()
    stack.assert_clean()
    assert_destroy_leaves_nothing(stack, hypervisor)


def test_errors_name_the_export_settings_that_resolve_them(stack, hypervisor):
    export_directory(hypervisor, "nfs", "root_squash", owner="root")
    write_images(stack)
    program = {
        "nfs": declare_nfs_pool("nfs"),
        "base": declare_volume("base", pool="${nfs.name}", source="image.raw"),
    }
    assert "must be able to write" in deploy_program(stack, program, fails=True)
    hypervisor.run_command("chown", QEMU_USER, "/exports/nfs")

    program["overlay"] = declare_volume("overlay", pool="${nfs.name}", baseVolumeId="${base.id}")
    output = deploy_program(stack, program, fails=True)
    assert "`permissions.mode`" in output
    options = re.search(r"`(anonuid=\d+,anongid=\d+)`", output)[1]
    hypervisor.run_script(f"sed -i s/root_squash/{options}/ /etc/exports; exportfs -ra")
    hypervisor.run_virsh("pool-destroy nfs; pool-start nfs")
    program["vm"] = declare_idle_domain("vm", "${overlay.id}")
    deploy_program(stack, program)
    assert_confined(hypervisor, "vm")
    assert_contents(stack, hypervisor, ["overlay"])
    stack.assert_clean()


def test_readable_backing_file_is_protected_by_overlays_and_image_locks(stack, hypervisor):
    export_directory(hypervisor, "nfs", "root_squash")
    write_images(stack)
    program = {
        "nfs": declare_nfs_pool("nfs"),
        "base": declare_volume(
            "base", pool="${nfs.name}", source="image.raw", permissions={"mode": "0644"}
        ),
        "overlay": declare_volume("overlay", pool="${nfs.name}", baseVolumeId="${base.id}"),
        "vm": declare_idle_domain("vm", "${overlay.id}"),
    }
    deploy_program(stack, program)
    assert_confined(hypervisor, "vm")
    stack.assert_clean()

    # Like a guest of another host, it is unknown to libvirt and locks the file on the server.
    del program["vm"]
    deploy_program(stack, program)
    hypervisor.run_command(
        "qemu-nbd", "--fork", "--socket=/run/nbd", "--pid-file=/run/nbd.pid", "/exports/nfs/overlay"
    )
    del program["overlay"]
    assert "a QEMU process of this or another host" in deploy_program(stack, program, fails=True)
    hypervisor.run_script("kill $(cat /run/nbd.pid)")

    create = "qemu-img create -fqcow2 -Fraw -b /data/nfs/base /exports/nfs/foreign"
    hypervisor.run_script(
        f"{create}; chown {QEMU_USER} /exports/nfs/foreign; chmod 600 /exports/nfs/foreign"
    )
    del program["base"]
    assert "the overlay `/data/nfs/foreign`" in deploy_program(stack, program, fails=True)
    assert hypervisor.list_objects()["volume"] == ["nfs/base", "nfs/foreign"]
    assert hypervisor.list_objects()["pool"] == ["nfs"]
