"""Sequences in which a snapshot, or the guest's data, could be lost without an error."""

import pytest

from lab.disk_io import (
    declare_idle_domain,
    get_disk_sources,
    is_running,
    read_marker,
    read_marker_after_restart,
    write_marker,
)
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    deploy_program,
    format_urn,
    run_suggested_import,
    set_properties,
)
from lab.snapshots import (
    assert_no_snapshot_remains,
    declare_snapshot,
    deploy_idle_guest,
    deploy_snapshot,
    get_undo_name,
    list_files,
    list_snapshots,
    read_snapshot_marker,
    revert_snapshot,
)
from lab.volumes import declare_volume


def edit_definition(hypervisor, old, new):
    definition = hypervisor.run_virsh("dumpxml", "vm", "--inactive")
    hypervisor.define_object("domain", definition.replace(old, new))


@pytest.mark.parametrize("image_format", ["qcow2", pytest.param("raw", marks=pytest.mark.slow)])
def test_new_trigger_after_a_failed_revert_keeps_the_first_undo(image_format, stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor, image_format)
    hypervisor.get_path("/run/empty").touch()
    edit_definition(hypervisor, "</os>", "<kernel>/run/empty</kernel></os>")
    set_properties(program["snapshot"], revertTrigger="1")
    assert "The disks are reverted" in deploy_program(stack, program, fails=True)

    edit_definition(hypervisor, "<kernel>/run/empty</kernel>", "")
    revert_snapshot(stack, program, "2")
    assert read_marker(hypervisor, "vm") == "old"
    assert "new" in [read_snapshot_marker(hypervisor, name) for name in list_snapshots(hypervisor)]
    stack.assert_clean()


@pytest.mark.version_dependent
def test_name_is_never_taken_for_an_id_and_may_have_any_letter(stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor)
    stack.write_program(program | {"snapshot": declare_snapshot("1")})
    assert "is a number" in stack.run_preview(fails=True)
    program["snapshot"] = declare_snapshot("-vor Änderung 🙂")
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "new")
    revert_snapshot(stack, program, "1")
    assert read_marker(hypervisor, "vm") == "old"

    hypervisor.run_virsh("snapshot-create-as", "vm", "1")
    program["theirs"] = declare_snapshot("1", {"import": "vm/1"}, includeMemory=True)
    del program["theirs"]["properties"]["name"], program["snapshot"]
    deploy_program(stack, program)
    set_properties(program["theirs"], revertTrigger="1")
    assert "its name is a number" in deploy_program(stack, program, fails=True)
    assert list_snapshots(hypervisor) == ["1"]


@pytest.mark.slow
def test_paused_guest_is_not_crashed(stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor)
    hypervisor.run_virsh("suspend", "vm")
    stack.write_program(program | {"other": declare_snapshot(None, includeMemory=True)})
    assert "the guest is paused" in stack.run_preview(fails=True)

    hypervisor.run_virsh("dump", "vm", "/run/dump")
    del program["snapshot"]
    assert "resume vm` first" in deploy_program(stack, program, fails=True)
    hypervisor.run_virsh("resume", "vm")
    stack.run_up()
    assert (is_running(hypervisor, "vm"), read_marker(hypervisor, "vm")) == (True, "new")
    assert_no_snapshot_remains(hypervisor, "data")
    stack.assert_clean()


@pytest.mark.slow
def test_snapshot_that_a_manual_commit_has_overwritten_is_not_reverted_to(stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor, "raw")
    middle_path = get_disk_sources(hypervisor, "vm")["vda"]
    program["second"] = declare_snapshot("second")
    deploy_program(stack, program)
    hypervisor.run_virsh("blockcommit", "vm", "vda", "--top", middle_path, "--wait")
    set_properties(program["snapshot"], revertTrigger="1")
    assert "was modified outside Pulumi" in deploy_program(stack, program, fails=True)

    hypervisor.run_virsh("blockcommit", "vm", "vda", "--active", "--pivot", "--wait")
    set_properties(program["snapshot"], revertTrigger=None)
    stack.write_program(program | {"third": declare_snapshot(None)})
    assert "the snapshot `before` has lost its data" in stack.run_preview(fails=True)
    del program["snapshot"], program["second"]
    deploy_program(stack, program)
    assert read_marker_after_restart(hypervisor, "vm") == "new"
    stack.assert_clean()


@pytest.mark.slow
def test_snapshot_is_revertible_again_after_the_suggested_touch(stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor, "raw")
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").touch()
    set_properties(program["snapshot"], revertTrigger="1")
    output = deploy_program(stack, program, fails=True)
    hypervisor.run_command("sh", "-c", output.split("changed, run `")[1].partition("`")[0])
    stack.run_up()
    assert read_marker(hypervisor, "vm") == "old"
    stack.assert_clean()


@pytest.mark.slow
def test_imported_snapshot_is_not_deleted_by_its_earlier_owner(stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor)
    revert_snapshot(stack, program, "1")
    undo_name = get_undo_name(stack)
    program["undo"] = declare_snapshot(undo_name, {"import": f"vm/{undo_name}"})
    deploy_program(stack, program)
    revert_snapshot(stack, program, "2")
    assert read_snapshot_marker(hypervisor, undo_name) == "new"

    program["renamed"] = program.pop("snapshot")
    run_suggested_import(stack, deploy_program(stack, program, fails=True))
    assert "has imported it" in stack.run_up()
    assert read_snapshot_marker(hypervisor, "before") == "old"
    stack.assert_clean()


