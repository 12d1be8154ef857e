"""A Volume that is renamed without an alias keeps its data, and other removals go through."""

import re
import shlex

import pytest

from lab import Stack
from lab.disk_io import create_raw_image, read_marker_after_restart, write_marker
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    format_urn,
    get_resource_states,
    import_resources,
    set_properties,
)
from lab.records import downgrade_to_released_state
from lab.volumes import declare_volume

ALIAS_ADVICE = '`aliases: [{name: "old"}]`'
UNDO_REFUSAL = "replaced the Volume `old`"


def declare_machine(volume_name, domain_name="vm", options=None, **disk):
    disks = [{"volumeId": f"${{{volume_name}.id}}"} | disk]
    return {
        volume_name: declare_volume(None, options, size="1MiB"),
        domain_name: declare_stopped_domain(name=domain_name, disks=disks),
    }


def write_data(hypervisor, domain="vm"):
    hypervisor.run_virsh("start", domain)
    write_marker(hypervisor, domain, "data")
    hypervisor.run_virsh("destroy", domain)


def assert_data_is_attached(hypervisor):
    assert read_marker_after_restart(hypervisor, "vm") == "data"
    hypervisor.run_virsh("destroy", "vm")


def add_provider(program, name, uri):
    for resource in program.values():
        resource["options"]["provider"] = f"${{{name}}}"
    return program | {name: {"type": "pulumi:providers:libvirt", "properties": {"uri": uri}}}


@pytest.mark.parametrize("resolution", ["aliases", "vol_delete"])
def test_rename_without_alias_keeps_the_old_volume(stack, hypervisor, resolution):
    deploy_program(stack, declare_machine("old"))
    write_data(hypervisor)

    stack.write_program(declare_machine("new"))
    assert re.search("warning: .*`aliases`", stack.run_preview())
    # The refusal also holds in a later run, which creates nothing.
    for _ in range(2):
        refusal = stack.run_up(fails=True)
        assert ALIAS_ADVICE in refusal

    if resolution == "aliases":
        deploy_program(stack, declare_machine("old"))
        deploy_program(
            stack, declare_machine("new", options={"aliases": [format_urn("Volume", "old")]})
        )
        assert_data_is_attached(hypervisor)
    else:
        command = re.search(r"`virsh [^`]*(vol-delete [^`]+)`", refusal)
        assert command, refusal
        hypervisor.run_virsh(*shlex.split(command[1]))
        stack.run_up()
    assert len(hypervisor.list_objects()["volume"]) == 1
    stack.assert_clean()


def test_rename_is_recognized_beside_any_other_change(stack, hypervisor):
    original = declare_machine("old")
    deploy_program(stack, original)
    write_data(hypervisor)
    downgrade_to_released_state(stack, hypervisor)
    grown = declare_machine("new", serial="other")
    set_properties(grown["new"], size="2MiB")
    renamed_provider = add_provider(declare_machine("new", "other"), "renamed", hypervisor.uri)
    in_new_pool = declare_machine("new") | {
        "pool": declare_resource("Pool", path=f"{DEFAULT_POOL_PATH}2")
    }
    set_properties(in_new_pool["new"], pool="${pool.id}")
    disposable, filled = declare_machine("new"), declare_machine("new", "other")
    set_properties(disposable["new"], disposable=True)
    (stack.project / "image").write_bytes(b"\1" * MIB)
    set_properties(filled["new"], source="image")
    for program in renamed_provider, filled, grown, in_new_pool, disposable:
        assert ALIAS_ADVICE in deploy_program(stack, program, fails=True)
        deploy_program(stack, original)
        assert_data_is_attached(hypervisor)
    stack.assert_clean()


def test_rename_is_recognized_across_provider_resources_and_runs(stack, hypervisor):
    deploy_program(stack, declare_machine("old"))
    write_data(hypervisor)
    program = add_provider(declare_machine("new", "other"), "renamed", hypervisor.uri)
    invalid = declare_resource("Pool", name="default", path=DEFAULT_POOL_PATH)
    invalid["options"]["dependsOn"] = ["${other}"]
    assert ALIAS_ADVICE not in deploy_program(stack, program | {"invalid": invalid}, fails=True)
    assert ALIAS_ADVICE in deploy_program(stack, program, fails=True)
    write_data(hypervisor, "other")
    assert UNDO_REFUSAL in deploy_program(stack, declare_machine("old"), fails=True)
    assert len(hypervisor.list_objects()["volume"]) == 2


def test_undoing_a_rename_keeps_data_written_to_the_new_volume(stack, hypervisor):
    deploy_program(stack, declare_machine("old"))
    write_data(hypervisor)
    assert ALIAS_ADVICE in deploy_program(stack, declare_machine("new"), fails=True)
    write_data(hypervisor)
    assert UNDO_REFUSAL in deploy_program(stack, declare_machine("old"), fails=True)
    assert_data_is_attached(hypervisor)
    deploy_program(stack, declare_machine("new", "other") | declare_machine("old"))
    assert read_marker_after_restart(hypervisor, "other") == "data"
    hypervisor.run_virsh("destroy", "other")
    stack.assert_clean()


