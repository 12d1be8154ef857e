"""iSCSI, and what a reboot of the hypervisor does to pools, networks and guests."""

from lab import wait_until
from lab.disk_io import declare_idle_domain, get_disk_capacity, is_running
from lab.programs import MIB, declare_resource, deploy_program
from lab.volumes import declare_volume

from .storage import (
    USER_DATA,
    assert_confined,
    declare_custom_pool,
    declare_logical_pool,
    declare_nfs_pool,
    export_directory,
    write_images,
)
from .vm import BOOT_TIMEOUT

TARGET = "iqn.2021-10.com.example:store"


def declare_iscsi_pool():
    source = {"hosts": [{"name": "127.0.0.1"}], "devices": [TARGET]}
    return declare_resource("Pool", name="san", type="iscsi", source=source)


def export_iscsi_lun(hypervisor):
    hypervisor.run_script(f"""
        truncate --size=8M /srv/unit
        printf '<target {TARGET}>\\nbacking-store /srv/unit\\n</target>\\n' >/etc/tgt/targets.conf
        systemctl --quiet enable --now tgt
    """)


def test_iscsi_lun_is_attached_and_cloned_but_never_created(stack, hypervisor):
    export_iscsi_lun(hypervisor)
    lun = "${san.name}/unit:0:0:1"
    program = {
        "san": declare_iscsi_pool(),
        "custom": declare_custom_pool(),
        "clone": declare_volume("clone", pool="${custom.name}", cloneFrom=lun),
        "vm": declare_idle_domain("vm", lun, options={"dependsOn": ["${clone}"]}),
    }
    deploy_program(stack, program)
    assert_confined(hypervisor, "vm")
    assert get_disk_capacity(hypervisor, "vm") == 8 * MIB
    stack.assert_clean()

    program["empty"] = declare_volume("empty", pool="san", size="1MiB")
    program["seed"] = declare_resource("CloudInitDisk", pool="san", userData=USER_DATA)
    output = deploy_program(stack, program, "--continue-on-error", fails=True)
    assert output.count("are created on its target") >= 2


def assert_clean_after_reboot(stack, hypervisor):
    # It has no operating system to handle the shutdown request.
    hypervisor.run_virsh("destroy", "vm")
    hypervisor.reboot()
    wait_until("the autostart of vm", lambda: is_running(hypervisor, "vm"), timeout=BOOT_TIMEOUT)
    assert_confined(hypervisor, "vm")
    stack.assert_clean()


def test_guest_on_local_storage_autostarts_after_a_reboot(stack, hypervisor):
    write_images(stack)
    program = {
        "custom": declare_custom_pool(),
        "vg": declare_logical_pool(),
        "net": declare_resource("Network", name="net", mode="isolated", addresses=["10.17.0.0/24"]),
        "base": declare_volume("base", pool="${custom.name}", source="image.qcow2"),
        "root": declare_volume("root", pool="${custom.name}", baseVolumeId="${base.id}"),
        "seed": declare_resource("CloudInitDisk", pool="${vg.name}", userData=USER_DATA),
        "vm": declare_idle_domain(
            "vm",
            "${root.id}",
            cloudInitDiskId="${seed.id}",
            networkInterfaces=[{"networkId": "${net.id}"}],
            autostart=True,
        ),
    }
    deploy_program(stack, program)
    assert_clean_after_reboot(stack, hypervisor)


def test_guest_on_nfs_and_iscsi_autostarts_after_a_reboot(stack, hypervisor):
    export_iscsi_lun(hypervisor)
    export_directory(hypervisor, "nfs", "root_squash")
    # In production, the storage servers start before the hypervisor boots.
    hypervisor.run_script("""
        mkdir /etc/systemd/system/libvirtd.service.d && cd /etc/systemd/system/libvirtd.service.d
        printf '[Unit]\\nAfter=nfs-server.service tgt.service\\n' >servers.conf
    """)
    program = {
        "nfs": declare_nfs_pool("nfs"),
        "san": declare_iscsi_pool(),
        "shared": declare_volume("shared", pool="${nfs.name}", size="1MiB"),
        "vm": declare_idle_domain("vm", "${shared.id}", "${san.name}/unit:0:0:1", autostart=True),
    }
    deploy_program(stack, program)
    assert_clean_after_reboot(stack, hypervisor)