@pytest.mark.slow
def test_merge_that_would_fill_the_pool_is_finished_after_a_refresh(stack, hypervisor):
    hypervisor.run_command("mount", "-t", "tmpfs", "-o", "size=8m", "none", DEFAULT_POOL_PATH)
    program = deploy_snapshot(stack, hypervisor, "raw")
    filler = hypervisor.get_path(f"{DEFAULT_POOL_PATH}/filler")
    hypervisor.run_command("sh", "-c", f"cat /dev/zero >{DEFAULT_POOL_PATH}/filler", fails=True)
    snapshot = program.pop("snapshot")
    assert "free up space there" in deploy_program(stack, program, fails=True)

    stack.run_refresh()
    filler.unlink()
    stack.write_program(program | {"snapshot": snapshot})
    assert stack.get_planned_steps()["snapshot"].op == "replace"
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "new"
    assert_no_snapshot_remains(hypervisor, "data")
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
def test_volume_has_the_data_after_its_domain_is_replaced_or_deleted(
    image_format, stack, hypervisor
):
    program = deploy_snapshot(stack, hypervisor, image_format, includeMemory=True)
    program["vm"]["options"] = {"deleteBeforeReplace": True}
    stack.write_program(program)
    flags = ("--replace", format_urn("Domain", "vm"))
    assert "is deleted, and a new one has" in stack.run_preview(*flags)
    stack.run_up(*flags)
    assert read_marker(hypervisor, "vm") == "new"

    program["snapshot"]["options"] = {"retainOnDelete": True}
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "newer")
    deploy_program(stack, {"data": program["data"]})
    assert list_files(hypervisor) == ["data"]
    del program["snapshot"]
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "newer"
    assert_no_snapshot_remains(hypervisor, "data")
    stack.assert_clean()


@pytest.mark.slow
def test_media_and_later_disks_are_deleted_beside_a_snapshot(stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor)
    program["seed"] = declare_resource("CloudInitDisk", name="seed", userData="#cloud-config\n")
    set_properties(program["vm"], running=False)
    deploy_program(stack, program)
    set_properties(program["vm"], cloudInitDiskId="${seed.id}")
    program["snapshot"] = declare_snapshot("before")
    deploy_program(stack, program)
    program["added"] = declare_volume("added", size="1MiB")
    program["vm"]["properties"]["disks"].append({"volumeId": "${added.id}"})
    revert_snapshot(stack, program, "1")

    del program["seed"], program["added"], program["vm"]["properties"]["disks"][1]
    set_properties(program["vm"], cloudInitDiskId=None)
    deploy_program(stack, program)
    assert list_files(hypervisor) == ["data"]
    revert_snapshot(stack, program, "2")
    stack.assert_clean()


@pytest.mark.slow
def test_preview_refuses_to_resize_a_version_2_image(stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor)
    extra_xml = "<volume><target><compat>0.10</compat></target></volume>"
    program["old"] = declare_volume("old", size="1MiB", extraXml=extra_xml)
    program["vm"]["properties"]["disks"].append({"volumeId": "${old.id}"})
    program["snapshot"] = declare_snapshot("before")
    deploy_program(stack, program)
    set_properties(program["old"], size="2MiB")
    stack.write_program(program)
    assert "qcow2 file of version 2" in stack.run_preview(fails=True)

    set_properties(program["old"], size="1MiB")
    del program["snapshot"]
    deploy_program(stack, program)
    set_properties(program["old"], size="2MiB")
    deploy_program(stack, program)
    assert stack.get_resource_state("old")["outputs"]["capacityBytes"] == 2 * MIB
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "virsh_command",
    [("snapshot-create-as", "vm", "theirs"), ("snapshot-delete", "vm", "before", "--metadata")],
    ids=["internal-snapshot-in-overlay", "deleted-metadata"],
)
def test_overlay_is_merged_before_its_domain_is_deleted(virsh_command, stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor, "raw")
    hypervisor.run_virsh(*virsh_command)
    stack.run_refresh()
    deploy_program(stack, {"data": program["data"]})
    assert list_files(hypervisor) == ["data"]
    del program["snapshot"]
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "new"
    stack.assert_clean()


@pytest.mark.slow
def test_destroy_without_space_for_the_merge_works_after_the_suggested_commands(stack, hypervisor):
    hypervisor.run_command("mount", "-t", "tmpfs", "-o", "size=7m", "none", DEFAULT_POOL_PATH)
    deploy_snapshot(stack, hypervisor, "raw")
    overlay_path = get_disk_sources(hypervisor, "vm")["vda"]
    hypervisor.run_virsh("destroy", "vm")
    hypervisor.run_command("qemu-io", "-c", "write -P 65 0 4M", overlay_path)
    assert "virsh undefine --snapshots-metadata" in stack.run_destroy(fails=True)
    hypervisor.run_virsh("undefine", "vm", "--snapshots-metadata")
    hypervisor.get_path(overlay_path).unlink()
    stack.run_destroy()
    assert list_files(hypervisor) == []


@pytest.mark.slow
def test_preview_names_the_snapshot_that_blocks_another_use_of_its_volume(stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor, "raw")
    set_properties(program["vm"], running=False)
    deploy_program(stack, program)
    child = declare_volume("child", baseVolumeId="${data.id}")
    assert "since a DomainSnapshot" in deploy_program(stack, program | {"child": child}, fails=True)
    other = declare_idle_domain("other", "${data.id}", running=False)
    stack.write_program(program | {"other": other})
    assert "unless this run first deletes the snapshot" in stack.run_preview()


@pytest.mark.slow
def test_memory_is_not_saved_while_a_restart_is_pending(stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor, restartPolicy="defer")
    set_properties(program["vm"], memory="96MiB")
    deploy_program(stack, program)
    stack.write_program(program | {"snapshot": declare_snapshot(None, includeMemory=True)})
    assert "wait for a restart" in stack.run_preview(fails=True)
