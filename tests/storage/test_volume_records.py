"""A volume's record on the hypervisor: its lifecycle, and the identity that it gives the volume."""

import json

import pytest

from lab import Stack
from lab.disk_io import (
    create_raw_image,
    declare_idle_domain,
    read_marker,
    write_marker,
)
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
from lab.records import downgrade_to_released_state, list_records
from lab.storage import create_loop_device
from lab.volumes import declare_volume
from stored.snapshot import FIXTURE_DIRECTORY, restore_snapshot


def declare_seed(name, comment=""):
    return declare_resource("CloudInitDisk", name=name, userData=f"#cloud-config\n# {comment}\n")


def read_files(hypervisor, *directories):
    """Returns the content hash and modification time of every file below `directories`."""
    paths = (
        path for directory in directories for path in hypervisor.get_path(directory).rglob("*")
    )
    return {
        str(path): (hash(path.read_bytes()), path.stat().st_mtime_ns)
        for path in paths
        if path.is_file()
    }


def test_record_is_created_and_deleted_with_its_volume(stack, hypervisor):
    program = {
        "data": declare_volume("data", size="1MiB"),
        "overlay": declare_volume("overlay", baseVolumeId="${data.id}"),
        "clone": declare_volume("clone", cloneFrom="${data.id}"),
        "retained": declare_volume("retained", {"retainOnDelete": True}, size="1MiB"),
        "deleted": declare_volume("deleted", size="1MiB"),
        "seed": declare_seed("seed"),
        "ignition": declare_resource(
            "Ignition", name="ignition", content='{"ignition":{"version":"3.4.0"}}'
        ),
        "combustion": declare_resource("Combustion", name="combustion", content="#!/bin/sh\n"),
    }
    deploy_program(stack, program)
    assert list_records(hypervisor).keys() == program.keys()
    assert list(hypervisor.get_path("/etc/libvirt/secrets").glob("*.base64")) == []
    stack.assert_clean()

    hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/deleted")
    stack.run_refresh()
    stack.run_destroy()
    assert hypervisor.list_objects()["volume"] == ["default/retained"]
    assert list_records(hypervisor).keys() == {"retained", "deleted"}

    # The record of the deleted volume does not apply to its successor.
    program = {"deleted": declare_volume("deleted", size="1MiB", format="raw")}
    deploy_program(stack, program | {"vm": declare_idle_domain("vm", "${deleted.id}")})
    assert read_marker(hypervisor, "vm") == ""
    stack.assert_clean()


def test_read_operations_have_no_side_effects(stack, hypervisor):
    program = {"released": declare_volume("released", size="1MiB"), "seed": declare_seed("seed")}
    program["vm"] = declare_stopped_domain(
        disks=[{"volumeId": "${released.id}"}], cloudInitDiskId="${seed.id}"
    )
    deploy_program(stack, program)
    downgrade_to_released_state(stack, hypervisor)
    for name in ("imported", "looked_up"):
        hypervisor.run_virsh("vol-create-as", "default", name, "1M")
    expected_files = read_files(hypervisor, "/etc/libvirt", DEFAULT_POOL_PATH)

    stack.run_refresh()
    program |= import_resources(stack, "Volume", {"imported": "default/imported"})
    program["looked_up"] = {"type": "libvirt:Volume", "get": {"id": "default/looked_up"}}
    deploy_program(stack, program)
    stack.assert_clean()

    set_properties(program["released"], size="2MiB")
    set_properties(program["vm"], disks=[{"volumeId": "${imported.id}"}])
    program["clone"] = declare_volume("clone", cloneFrom="${looked_up.id}")
    program["overlay"] = declare_volume("overlay", baseVolumeId="${looked_up.id}")
    stack.write_program(program)
    assert stack.get_planned_steps().keys() >= {"released", "vm", "clone", "overlay"}
    assert read_files(hypervisor, "/etc/libvirt", DEFAULT_POOL_PATH) == expected_files
    assert hypervisor.run_virsh("secret-list") == ""