def test_replacement_neither_looks_like_a_rename_nor_hides_one(stack, hypervisor):
    scratch = declare_volume(None, size="1MiB", disposable=True)
    deploy_program(
        stack, declare_machine("old") | declare_machine("gone", "other") | {"scratch": scratch}
    )
    for domain in "vm", "other":
        write_data(hypervisor, domain)
    set_properties(scratch, format="raw")
    deploy_program(stack, declare_machine("old") | {"scratch": scratch})

    program = declare_machine("new")
    for volume_format in "qcow2", "raw":
        set_properties(program["new"], disposable=True, format=volume_format)
        assert ALIAS_ADVICE in deploy_program(stack, program, fails=True)


def test_rename_is_recognized_across_partial_runs(stack, hypervisor):
    deploy_program(stack, declare_machine("old"))
    write_data(hypervisor)
    deploy_program(
        stack, declare_machine("second", "other"), "--target", format_urn("Volume", "second")
    )
    assert ALIAS_ADVICE in stack.run_up(fails=True)
    program = declare_machine("third", "other")
    assert ALIAS_ADVICE in deploy_program(
        stack, program, "--refresh", "--continue-on-error", fails=True
    )
    assert ALIAS_ADVICE in stack.run_up("--target", format_urn("Volume", "old"), fails=True)


@pytest.mark.parametrize("failing_resource", ["new", "pool"])
def test_rename_whose_create_fails_keeps_the_old_volume(stack, hypervisor, failing_resource):
    deploy_program(stack, {"old": declare_volume("data", size="1MiB", format="raw")})
    create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/data", "data")
    program = {"new": declare_volume("data", size="1MiB", format="raw")}
    if failing_resource == "pool":
        program["pool"] = declare_resource("Pool", name="default", path=DEFAULT_POOL_PATH)
        set_properties(program["new"], pool="${pool.id}")
    assert ALIAS_ADVICE in deploy_program(stack, program, "--continue-on-error", fails=True)
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").read_bytes().startswith(b"data")


def test_rename_is_recognized_after_a_client_whose_clock_is_ahead(stack, hypervisor):
    deploy_program(stack, declare_machine("old"))
    write_data(hypervisor)
    export = re.sub(r'("__managedSince": )', r"\g<1>9", stack.run_pulumi("stack", "export"))
    (stack.project / "export.json").write_text(export)
    stack.run_pulumi("stack", "import", "--file", "export.json")
    stack.write_program(declare_machine("new"))
    for _ in range(2):
        assert ALIAS_ADVICE in stack.run_up(fails=True)


def test_host_without_records_keeps_a_volume_except_in_a_destroy(stack, hypervisor):
    hypervisor.remove_drivers(["secret"])
    deploy_program(stack, declare_machine("old"))
    write_data(hypervisor)
    assert ALIAS_ADVICE in deploy_program(stack, declare_machine("new"), fails=True)
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


def test_newer_volumes_block_no_destroy_and_no_stack_of_the_same_name(stack, hypervisor, tmp_path):
    first, second = declare_machine("first", "a"), declare_machine("second", "b")
    deploy_program(stack, first | second)
    for domain in "a", "b":
        write_data(hypervisor, domain)
    deploy_program(
        Stack(tmp_path / "other", hypervisor.uri), {"other": declare_volume("other", size="1MiB")}
    )
    deploy_program(stack, first)
    new = {"new": declare_volume(None, size="1MiB")}
    deploy_program(stack, first | new, "--target", format_urn("Volume", "new"))
    stack.run_destroy("--parallel=1")
    assert hypervisor.list_objects()["volume"] == ["default/other"]


def test_renamed_clone_is_kept_though_no_guest_has_written_it(stack, hypervisor):
    original = create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/original", "backup")
    deploy_program(stack, {"old": declare_volume(None, cloneFrom=original)})
    assert ALIAS_ADVICE in deploy_program(
        stack, {"new": declare_volume(None, cloneFrom=original)}, fails=True
    )


def test_volumes_that_were_declared_beside_a_newer_one_can_be_removed(stack, hypervisor):
    create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/imported", "data")
    early, late = declare_machine("early", "a"), declare_machine("late", "b")
    deploy_program(stack, early | late)
    for domain in "a", "b":
        write_data(hypervisor, domain)
    # The engine checks `early` before the create of `new`, and `late` after it.
    new = {"new": declare_volume(None, {"dependsOn": ["${early}"]}, size="1MiB")}
    late["late"]["options"]["dependsOn"] = ["${new}"]
    deploy_program(stack, early | new | late)
    import_resources(stack, "Volume", {"imported": "default/imported"})

    new["new"]["options"] = {}
    deploy_program(stack, new)
    assert len(hypervisor.list_objects()["volume"]) == 1
    stack.assert_clean()


def test_volumes_without_unique_data_are_exchanged_in_one_run(stack, hypervisor, tmp_path):
    image = tmp_path / "image.raw"
    image.write_bytes(b"\1" * MIB)

    def declare_volumes(suffix):
        program = declare_machine(f"scratch{suffix}")
        set_properties(program[f"scratch{suffix}"], disposable=True)
        return program | {
            f"image{suffix}": declare_volume(None, source=str(image)),
            f"empty{suffix}": declare_volume(None, size="1MiB"),
            f"seed{suffix}": declare_resource("CloudInitDisk", userData="#cloud-config\n"),
        }

    deploy_program(stack, declare_volumes(1))
    write_data(hypervisor)
    deploy_program(stack, declare_volumes(2))
    assert len(hypervisor.list_objects()["volume"]) == len(get_resource_states(stack)) - 1
    stack.assert_clean()
