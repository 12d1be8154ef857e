"""Overlays in a directory whose qcow2 headers AppArmor keeps virt-aa-helper from reading."""

from lab.disk_io import declare_idle_domain, get_disk_capacity
from lab.examples import create_example_stack, set_config_values
from lab.programs import MIB, declare_resource, deploy_program, set_properties
from lab.volumes import declare_volume

from .storage import (
    CUSTOM_PATH,
    assert_confined,
    assert_contents,
    declare_custom_pool,
    read_first_byte,
    write_images,
)
from .vm import COMMAND_TIMEOUT

PLACEHOLDER = "pulumi-apparmor-backing-files"


def test_readme_program_starts_from_a_custom_pool(hypervisor, server, tmp_path):
    hypervisor.run_virsh("pool-create-as", "default", "dir", "--target", CUSTOM_PATH, "--build")
    stack = create_example_stack("yaml", tmp_path / "stack", hypervisor, server)
    # The VM has less memory than the program's maximum, and is too slow to boot a guest.
    project_file = stack.project / "Pulumi.yaml"
    program = project_file.read_text().replace("maxMemory: 4GiB", "maxMemory: 256MiB")
    project_file.write_text(program.replace("waitForIp: true", "waitForIp: false"))
    set_config_values(stack, memory="256MiB", **{"libvirt:connectTimeout": "180s"})
    stack.start_up().wait_for_output(timeout=COMMAND_TIMEOUT)
    domain = hypervisor.run_virsh("list", "--name")
    assert PLACEHOLDER not in hypervisor.run_virsh("dumpxml", "--inactive", domain)
    hypervisor.run_virsh("managedsave", domain)
    hypervisor.run_virsh("start", domain)
    assert_confined(hypervisor, domain)
    # The boot sector is in the backing file.
    assert read_first_byte(hypervisor, domain) != b"\0"
    stack.assert_clean()


def test_overlays_are_cloned_hot_plugged_resized_pulled_and_restarted(stack, hypervisor):
    def declare_overlay(name, base):
        return declare_volume(name, pool="${custom.name}", baseVolumeId=f"${{{base}.id}}")

    write_images(stack)
    program = {
        "custom": declare_custom_pool(),
        "base": declare_volume("base", pool="${custom.name}", source="image.raw"),
        "middle": declare_overlay("middle", "base"),
        "clone": declare_volume("clone", pool="${custom.name}", cloneFrom="${middle.id}"),
        "root": declare_overlay("root", "middle"),
        "script": declare_resource("Combustion", pool="${custom.name}", content="#!/bin/sh\n"),
        "vm": declare_idle_domain("vm", "${root.id}", combustionId="${script.id}"),
    }
    deploy_program(stack, program)
    assert_contents(stack, hypervisor, ["clone"])

    program["plugged"] = declare_overlay("plugged", "base")
    program["vm"]["properties"]["disks"].append({"volumeId": "${plugged.id}"})
    set_properties(program["root"], size="8MiB")
    runtime_id = hypervisor.run_virsh("domid", "vm")
    deploy_program(stack, program)
    assert hypervisor.run_virsh("domid", "vm") == runtime_id
    capacities = [get_disk_capacity(hypervisor, "vm", target) for target in ("vda", "vdb")]
    assert capacities == [8 * MIB, 2 * MIB]

    hypervisor.run_virsh("blockpull", "vm", "vda", "--base", f"{CUSTOM_PATH}/base", "--wait")
    hypervisor.run_virsh("destroy", "vm")
    stack.run_up("--refresh")
    assert_confined(hypervisor, "vm")
    stack.assert_clean()


def test_guest_never_reads_a_backing_file_that_its_overlay_no_longer_names(stack, hypervisor):
    def restart_with_virsh():
        hypervisor.run_virsh("start", "vm")
        first_byte = read_first_byte(hypervisor, "vm")
        hypervisor.run_virsh("destroy", "vm")
        return first_byte

    program = {"custom": declare_custom_pool()}
    for name in "a", "b":
        (stack.project / name).write_bytes(name.encode() * MIB)
        program[name] = declare_volume(name, pool="${custom.name}", source=name)
    program["top"] = declare_volume(
        "top", pool="${custom.name}", baseVolumeId="${a.id}", disposable=True
    )
    program["vm"] = declare_idle_domain("vm", "${top.id}", running=False)
    deploy_program(stack, program)
    assert restart_with_virsh() == b"a"

    set_properties(program["top"], baseVolumeId="${b.id}")
    deploy_program(stack, program)
    assert restart_with_virsh() == b"b"
    stack.assert_clean()

    rebase = ("qemu-img", "rebase", "-u", "-Fraw", f"{CUSTOM_PATH}/top", "-b")
    hypervisor.run_command(*rebase, "")
    assert restart_with_virsh() == b"\0"
    hypervisor.run_command(*rebase, f"{CUSTOM_PATH}/a")
    assert "Permission denied" in hypervisor.run_virsh("start", "vm", fails=True)
    set_properties(program["vm"], running=True)
    deploy_program(stack, program)
    assert read_first_byte(hypervisor, "vm") == b"a"
    assert_confined(hypervisor, "vm")


def test_guest_resumes_from_a_managed_save(stack, hypervisor):
    (stack.project / "base").write_bytes(b"a" * MIB)
    program = {
        "custom": declare_custom_pool(),
        "base": declare_volume("base", pool="${custom.name}", source="base"),
        "top": declare_volume("top", pool="${custom.name}", baseVolumeId="${base.id}"),
        # With a fragment, libvirt validates the placeholder against its schema.
        "vm": declare_idle_domain(
            "vm", "${top.id}", extraXml="<domain><on_crash>destroy</on_crash></domain>"
        ),
    }
    deploy_program(stack, program)
    hypervisor.run_virsh("managedsave", "vm")
    stack.run_up("--refresh")
    # libvirt's reason is `booted` after a start that discards the managed save image.
    assert hypervisor.run_virsh("domstate", "vm", "--reason") == "running (restored)"
    assert read_first_byte(hypervisor, "vm") == b"a"
    stack.assert_clean()