@pytest.mark.parametrize("origin", ["released", pytest.param("imported", marks=pytest.mark.slow)])
def test_record_is_added_at_first_use_without_a_diff(stack, hypervisor, origin):
    used_names = ["attached", "detached", "cloned", "base", "resized", "of_updated", "of_deleted"]
    names = [*used_names, "unused"]
    if origin == "released":
        program = {name: declare_volume(name, size="1MiB", format="raw") for name in names}
    else:
        paths = {
            name: create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/{name}") for name in names
        }
        program = import_resources(stack, "Volume", paths)
    for name in ("detached", "of_updated", "of_deleted"):
        program[f"{name}_vm"] = declare_stopped_domain(disks=[{"volumeId": f"${{{name}.id}}"}])
    deploy_program(stack, program)
    downgrade_to_released_state(stack, hypervisor)

    program["attached_vm"] = declare_stopped_domain(disks=[{"volumeId": "${attached.id}"}])
    set_properties(program["detached_vm"], disks=[])
    program["clone"] = declare_volume("clone", cloneFrom="${cloned.id}")
    program["overlay"] = declare_volume("overlay", baseVolumeId="${base.id}")
    set_properties(program["resized"], size="2MiB")
    set_properties(program["of_updated_vm"], title="updated")
    del program["of_deleted_vm"]
    stack.write_program(program)
    assert stack.get_planned_steps().keys() & names == {"resized"}
    stack.run_up()
    assert list_records(hypervisor).keys() >= set(used_names)
    stack.assert_clean()

    stack.run_destroy()
    assert (hypervisor.list_objects(), list_records(hypervisor)) == ({"pool": ["default"]}, {})


def test_stored_stack_gets_records_at_first_use_without_a_diff(stack, hypervisor):
    fixture = json.loads((FIXTURE_DIRECTORY / "1.0.0-settled.json").read_text())
    restore_snapshot(fixture, stack, hypervisor)
    # The guest's boot would use a whole core.
    hypervisor.run_virsh("suspend", "web")
    program = fixture["program"]

    set_properties(program["core"], title="updated")
    program["clone"] = declare_volume("clone", cloneFrom="${image.id}")
    stack.write_program(program)
    assert stack.get_planned_steps().keys() == {"core", "clone"}
    assert list_records(hypervisor) == {}
    stack.run_up()
    generated_name = get_resource_states(stack)["unnamed"]["outputs"]["name"]
    assert list_records(hypervisor).keys() >= {"image", generated_name}
    stack.assert_clean()


def recreate_in_other_stack(stack, hypervisor, tmp_path):
    """Deploys a volume and a seed, deletes them with virsh, and has another stack reuse the names.

    Returns the first stack's program and the other stack. Both stacks have the same URNs.
    """
    program = {
        "data": declare_volume("data", size="1MiB", format="raw"),
        "seed": declare_seed("seed"),
    }
    deploy_program(stack, program)
    for name in program:
        hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/{name}")
    other_stack = Stack(tmp_path / "other", hypervisor.uri)
    deploy_program(other_stack, program | {"seed": declare_seed("seed", "other stack")})
    create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/data", "other stack")
    return program, other_stack


def test_volume_of_another_stack_is_not_updated_attached_or_deleted(stack, hypervisor, tmp_path):
    program, other_stack = recreate_in_other_stack(stack, hypervisor, tmp_path)
    expected_files = read_files(hypervisor, DEFAULT_POOL_PATH, "/etc/libvirt/secrets")

    changes = {
        "data": declare_volume("data", size="2MiB", format="raw"),
        "seed": declare_seed("seed", "changed"),
        "vm": declare_stopped_domain(disks=[{"volumeId": "${data.id}"}]),
    }
    for name, resource in changes.items():
        deploy_program(stack, program | {name: resource}, fails=True)
        assert (
            read_files(hypervisor, DEFAULT_POOL_PATH, "/etc/libvirt/secrets") == expected_files
        ), name
    assert "domain" not in hypervisor.list_objects()

    stack.run_destroy()
    assert read_files(hypervisor, DEFAULT_POOL_PATH, "/etc/libvirt/secrets") == expected_files
    other_stack.assert_clean()


