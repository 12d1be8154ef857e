"""Snapshots beside the other operations, on guests without an operating system."""

import json

import pytest

from lab import run_command
from lab.disk_io import (
    declare_idle_domain,
    get_disk_capacity,
    get_disk_sources,
    is_running,
    read_marker,
    read_marker_after_restart,
    write_marker,
)
from lab.migration import assert_host_is_empty, set_host
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    deploy_program,
    import_from_file,
    run_suggested_import,
    set_properties,
)
from lab.project import require_artifact
from lab.snapshots import (
    assert_no_snapshot_remains,
    declare_snapshot,
    deploy_idle_guest,
    get_undo_name,
    list_files,
    list_snapshots,
    revert_snapshot,
)
from lab.storage import create_disk_pool
from lab.volumes import declare_volume

NVRAM_DIRECTORY = "/var/lib/libvirt/qemu/nvram"


@pytest.mark.version_dependent
@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
def test_revert_keeps_later_edits_and_can_be_undone(image_format, stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor, image_format)
    program["snapshot"] = declare_snapshot("before", revertTrigger="0")
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "new")

    program["added"] = declare_volume("added", size="1MiB", format="raw")
    program["vm"]["properties"]["disks"].append({"volumeId": "${added.id}"})
    set_properties(program["data"], size="8MiB")
    set_properties(program["snapshot"], revertTrigger=None, description="<a> & b\nc")
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "added", "vdb")
    assert read_marker(hypervisor, "vm") == "new"

    revert_snapshot(stack, program, "0")
    assert [read_marker(hypervisor, "vm", target) for target in ("vda", "vdb")] == ["old", "added"]
    assert get_disk_capacity(hypervisor, "vm") == 8 * MIB
    stack.assert_clean()

    undo_name = get_undo_name(stack)
    program["undo"] = declare_snapshot(undo_name, {"import": f"vm/{undo_name}"}, revertTrigger="0")
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "old"
    revert_snapshot(stack, program, "1", "undo")
    assert read_marker(hypervisor, "vm") == "new"

    del program["snapshot"], program["undo"]
    deploy_program(stack, program)
    assert_no_snapshot_remains(hypervisor, "added", "data")
    assert read_marker_after_restart(hypervisor, "vm") == "new"
    stack.assert_clean()


@pytest.mark.parametrize("image_format", ["qcow2", pytest.param("raw", marks=pytest.mark.slow)])
def test_preview_refuses_what_would_lose_the_snapshot(image_format, stack, hypervisor, destination):
    program = deploy_idle_guest(stack, hypervisor, image_format)
    program["snapshot"] = declare_snapshot("before")
    deploy_program(stack, program)

    def get_refusal(name, /, **properties):
        edited = json.loads(json.dumps(program))
        set_properties(edited[name], **properties) if name else set_host(edited, destination)
        stack.write_program(edited)
        return stack.run_preview(fails=True)

    assert "is part of the snapshot `before`" in get_refusal("vm", disks=[])
    assert "`vm/before` cannot follow the volume" in get_refusal("data", name="moved")
    assert "cannot follow" in get_refusal(None)
    assert "cannot change once the snapshot is taken" in get_refusal("snapshot", includeMemory=True)

    stack.write_program(program)
    stack.assert_clean()
    stack.run_destroy()
    assert_host_is_empty(hypervisor)


