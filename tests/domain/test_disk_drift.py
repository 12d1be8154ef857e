"""Disk drift: no operation reverts a guest to stale data."""

import json
import re

import pytest

from lab import run_command
from lab.disk_io import (
    create_raw_image,
    declare_idle_domain,
    format_disk_xml,
    get_disk_capacity,
    get_disk_sources,
    is_running,
    read_marker,
    read_marker_after_restart,
    write_marker,
)
from lab.messages import WARNING_LABEL
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    format_urn,
    get_resource_states,
    set_properties,
)
from lab.volumes import declare_volume

OUTSIDE_POOLS = "/var/lib/libvirt/outside"
DRIFT_ERROR = "outside Pulumi"
MISSING_WARNING = "the stored state is unchanged"


def deploy_domain_with_disk(stack, hypervisor, **volume_inputs):
    """Deploys the running domain `vm`, writes "old" to its disk `root`, and returns the program."""
    hypervisor.get_path(OUTSIDE_POOLS).mkdir()
    program = {
        "root": declare_volume("root", size="1MiB", **volume_inputs),
        "vm": declare_idle_domain("vm", "${root.id}"),
    }
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "old")
    return program


def redefine_domain(hypervisor, domain, old_text, new_text):
    """Edits the persistent definition, as `virsh edit` does."""
    definition = hypervisor.run_virsh("dumpxml", domain, "--inactive")
    assert old_text in definition
    hypervisor.define_object("domain", definition.replace(old_text, new_text))


def copy_and_pivot(hypervisor, target, destination):
    flags = ("--format=raw", "--transient-job", "--wait", "--pivot")
    hypervisor.run_virsh("blockcopy", "vm", target, destination, *flags)


def test_external_snapshot_is_not_drift_and_its_top_layer_is_resized(stack, hypervisor):
    # By target: the backing file's format, the disk's source input and the snapshot directory.
    cases = {
        "vda": ("raw", "volumeId", DEFAULT_POOL_PATH),
        "vdb": ("qcow2", "volumeId", DEFAULT_POOL_PATH),
        "vdc": ("raw", "volumeId", OUTSIDE_POOLS),
        "vdd": ("qcow2", "volumeId", OUTSIDE_POOLS),
        "vde": ("raw", "file", OUTSIDE_POOLS),
    }
    program = {
        name: declare_volume(name, size="1MiB", format=case[0]) for name, case in cases.items()
    }
    disks = [{case[1]: f"${{{name}.path}}"} for name, case in cases.items()]
    program["vm"] = declare_idle_domain("vm", disks=disks)
    deploy_program(stack, program)
    domain_id = hypervisor.run_virsh("domid", "vm")
    hypervisor.get_path(OUTSIDE_POOLS).mkdir()
    for layer in ("middle", "top"):
        specs = [f"--diskspec={name},file={case[2]}/{name}.{layer}" for name, case in cases.items()]
        hypervisor.run_virsh("snapshot-create-as", "vm", layer, "--disk-only", *specs)
    for target in cases:
        write_marker(hypervisor, "vm", target, target)

    set_properties(program["vm"], title="before refresh")
    deploy_program(stack, program)
    stack.run_up("--refresh", "--expect-no-changes")

    set_properties(program["vm"], title="after refresh")
    for target in cases:
        set_properties(program[target], size="2MiB")
    deploy_program(stack, program)
    assert hypervisor.run_virsh("desc", "vm", "--title") == "after refresh"
    assert hypervisor.run_virsh("domid", "vm") == domain_id
    assert {get_disk_capacity(hypervisor, "vm", target) for target in cases} == {2 * MIB}
    hypervisor.run_virsh("destroy vm; start vm")
    assert [read_marker(hypervisor, "vm", target) for target in cases] == list(cases)
    stack.assert_clean()