def test_refresh_drops_a_volume_whose_path_another_stack_reuses(stack, hypervisor, tmp_path):
    program, other_stack = recreate_in_other_stack(stack, hypervisor, tmp_path)
    expected_files = read_files(hypervisor, DEFAULT_POOL_PATH)

    stack.run_up("--refresh", "--continue-on-error", fails=True)
    assert read_files(hypervisor, DEFAULT_POOL_PATH) == expected_files
    assert get_resource_states(stack) == {}

    for name, resource in program.items():
        set_properties(resource, name=f"{name}2")
    deploy_program(stack, program)
    stack.assert_clean()
    other_stack.assert_clean()


def test_volume_of_another_resource_is_not_deleted(stack, hypervisor):
    deploy_program(stack, {"first": declare_volume("data", size="1MiB", format="raw")})
    hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/data")

    # The engine creates `second` at the same path, and then deletes `first`.
    (stack.project / "image.raw").write_bytes(b"second".ljust(MIB, b"\0"))
    program = {"second": declare_volume("data", source="image.raw")}
    deploy_program(stack, program)
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").exists()
    deploy_program(stack, program | {"vm": declare_idle_domain("vm", "${second.id}")})
    assert read_marker(hypervisor, "vm") == "second"
    stack.assert_clean()


def test_volume_recreated_manually_in_another_format_is_not_deleted(stack, hypervisor):
    names = ["deleted", "forgotten"]
    deploy_program(
        stack, {name: declare_volume(name, size="1MiB", format="qcow2") for name in names}
    )
    for name in names:
        hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/{name}")
        hypervisor.run_virsh("vol-create-as", "default", name, "1M", "--format=raw")
        create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/{name}", "manual")
    expected_files = read_files(hypervisor, DEFAULT_POOL_PATH)

    error_output = deploy_program(stack, {}, "--continue-on-error", fails=True)
    assert "was replaced outside Pulumi" in error_output
    assert read_files(hypervisor, DEFAULT_POOL_PATH) == expected_files

    virsh_command = f"vol-delete {DEFAULT_POOL_PATH}/deleted"
    assert virsh_command in error_output
    hypervisor.run_virsh(virsh_command)
    assert f"pulumi state delete {format_urn('Volume', 'forgotten')}" in error_output
    stack.run_pulumi("state", "delete", "--yes", format_urn("Volume", "forgotten"))
    stack.run_up()
    assert hypervisor.list_objects()["volume"] == ["default/forgotten"]
    stack.assert_clean()


def test_zfs_volume_is_found_after_a_pool_refresh_changes_its_key(stack, hypervisor):
    create_loop_device(hypervisor, MIB)
    hypervisor.run_virsh("pool-define-as", "tank", "zfs", "--source-name", "tank")
    hypervisor.run_virsh("pool-start", "tank")
    program = {"data": declare_volume("data", pool="tank", size="1MiB")}
    deploy_program(stack, program)
    volume_id = get_resource_states(stack)["data"]["id"]

    hypervisor.run_virsh("pool-refresh", "tank")
    assert hypervisor.run_virsh("vol-key", "data", "--pool", "tank") == "tank/data"
    stack.assert_clean()
    assert get_resource_states(stack)["data"]["id"] == volume_id

    deploy_program(stack, program | {"vm": declare_idle_domain("vm", "${data.id}")})
    write_marker(hypervisor, "vm", "data")
    with hypervisor.get_path("/dev/laba").open("rb") as device:
        assert device.read(4) == b"data"
    stack.assert_clean()
    stack.run_destroy()
    assert (hypervisor.list_objects(), list_records(hypervisor)) == (
        {"pool": ["default", "tank"]},
        {},
    )