@pytest.mark.slow
def test_preview_refuses_a_snapshot_or_a_revert_that_would_fail(stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor)
    program["shared"] = declare_volume("shared", size="1MiB", format="raw")
    program["vm"]["properties"]["disks"].append({"volumeId": "${shared.id}", "shareable": True})
    set_properties(program["vm"], running=False)
    deploy_program(stack, program)

    def get_refusal(**snapshots):
        stack.write_program(program | snapshots)
        return stack.run_preview(fails=True)

    output = get_refusal(snapshot=declare_snapshot("before"))
    assert "the disk `vdb` is `shareable`" in output
    set_properties(program["vm"], extraXml=output.split("add `")[1].split("`")[0])
    program["snapshot"] = declare_snapshot("before")
    deploy_program(stack, program, "--skip-preview=false")
    assert "is stopped" in get_refusal(other=declare_snapshot(None, includeMemory=True))

    program["other"] = declare_snapshot("other")
    deploy_program(stack, program)
    triggered = {name: declare_snapshot(name, revertTrigger="1") for name in ("before", "other")}
    output = get_refusal(snapshot=triggered["before"], other=triggered["other"])
    assert "change only one trigger" in output
    hypervisor.run_virsh("start vm; managedsave vm")
    assert "the guest's memory is saved" in get_refusal(other=triggered["other"])
    hypervisor.run_virsh("managedsave-remove", "vm")

    program["raw"] = declare_volume("raw", size="1MiB", format="raw")
    program["vm"]["properties"]["disks"].append({"volumeId": "${raw.id}"})
    deploy_program(stack, program)
    assert "the disk `vdc` is not a qcow2 file" in get_refusal(third=declare_snapshot(None))
    stack.write_program(program)
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
def test_snapshot_survives_a_rename_and_a_stopped_guest_stays_stopped(
    image_format, stack, hypervisor
):
    program = deploy_idle_guest(stack, hypervisor, image_format)
    set_properties(program["vm"], running=False)
    program["snapshot"] = declare_snapshot(None, domainId="${vm.name}")
    deploy_program(stack, program)
    [name] = list_snapshots(hypervisor)
    hypervisor.run_virsh("start", "vm")
    write_marker(hypervisor, "vm", "new")
    hypervisor.run_virsh("destroy", "vm")

    set_properties(program["vm"], name="renamed")
    stack.write_program(program)
    assert stack.get_planned_steps()["snapshot"].op == "update"
    stack.run_up()
    revert_snapshot(stack, program, "1")
    assert not is_running(hypervisor, "renamed")
    assert list_snapshots(hypervisor, "renamed") == [name, get_undo_name(stack)]
    stack.assert_clean()
    assert read_marker_after_restart(hypervisor, "renamed") == "old"
    stack.run_destroy()
    assert_host_is_empty(hypervisor)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], id="internal with memory"),
        pytest.param(["--disk-only"], id="external", marks=pytest.mark.slow),
    ],
)
def test_snapshots_of_other_tools_are_listed_imported_and_reverted(options, stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor)
    hypervisor.run_virsh("snapshot-create-as", "vm", "theirs", "by hand", *options)
    write_marker(hypervisor, "vm", "middle")
    hypervisor.run_virsh("snapshot-create-as", "vm", "unmanaged", *options)
    write_marker(hypervisor, "vm", "new")
    program["snapshot"] = declare_snapshot("theirs")
    run_suggested_import(stack, deploy_program(stack, program, fails=True))
    listing = {"function": "libvirt:listDomainSnapshots", "arguments": {"domainId": "vm"}}
    stack.write_program(program, {"all": "${all.snapshots}"}, {"all": {"fn::invoke": listing}})
    stack.run_up()
    rows = [
        (s["name"], s.get("description"), s["includeMemory"]) for s in stack.get_outputs()["all"]
    ]
    assert rows == [("theirs", "by hand", not options), ("unmanaged", None, not options)]

    revert_snapshot(stack, program, "1")
    assert read_marker(hypervisor, "vm") == "old"
    write_marker(hypervisor, "vm", "newer")
    set_properties(program["vm"], maxVcpu=2, restartPolicy="defer")
    revert_snapshot(stack, program, "2")
    assert (read_marker(hypervisor, "vm"), is_running(hypervisor, "vm")) == ("old", True)
    assert hypervisor.get_xml("domain", "vm", inactive=False).findtext("vcpu") == "2"
    stack.assert_clean()

    del program["snapshot"]
    deploy_program(stack, program)
    assert (list_snapshots(hypervisor), read_marker(hypervisor, "vm")) == (["unmanaged"], "old")
    if not options or hypervisor.libvirt_version != "9.0":
        hypervisor.run_virsh("snapshot-revert", "vm", "unmanaged")
        assert read_marker_after_restart(hypervisor, "vm") == "middle"