def test_changed_source_is_rejected_until_program_declares_it(stack, hypervisor):
    new_sources = {
        "vda": f"{OUTSIDE_POOLS}/edited",
        "vdb": f"{OUTSIDE_POOLS}/copy",
        "vdc": f"{DEFAULT_POOL_PATH}/copy",
        "vdd": f"{DEFAULT_POOL_PATH}/base",
    }
    program = {name: declare_volume(name, size="1MiB") for name in (*new_sources, "base")}
    set_properties(program["vdd"], baseVolumeId="${base.id}")
    program["vm"] = declare_idle_domain("vm", *(f"${{{name}.id}}" for name in new_sources))
    deploy_program(stack, program)

    hypervisor.get_path(OUTSIDE_POOLS).mkdir()
    hypervisor.run_virsh("destroy", "vm")
    hypervisor.run_command("cp", f"{DEFAULT_POOL_PATH}/vda", new_sources["vda"])
    redefine_domain(hypervisor, "vm", f"{DEFAULT_POOL_PATH}/vda", new_sources["vda"])
    hypervisor.run_virsh("start", "vm")
    # The copies are raw, and the volumes qcow2.
    for target in ("vdb", "vdc"):
        copy_and_pivot(hypervisor, target, new_sources[target])
    hypervisor.run_virsh("blockcommit", "vm", "vdd", "--active", "--wait", "--pivot")
    for target in new_sources:
        write_marker(hypervisor, "vm", target, target)

    set_properties(program["vm"], title="before refresh")
    deploy_program(stack, program)
    assert get_disk_sources(hypervisor, "vm") == new_sources

    assert DRIFT_ERROR in stack.run_up("--refresh", fails=True)
    assert get_disk_sources(hypervisor, "vm") == new_sources
    error_output = stack.run_preview(fails=True)
    disks = []
    for index, path in enumerate(new_sources.values()):
        suggestion = re.search(
            rf"set `disks\[{index}\]\.(file|volumeId)` to `{path}`", error_output
        )
        assert suggestion, error_output
        disks.append({suggestion[1]: path})

    set_properties(program["vm"], disks=disks)
    stack.write_program(program)
    stack.assert_clean()
    stack.run_up()
    hypervisor.run_virsh("destroy vm; start vm")
    assert [read_marker(hypervisor, "vm", target) for target in new_sources] == list(new_sources)


def test_manually_attached_disk_keeps_its_target(stack, hypervisor):
    program = deploy_domain_with_disk(stack, hypervisor)
    domain_id = hypervisor.run_virsh("domid", "vm")
    manual_paths = {target: f"{OUTSIDE_POOLS}/{target}" for target in ("vdb", "vdc")}
    for target, path in manual_paths.items():
        create_raw_image(hypervisor, path)
        hypervisor.run_virsh("attach-disk", "vm", path, target, "--persistent")
        write_marker(hypervisor, "vm", target, target)

    disks = program["vm"]["properties"]["disks"]
    disks.append({"volumeId": "${added.id}"})
    program["added"] = declare_volume("added", size="1MiB")
    deploy_program(stack, program)
    expected_sources = manual_paths | {
        "vda": f"{DEFAULT_POOL_PATH}/root",
        "vdd": f"{DEFAULT_POOL_PATH}/added",
    }
    assert get_disk_sources(hypervisor, "vm") == expected_sources
    write_marker(hypervisor, "vm", "added", "vdd")

    error_output = stack.run_up("--refresh", fails=True)
    assert DRIFT_ERROR in error_output
    assert hypervisor.run_virsh("domid", "vm") == domain_id
    assert [read_marker(hypervisor, "vm", target) for target in manual_paths] == ["vdb", "vdc"]

    # The program declares vdb, and vdc is detached.
    suggestion = re.search(r"add `(\{[^`]*vdb[^`]*\})` to `disks`", error_output)
    assert suggestion, error_output
    disks.append(json.loads(suggestion[1]))
    command = re.search(r"`virsh [^`]*(detach-disk \S+ vdc[^`]*)`", error_output)
    assert command, error_output
    # A guest with no operating system does not acknowledge a hot-unplug.
    hypervisor.run_virsh(f"destroy vm; {command[1]}; start vm")
    domain_id = hypervisor.run_virsh("domid", "vm")
    deploy_program(stack, program, "--refresh")
    assert hypervisor.run_virsh("domid", "vm") == domain_id
    markers = [read_marker(hypervisor, "vm", target) for target in ("vda", "vdb", "vdd")]
    assert markers == ["old", "vdb", "added"]
    stack.assert_clean()


