"""Edits that come with a move, or after one that has failed."""

import shutil

import pytest

from lab.disk_io import declare_idle_domain, read_marker, read_marker_after_restart, write_marker
from lab.migration import POOL_PATH, assert_host_is_empty, get_link_address, set_host
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_isolated_network,
    declare_resource,
    deploy_program,
    format_urn,
    mark_secret,
    set_properties,
)
from lab.volumes import declare_volume, has_content

WITH_PREVIEW = "--skip-preview=false"
CONTENT = b"written".ljust(8 * MIB, b"\0")


def deploy_guest(stack, host, **resources):
    data = declare_volume("data", size="8MiB", format="raw")
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")} | resources
    set_host(program, host)
    deploy_program(stack, program)
    write_marker(host, "vm", "written")
    return program


def fail_migration(stack, program, destination):
    # Nothing listens on the source's own loopback.
    set_host(program, destination, address="127.0.0.1")
    assert "the guest stays on" in deploy_program(stack, program, fails=True)


def test_failed_migration_is_redirected_or_reverted(stack, hypervisor, destination):
    program = deploy_guest(stack, hypervisor)
    fail_migration(stack, program, destination)
    set_properties(program["data"], name="other")
    assert "the guest stays on" in deploy_program(stack, program, WITH_PREVIEW, fails=True)

    set_host(program, hypervisor)
    set_properties(program["data"], name="data")
    deploy_program(stack, program, WITH_PREVIEW)
    assert read_marker(hypervisor, "vm") == "written"
    assert_host_is_empty(destination)
    stack.assert_clean()


@pytest.mark.parametrize("is_domain_deleted_first", [False, True])
def test_renamed_volume_arrives_without_its_guest(
    stack, hypervisor, destination, is_domain_deleted_first
):
    program = deploy_guest(stack, hypervisor)
    fail_migration(stack, program, destination)
    renamed = {"disk": program["data"] | {"options": {"aliases": [format_urn("Volume", "data")]}}}

    if is_domain_deleted_first:
        hypervisor.run_virsh("destroy vm; undefine vm")
        assert "its guest has not moved" in deploy_program(stack, renamed, fails=True)
        assert has_content(hypervisor, "data", CONTENT)
        return
    deploy_program(stack, renamed, WITH_PREVIEW)
    assert has_content(destination, "data", CONTENT)
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


def test_failed_migration_is_reverted_with_aliases(stack, hypervisor, destination):
    seed = declare_resource("CloudInitDisk", userData="#cloud-config\n")
    unused = {
        "idle": declare_volume(None, size="1MiB"),
        "seed": seed,
        "pool": declare_resource("Pool", path=POOL_PATH),
        "net": declare_isolated_network(),
        "key": declare_resource("Secret", value="hush"),
    }
    program = deploy_guest(stack, hypervisor, **unused)
    expected_objects = hypervisor.list_objects()
    program["vm"]["options"] = {"dependsOn": [f"${{{name}}}" for name in unused]}
    fail_migration(stack, program, destination)

    program["vm"]["options"] = {}
    for name, resource in unused.items():
        kind = resource["type"].removeprefix("libvirt:")
        program[f"new-{name}"] = program.pop(name) | {
            "options": {"aliases": [format_urn(kind, name)]}
        }
    set_host(program, hypervisor)
    deploy_program(stack, program, WITH_PREVIEW)
    assert hypervisor.list_objects() == expected_objects
    assert_host_is_empty(destination)
    stack.assert_clean()


def test_overlay_that_virsh_has_flattened_is_adopted_without_its_base(
    stack, hypervisor, destination
):
    base = declare_volume("base", size="8MiB")
    data = declare_volume(None, baseVolumeId="${base.id}", disposable=True)
    program = deploy_guest(stack, hypervisor, base=base, data=data)
    route = ("vm", destination.uri, f"tcp://{get_link_address(destination)}")
    hypervisor.run_virsh("migrate", "--live", "--persistent", "--copy-storage-all", *route)
    write_marker(destination, "vm", "after")

    set_host(program, destination)
    assert "remove `baseVolumeId`" in deploy_program(stack, program, WITH_PREVIEW, fails=True)
    set_properties(data, baseVolumeId=None)
    deploy_program(stack, program, WITH_PREVIEW)
    assert read_marker_after_restart(destination, "vm") == "after"
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