@pytest.mark.slow
def test_drift_is_detected_and_a_later_snapshot_of_that_name_is_not_deleted(stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor)
    program["snapshot"] = declare_snapshot("before", description="declared")
    deploy_program(stack, program)
    definition = hypervisor.run_virsh("snapshot-dumpxml", "vm", "before")

    def redefine_snapshot(old, new):
        (stack.project / "snapshot.xml").write_text(definition.replace(old, new))
        hypervisor.run_virsh("snapshot-create", "vm", stack.project / "snapshot.xml", "--redefine")

    redefine_snapshot("declared", "edited")
    assert stack.get_planned_steps("--refresh")["snapshot"].diff == {"description": "update"}
    stack.run_up("--refresh")
    stack.assert_clean()

    redefine_snapshot("<creationTime>1", "<creationTime>2")
    assert stack.get_planned_steps("--refresh")["snapshot"].op == "create"
    del program["snapshot"]
    assert "another snapshot has its name now" in deploy_program(stack, program)
    assert list_snapshots(hypervisor) == ["before"]
    stack.assert_clean()


@pytest.mark.slow
def test_discover_lists_snapshots_without_their_files(stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor, "raw")
    program["snapshot"] = declare_snapshot("before", includeMemory=True, description="text")
    deploy_program(stack, program)
    revert_snapshot(stack, program, "1")
    plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build")
    kinds = ("--kind=volume", "--kind=snapshot")
    content = json.loads(run_command(plugin, "discover", hypervisor.uri, *kinds))
    assert [entry["name"] for entry in content["resources"]] == [
        "volume_data",
        "domainsnapshot_before",
    ]

    stack.run_pulumi("state", "delete", "--all", "--yes")
    imported = import_from_file(stack, content)["domainsnapshot_before"]["properties"]
    assert imported == {
        "domainId": hypervisor.run_virsh("domuuid", "vm"),
        "name": "before",
        "description": "text",
        "includeMemory": True,
    }
    stack.assert_clean()


@pytest.mark.slow
def test_block_device_and_encrypted_overlay_with_an_unprivileged_qemu(stack, hypervisor):
    hypervisor.run_qemu_unprivileged()
    create_disk_pool(hypervisor)
    program = {
        "key": declare_resource("Secret", value="passphrase"),
        "base": declare_volume("base", size="4MiB"),
        "safe": declare_volume(
            "safe", baseVolumeId="${base.id}", encryption={"secretId": "${key.id}"}
        ),
        "device": declare_volume("laba1", pool="block", size="4MiB"),
        "vm": declare_idle_domain("vm", "${safe.id}", "${device.id}"),
    }
    deploy_program(stack, program)
    sources = get_disk_sources(hypervisor, "vm")

    def write_markers(marker):
        for target in sources:
            write_marker(hypervisor, "vm", f"{marker} {target}", target)

    for name in ("first", "second"):
        write_markers(name)
        program[name] = declare_snapshot(name)
        deploy_program(stack, program)
    write_markers("last")
    revert_snapshot(stack, program, "1", "second")
    files = [hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}") for name in list_files(hypervisor)]
    assert [file.name for file in files if b" vda" in file.read_bytes()] == []
    assert [file.name for file in files if file.stat().st_mode & 0o007] == []

    for name in ("first", "second"):
        del program[name]
        deploy_program(stack, program)
        markers = [read_marker_after_restart(hypervisor, "vm", target) for target in sources]
        assert markers == ["second vda", "second vdb"]
    assert (get_disk_sources(hypervisor, "vm"), list_files(hypervisor)) == (
        sources,
        ["base", "safe"],
    )
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
def test_revert_restores_the_uefi_variables(image_format, stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor, image_format, firmware="efi")
    set_properties(program["vm"], running=False)
    program["snapshot"] = declare_snapshot("before")
    deploy_program(stack, program)
    [nvram] = hypervisor.get_path(NVRAM_DIRECTORY).glob("vm_VARS.*")
    old_variables = nvram.read_bytes()
    nvram.write_bytes(old_variables[:-4] + b"edit")

    revert_snapshot(stack, program, "1")
    assert nvram.read_bytes() == old_variables
    assert read_marker_after_restart(hypervisor, "vm") == "old"
    hypervisor.run_virsh("destroy", "vm")
    stack.assert_clean()
    stack.run_destroy()
    assert_host_is_empty(hypervisor)