def test_declared_target_does_not_displace_a_manually_attached_disk(stack, hypervisor):
    program = deploy_domain_with_disk(stack, hypervisor)
    manual_path = create_raw_image(hypervisor, f"{OUTSIDE_POOLS}/manual", "manual")
    hypervisor.run_virsh("destroy", "vm")
    hypervisor.run_virsh("attach-disk", "vm", manual_path, "vdb", "--config")

    added_disk = {"volumeId": "${added.id}", "target": "vdb"}
    program["vm"]["properties"]["disks"].append(added_disk)
    program["added"] = declare_volume("added", size="1MiB")
    assert "vdb" in deploy_program(stack, program, fails=True)
    assert get_disk_sources(hypervisor, "vm")["vdb"] == manual_path

    added_disk["target"] = "vdc"
    deploy_program(stack, program)
    assert read_marker_after_restart(hypervisor, "vm", "vdb") == "manual"
    hypervisor.run_virsh("destroy vm; detach-disk vm vdb --config; start vm")
    stack.assert_clean()


def test_drift_that_risks_no_data_is_repaired(stack, hypervisor):
    names = ["read_only", "cdrom", "moved", "detached"]
    program = {name: declare_volume(name, size="1MiB", format="raw") for name in names}
    for name in names:
        disks = [{"volumeId": f"${{{name}.id}}", "target": "vda"}]
        program[f"{name}_vm"] = declare_stopped_domain(name=name, disks=disks)
    deploy_program(stack, program)
    image = create_raw_image(hypervisor, f"{OUTSIDE_POOLS}/image")
    hypervisor.run_virsh(f"attach-disk read_only {image} vdb --config --mode readonly")
    hypervisor.run_virsh(f"attach-disk cdrom {image} sda --config --type cdrom --targetbus sata")
    redefine_domain(hypervisor, "moved", "dev='vda'", "dev='vdd'")
    hypervisor.run_virsh("detach-disk", "detached", "vda", "--config")

    stack.run_up("--refresh")
    sources = {name: get_disk_sources(hypervisor, name) for name in names}
    assert sources == {name: {"vda": f"{DEFAULT_POOL_PATH}/{name}"} for name in names}
    stack.assert_clean()


@pytest.mark.parametrize("target", ["vda", "vdb"], ids=["pivoted", "attached"])
def test_live_only_disk_source_blocks_restart_and_stop(stack, hypervisor, target):
    program = deploy_domain_with_disk(stack, hypervisor, format="raw")
    live_path = f"{OUTSIDE_POOLS}/live"
    if target == "vda":
        copy_and_pivot(hypervisor, target, live_path)
        redefine_domain(hypervisor, "vm", live_path, f"{DEFAULT_POOL_PATH}/root")
    else:
        hypervisor.run_virsh("attach-disk", "vm", create_raw_image(hypervisor, live_path), "vdb")
    write_marker(hypervisor, "vm", "new", target)

    for change in ({"running": False}, {"maxVcpu": 2}):
        changed = program | {"vm": declare_idle_domain("vm", "${root.id}", **change)}
        assert "only the running guest" in deploy_program(stack, changed, fails=True)
        assert read_marker(hypervisor, "vm", target) == "new"

    hypervisor.define_object("domain", hypervisor.run_virsh("dumpxml", "vm"))
    set_properties(program["vm"], running=False)
    deploy_program(stack, program)
    assert not is_running(hypervisor, "vm")
    assert read_marker_after_restart(hypervisor, "vm", target) == "new"

    sources = get_disk_sources(hypervisor, "vm").values()
    set_properties(
        program["vm"], running=True, disks=[{"file": path, "format": "raw"} for path in sources]
    )
    deploy_program(stack, program, "--refresh")
    stack.assert_clean()


def migrate_domains(source, destination, flags_by_name):
    """Live-migrates domains with their disks, over a veth pair between the two hypervisors."""
    peer = ("peer", "name", "migration", "netns", str(destination.pid))
    run_command("ip", "link", "add", "migration", "netns", str(source.pid), "type", "veth", *peer)
    for host, address in ((source, "10.18.0.1"), (destination, "10.18.0.2")):
        host.run_command("ip", "address", "add", f"{address}/24", "dev", "migration")
        host.run_command("ip", "link", "set", "migration", "up")
    common_flags = ("--live", "--persistent", "--copy-storage-all", "--migrateuri=tcp://10.18.0.2")
    for name, flags in flags_by_name.items():
        source.run_virsh("migrate", name, destination.uri, *common_flags, *flags)


