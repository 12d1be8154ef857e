"""Volumes that move to a location that still has a volume from an earlier move."""

import pytest

from lab.disk_io import declare_idle_domain, read_marker, write_marker
from lab.programs import DEFAULT_POOL_PATH, MIB, deploy_program, set_properties
from lab.records import list_records
from lab.storage import create_disk_pool
from lab.volumes import declare_volume, generate_random_bytes, get_format_and_size, has_content

CONTENT = generate_random_bytes(2 * MIB)
SECRET_DIRECTORY = "/etc/libvirt/secrets"


def deploy_retained_volume(stack, name="data", **properties):
    (stack.project / "data.raw").write_bytes(CONTENT)
    data = declare_volume(name, {"retainOnDelete": True}, source="data.raw", **properties)
    deploy_program(stack, {"data": data})
    return data


def move_volume(stack, data, **properties):
    set_properties(data, **properties)
    return deploy_program(stack, {"data": data})


def preview_refused_program(stack, program):
    stack.write_program(program)
    return stack.run_preview(fails=True)


def overwrite_start(hypervisor, name):
    """Returns the new content of the volume `name`."""
    with hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").open("r+b") as file:
        file.write(b"newer")
    return b"newer" + CONTENT[5:]


@pytest.mark.parametrize(("first", "second"), [("data", "kept"), ("kept", "data")])
def test_move_back_does_not_displace_an_imported_volume(stack, hypervisor, first, second):
    data = deploy_retained_volume(stack)
    move_volume(stack, data, name="moved")
    overwrite_start(hypervisor, "moved")
    program = {"data": data, "kept": declare_volume("data", {"import": "default/data"})}
    program[second]["options"]["dependsOn"] = [f"${{{first}}}"]

    set_properties(data, name="data")
    assert "`name`" in preview_refused_program(stack, program)
    set_properties(data, name="moved")
    deploy_program(stack, program)
    # Without a preview, only the record can show an importer that is checked later.
    set_properties(data, name="data")
    assert "Volume::kept`, so this volume cannot move" in deploy_program(stack, program, fails=True)

    set_properties(data, name="third")
    deploy_program(stack, program)
    assert has_content(hypervisor, "data", CONTENT)
    stack.assert_clean()


def test_copy_that_was_written_is_no_leftover_for_an_older_state(stack, hypervisor):
    data = deploy_retained_volume(stack)
    (stack.project / "old.json").write_text(stack.run_pulumi("stack", "export"))
    move_volume(stack, data, name="moved")
    stack.run_pulumi("stack", "import", "--file", "old.json")
    move_volume(stack, data, name="moved")

    content = overwrite_start(hypervisor, "moved")
    stack.run_pulumi("stack", "import", "--file", "old.json")
    assert "has another volume named `moved`" in stack.run_up(fails=True)
    move_volume(stack, data, name="third")
    assert has_content(hypervisor, "moved", content)
    stack.assert_clean()


def test_converted_volume_moves_back_in_its_new_format(stack, hypervisor):
    data = deploy_retained_volume(stack)
    move_volume(stack, data, name="moved", format="qcow2")
    assert "is first copied to another name" in move_volume(stack, data, name="data")
    assert get_format_and_size(hypervisor, "data") == ("qcow2", len(CONTENT))
    stack.assert_clean()


def test_preview_counts_the_space_of_existing_volumes(stack, hypervisor):
    def limit_pool_size(size):
        hypervisor.run_command("mount", "-o", f"remount,size={size}", DEFAULT_POOL_PATH)

    hypervisor.run_command("mount", "-t", "tmpfs", "none", DEFAULT_POOL_PATH)
    data = deploy_retained_volume(stack)
    (stack.project / "old.json").write_text(stack.run_pulumi("stack", "export"))
    move_volume(stack, data, name="moved")
    limit_pool_size("5m")
    # With that state, the copy is the leftover of a killed run, and is deleted first.
    stack.run_pulumi("stack", "import", "--file", "old.json")
    stack.run_up()
    assert "the content is there already" in move_volume(stack, data, name="data")

    set_properties(data, name="moved", format="qcow2")
    output = preview_refused_program(stack, {"data": data})
    assert "cannot be copied to another name" in output
    assert "needs 2.0 MiB" in output
    limit_pool_size("8m")
    stack.run_up()
    stack.assert_clean()


def test_move_fails_if_the_host_rejects_its_records(stack, hypervisor):
    def assert_move_is_refused(name):
        expected = hypervisor.list_objects(), list_records(hypervisor)
        hypervisor.run_command("mount", "--bind", "-o", "ro", SECRET_DIRECTORY, SECRET_DIRECTORY)
        set_properties(data, name=name)
        assert "cannot write the record" in deploy_program(stack, {"data": data}, fails=True)
        assert (hypervisor.list_objects(), list_records(hypervisor)) == expected
        hypervisor.run_command("umount", SECRET_DIRECTORY)
        stack.run_up()

    data = deploy_retained_volume(stack)
    assert_move_is_refused("moved")
    content = overwrite_start(hypervisor, "moved")
    assert_move_is_refused("data")
    assert has_content(hypervisor, "data", content)
    stack.assert_clean()


def test_partition_is_reused_or_must_be_deleted_for_a_move_back(stack, hypervisor):
    create_disk_pool(hypervisor)
    data = deploy_retained_volume(stack, "laba1", pool="block")
    for name in "laba2", "laba1":
        move_volume(stack, data, name=name)
    assert hypervisor.get_path("/dev/laba1").read_bytes().startswith(CONTENT)
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "written")

    set_properties(data, name="laba2")
    output = preview_refused_program(stack, program)
    assert "a partition has no other name" in output
    assert "vol-delete /dev/laba2" in output
    hypervisor.run_virsh("vol-delete", "/dev/laba2")
    stack.run_up()
    assert read_marker(hypervisor, "vm") == "written"
    stack.assert_clean()