@pytest.mark.slow
def test_encrypted_volume_moves_back_and_leaves_no_secret(stack, hypervisor, destination):
    data = declare_volume("data", size="1MiB", encryption={"secretId": "${key.id}"})
    key = declare_resource("Secret", value="hush")
    program = deploy_guest(stack, hypervisor, key=key, data=data)
    expected_secrets = hypervisor.run_virsh("secret-list")
    failing = {"late": declare_volume("late", {"dependsOn": ["${vm}"]}, cloneFrom="absent")}
    set_properties(data, name="moved")
    deploy_program(stack, program | failing, fails=True)

    set_properties(data, name="data")
    assert "its data from before the last move" in deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "written"
    assert hypervisor.run_virsh("secret-list") == expected_secrets
    stack.assert_clean()


def test_seed_that_is_on_the_destination_already_gets_its_new_content(
    stack, hypervisor, destination
):
    program = {"seed": declare_resource("CloudInitDisk", name="seed", userData="#cloud-config\n")}
    set_host(program, hypervisor)
    deploy_program(stack, program)
    paths = [host.get_path(f"{DEFAULT_POOL_PATH}/seed") for host in (hypervisor, destination)]
    shutil.copy(*paths)

    set_host(program, destination)
    set_properties(program["seed"], userData="#cloud-config\n# changed\n")
    deploy_program(stack, program)
    assert b"# changed" in paths[1].read_bytes()
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


def test_replaced_domain_gets_the_moved_volume(stack, hypervisor, destination):
    program = deploy_guest(stack, hypervisor)
    set_host(program, destination)
    replace_flag, warning = f"--replace={format_urn('Domain', 'vm')}", "If this Domain replaces"
    stack.write_program(program | {"other": declare_idle_domain("other")})
    assert warning not in stack.run_preview()
    assert warning in stack.run_preview(replace_flag)
    program["vm"]["options"] = {"deleteBeforeReplace": True}
    deploy_program(stack, program, WITH_PREVIEW, replace_flag)
    assert read_marker(destination, "vm") == "written"
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


@pytest.mark.slow
def test_paused_guest_moves_with_a_clone_a_cdrom_and_an_added_disk(stack, hypervisor, destination):
    (stack.project / "image.raw").write_bytes(bytes(range(256)) * 4096)
    disks = [{"volumeId": "${data.id}"}, {"volumeId": "${image.id}", "device": "cdrom"}]
    program = deploy_guest(
        stack,
        hypervisor,
        pool=declare_resource("Pool", path=POOL_PATH),
        image=declare_volume("image", pool="${pool.id}", source="image.raw"),
        data=declare_volume("data", cloneFrom="${image.id}"),
        config=declare_resource("Ignition", content='{"ignition":{"version":"3.3.0"}}'),
        vm=declare_idle_domain("vm", disks=disks, ignitionId="${config.id}", running=None),
    )
    hypervisor.run_virsh("suspend", "vm")

    program["added"] = declare_volume("added", size="1MiB")
    disks.append({"volumeId": "${added.id}"})
    set_host(program, destination, mark_secret(destination.uri))
    output = deploy_program(stack, program, WITH_PREVIEW)
    assert destination.uri not in output
    assert destination.run_virsh("domstate", "vm") == "paused"
    destination.run_virsh("resume", "vm")
    assert [read_marker(destination, "vm", disk) for disk in ("vda", "vdb")] == ["written", ""]
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


def test_destroy_removes_both_sides_of_a_failed_migration(stack, hypervisor, destination):
    fail_migration(stack, deploy_guest(stack, hypervisor), destination)
    stack.run_refresh()
    stack.run_destroy()
    for host in hypervisor, destination:
        assert_host_is_empty(host)


def test_guest_is_imported_again_after_the_destination_is_lost(stack, hypervisor, destination):
    program = deploy_guest(stack, hypervisor)
    fail_migration(stack, program, destination)
    destination.stop_daemon()
    set_host(program, hypervisor)
    assert "could not connect" in deploy_program(stack, program, fails=True)

    stack.run_pulumi("state", "delete", "--all", "--yes")
    program["data"]["options"] = {"import": f"{hypervisor.uri}#default/data"}
    program["vm"]["options"] = {"import": f"{hypervisor.uri}#vm"}
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "written"
    stack.assert_clean()
    assert "vol-delete" in stack.run_destroy(fails=True)
    hypervisor.run_virsh("vol-delete", "data", "default")
    stack.run_destroy()
    assert_host_is_empty(hypervisor)