def test_migrated_domain_is_not_started_on_the_source(stack, hypervisor, hypervisors):
    flags_by_name = {"moved": [], "restarted": [], "undefined": ["--undefinesource"]}
    program = {}
    for name in flags_by_name:
        program[f"{name}_disk"] = declare_volume(name, size="1MiB")
        program[name] = declare_idle_domain(name, f"${{{name}_disk.id}}")
    deploy_program(stack, program)
    write_marker(hypervisor, "moved", "data")
    destination = hypervisors()
    migrate_domains(hypervisor, destination, flags_by_name)
    assert read_marker(destination, "moved") == "data"

    assert re.search(rf"Domain \(undefined\):\n.*{WARNING_LABEL}: .*migrated", stack.run_refresh())
    del program["undefined"]
    assert get_resource_states(stack).keys() == program.keys()
    assert re.search(
        "error: .*migrated", deploy_program(stack, program, "--continue-on-error", fails=True)
    )
    assert hypervisor.run_virsh("list", "--name") == ""

    set_properties(program["moved"], running=False)
    destination.run_virsh("destroy", "restarted")
    hypervisor.run_virsh("start", "restarted")
    deploy_program(stack, program)
    assert hypervisor.run_virsh("list", "--name") == "restarted"
    stack.assert_clean()


def test_volumes_of_an_unmounted_pool_stay_in_the_state(stack, hypervisor):
    program = {
        "root": declare_volume(None, size="1MiB"),
        "disposable": declare_volume(None, size="1MiB", disposable=True),
        "unattached": declare_volume(None, size="1MiB"),
        "seed": declare_resource("CloudInitDisk", userData="#cloud-config\n"),
        "vm": declare_idle_domain("vm", "${root.id}", "${disposable.id}", running=None),
    }
    deploy_program(stack, program)
    for target in ("vda", "vdb"):
        write_marker(hypervisor, "vm", target, target)
    hypervisor.run_virsh("destroy", "vm")
    expected_objects = hypervisor.list_objects()

    # An empty tmpfs over the directory simulates an unmounted file system.
    hypervisor.run_command("mount", "-t", "tmpfs", "tmpfs", DEFAULT_POOL_PATH)
    hypervisor.run_virsh("pool-refresh", "default")
    output = stack.run_refresh()
    assert get_resource_states(stack).keys() == program.keys()
    assert MISSING_WARNING in output
    hypervisor.run_command("umount", DEFAULT_POOL_PATH)

    stack.run_up()
    assert read_marker_after_restart(hypervisor, "vm") == "vda"
    assert read_marker(hypervisor, "vm", "vdb") == "vdb"
    stack.assert_clean()
    assert hypervisor.list_objects() == expected_objects


def test_missing_volume_referenced_by_domain_stays_in_state(stack, hypervisor):
    missing_names = ["replaced", "forgotten", "disposable", "unattached"]
    program = {name: declare_volume(name, size="1MiB") for name in (*missing_names, "present")}
    set_properties(program["disposable"], disposable=True)
    disks = [{"volumeId": "${replaced.id}"}, {"volumeId": "${disposable.id}"}]
    program["vm"] = declare_stopped_domain(name="vm", disks=disks)
    deploy_program(stack, program)
    # Pulumi rejects `state delete` of a resource that a Domain of the same stack depends on.
    define_domain(
        hypervisor, "foreign", format_disk_xml(f"{DEFAULT_POOL_PATH}/forgotten", "vda", "qcow2")
    )
    for name in missing_names:
        hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/{name}")

    output = stack.run_refresh()
    assert get_resource_states(stack).keys() == {"replaced", "forgotten", "present", "vm"}
    assert MISSING_WARNING in output
    assert hypervisor.list_objects()["volume"] == ["default/present"]

    stack.run_pulumi("state", "delete", "--yes", format_urn("Volume", "forgotten"))
    stack.run_up("--replace", format_urn("Volume", "replaced"))
    assert [read_marker_after_restart(hypervisor, name) for name in ("vm", "foreign")] == ["", ""]
    hypervisor.run_virsh("destroy", "vm")
    stack.assert_clean()
