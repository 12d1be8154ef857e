"""The smoke test for CI: AppArmor and LVM in one `pulumi up` that starts QEMU once."""

from lab import Process
from lab.disk_io import declare_idle_domain
from lab.programs import declare_resource, deploy_program
from lab.project import require_artifact
from lab.volumes import declare_volume

from .storage import (
    IMAGE,
    USER_DATA,
    assert_confined,
    declare_custom_pool,
    declare_logical_pool,
    read_first_byte,
    write_images,
)


def test_confined_guest_starts_with_an_overlay_and_a_seed_on_lvm(stack, hypervisor):
    write_images(stack)
    program = {
        "custom": declare_custom_pool(),
        "vg": declare_logical_pool(),
        "base": declare_volume(None, pool="${custom.name}", source="image.qcow2"),
        "root": declare_volume("root", pool="${custom.name}", baseVolumeId="${base.id}"),
        "seed": declare_resource(
            "CloudInitDisk", name="seed", pool="${vg.name}", userData=USER_DATA
        ),
        "vm": declare_idle_domain("vm", "${root.id}", cloudInitDiskId="${seed.id}"),
    }
    deploy_program(stack, program)
    assert_confined(hypervisor, "vm")
    assert read_first_byte(hypervisor, "vm") == IMAGE[:1]
    stack.assert_clean()

    plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build")
    report = Process(plugin, "doctor", hypervisor.uri).wait_for_output()
    assert "AppArmor confines guests" in report
    assert "`vg` is running" in report
