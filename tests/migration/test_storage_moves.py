"""Volumes that move to another pool, name or format on the same host."""

import re

import pytest

from lab.disk_io import (
    declare_idle_domain,
    get_disk_sources,
    read_marker,
    read_marker_after_restart,
    write_marker,
)
from lab.migration import POOL_PATH, BlockWriter, assert_host_is_empty, declare_guest
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    deploy_program,
    format_urn,
    set_properties,
)
from lab.storage import create_disk_pool
from lab.volumes import (
    declare_volume,
    generate_random_bytes,
    get_allocated_bytes,
    get_format_and_size,
    has_content,
)

pytestmark = pytest.mark.no_dhcp_ping


@pytest.mark.version_dependent
def test_disk_moves_between_pools_and_formats_under_a_writing_guest(stack, hypervisor):
    device = create_disk_pool(hypervisor)
    hypervisor.run_command("qemu-io", "-fraw", "-c", "write -P 255 17408 64M", device)
    data = declare_volume("data", size="16MiB")
    program = {
        "pool": declare_resource("Pool", name="pool", path=POOL_PATH),
        "data": data,
        **declare_guest("data"),
    }
    deploy_program(stack, program)
    writer = BlockWriter(hypervisor)

    set_properties(data, format="raw")
    stack.write_program(program)
    assert "change or remove `name` too" in stack.run_preview(fails=True)
    moves = [
        ({"pool": "${pool.id}"}, "pool/data", f"{POOL_PATH}/data"),
        ({"pool": "block", "name": "laba1"}, "block/laba1", "/dev/laba1"),
        ({"pool": "default", "name": "data", "format": "qcow2"}, "default/data", None),
    ]
    for inputs, volume, path in moves:
        set_properties(data, **inputs)
        output = deploy_program(stack, program, "--skip-preview=false")
        assert "disks[0].volumeId: needs a migration" in output
        writer.assert_no_write_is_lost(hypervisor)
        assert hypervisor.list_objects()["volume"] == [volume]
        assert get_disk_sources(hypervisor, "vm") == {"vda": path or f"{DEFAULT_POOL_PATH}/data"}
    assert get_format_and_size(hypervisor, "data")[0] == "qcow2"
    assert b"\xff" * 512 not in hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").read_bytes()
    stack.assert_clean()


@pytest.mark.parametrize("is_running", [False, True])
def test_overlay_stays_an_overlay_until_its_base_is_removed(stack, hypervisor, is_running):
    content = generate_random_bytes(4 * MIB)
    (stack.project / "base.raw").write_bytes(content)
    image = declare_volume("image", source="base.raw")
    root = declare_volume("root", baseVolumeId="${image.id}")
    vm = declare_idle_domain("vm", "${root.id}")
    pool = declare_resource("Pool", name="pool", path=POOL_PATH)
    program = {"pool": pool, "image": image, "root": root, "vm": vm}
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "written")
    set_properties(vm, running=is_running)
    deploy_program(stack, program)

    for volume in image, root:
        set_properties(volume, pool="${pool.id}")
    deploy_program(stack, program)
    overlay = hypervisor.get_xml("volume", "pool/root")
    assert overlay.findtext("backingStore/path") == f"{POOL_PATH}/image"
    assert int(overlay.findtext("allocation")) < MIB
    assert hypervisor.list_objects()["volume"] == ["pool/image", "pool/root"]

    set_properties(root, name="flat", baseVolumeId=None, format="raw", size="4MiB")
    del program["image"]
    deploy_program(stack, program)
    expected = b"written".ljust(512, b"\0") + content[512:]
    is_expected = hypervisor.get_path(f"{POOL_PATH}/flat").read_bytes() == expected
    assert is_expected
    stack.assert_clean()
    assert read_marker_after_restart(hypervisor, "vm") == "written"


def test_resource_options_and_targets_lose_no_data(stack, hypervisor):
    data = declare_volume("data", {"protect": True}, size="8MiB")
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}", running=None)}
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "written")

    set_properties(data, name="moved")
    assert "marked for protection" in deploy_program(stack, program, fails=True)
    data["options"] = {"protect": False, "deleteBeforeReplace": True}
    assert "yet to be moved" in deploy_program(stack, program, fails=True)
    assert hypervisor.list_objects()["volume"] == ["default/data"]
    data["options"] = {}

    # Without the Domain, the new volume stays a placeholder that nothing else may use.
    target = ("--target", format_urn("Volume", "data"))
    assert "its guest has not moved" in deploy_program(stack, program, *target, fails=True)
    clone = {"clone": declare_volume("clone", cloneFrom="default/moved")}
    clone_target = ("--target", format_urn("Volume", "clone"))
    assert "gets its content only" in deploy_program(
        stack, program | clone, *clone_target, fails=True
    )
    stack.run_refresh()
    deploy_program(stack, program, "--target", format_urn("Domain", "vm"))
    assert get_disk_sources(hypervisor, "vm") == {"vda": f"{DEFAULT_POOL_PATH}/moved"}
    assert read_marker(hypervisor, "vm") == "written"
    stack.run_up()
    assert hypervisor.list_objects()["volume"] == ["default/moved"]

    hypervisor.run_virsh("destroy", "vm")
    set_properties(data, name="fresh")
    deploy_program(stack, program, "--replace", format_urn("Volume", "data"))
    stack.assert_clean()
    assert read_marker_after_restart(hypervisor, "vm") == ""


@pytest.mark.parametrize("is_retained", [False, True])
def test_move_back_deletes_the_old_data_unless_it_is_retained(stack, hypervisor, is_retained):
    data = declare_volume("data", {"retainOnDelete": is_retained}, size="8MiB", format="raw")
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "before")

    # The engine deletes nothing in a run that fails.
    failing = {"late": declare_volume("late", {"dependsOn": ["${vm}"]}, cloneFrom="absent")}
    set_properties(data, name="moved")
    deploy_program(stack, program if is_retained else program | failing, fails=not is_retained)
    assert hypervisor.list_objects()["volume"] == ["default/data", "default/moved"]
    write_marker(hypervisor, "vm", "after")

    set_properties(data, name="data")
    output = deploy_program(stack, program | failing, fails=True)
    deploy_program(stack, program, "--refresh", "--skip-preview=false")
    [old_name] = set(re.findall(r"old-[0-9a-f]{8}-data", output))
    assert read_marker_after_restart(hypervisor, "vm") == "after"
    stack.assert_clean()
    if is_retained:
        assert has_content(hypervisor, old_name, b"before".ljust(8 * MIB, b"\0"))
    else:
        assert hypervisor.list_objects()["volume"] == ["default/data"]
        stack.run_destroy()
        assert_host_is_empty(hypervisor)


@pytest.mark.slow
def test_unfinished_move_of_a_base_with_a_generated_name_is_reverted(stack, hypervisor):
    base = declare_volume(None, size="8MiB")
    data = declare_volume("data", baseVolumeId="${base.id}")
    vm, pool = declare_idle_domain("vm", "${data.id}"), declare_resource("Pool", path=POOL_PATH)
    program = {"pool": pool, "base": base, "data": data, "vm": vm}
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "written")
    expected_objects = hypervisor.list_objects()

    for volume in base, data:
        set_properties(volume, pool="${pool.id}")
    targets = [f"--target={format_urn('Volume', name)}" for name in ("base", "data")]
    deploy_program(stack, program, *targets, fails=True)
    for volume in base, data:
        set_properties(volume, pool="default")
    deploy_program(stack, program, "--skip-preview=false")
    assert hypervisor.list_objects() == expected_objects
    assert read_marker_after_restart(hypervisor, "vm") == "written"
    stack.assert_clean()


@pytest.mark.slow
def test_flattened_volume_moves_back_to_the_name_of_its_retained_overlay(stack, hypervisor):
    data = declare_volume("data", {"retainOnDelete": True}, baseVolumeId="${base.id}")
    program = {"base": declare_volume("base", size="1MiB"), "data": data}
    deploy_program(stack, program)
    for name in "moved", "data":
        set_properties(data, name=name, baseVolumeId=None)
        deploy_program(stack, program)
    assert hypervisor.get_xml("volume", f"{DEFAULT_POOL_PATH}/data").find("backingStore") is None
    stack.assert_clean()


def test_volume_moves_in_the_edit_that_removes_its_guest(stack, hypervisor):
    data = declare_volume("data", size="8MiB", format="raw")
    deploy_program(stack, {"data": data, "vm": declare_idle_domain("vm", "${data.id}")})
    write_marker(hypervisor, "vm", "written")

    set_properties(data, name="moved")
    deploy_program(stack, {"data": data})
    assert has_content(hypervisor, "moved", b"written".ljust(8 * MIB, b"\0"))
    assert hypervisor.list_objects() == {"pool": ["default"], "volume": ["default/moved"]}
    stack.assert_clean()


def test_ignored_changes_are_not_applied_by_a_move(stack, hypervisor):
    data = declare_volume("data", size="8MiB", format="qcow2")
    deploy_program(stack, {"data": data})

    data["options"] = {"ignoreChanges": ["size", "format"]}
    set_properties(data, name="moved", size="16MiB", format="raw")
    deploy_program(stack, {"data": data})
    assert get_format_and_size(hypervisor, "moved") == ("qcow2", 8 * MIB)
    stack.assert_clean()


def test_unfinished_move_accepts_other_changes_but_no_resize(stack, hypervisor):
    data = declare_volume("data", size="8MiB")
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "written")
    set_properties(data, name="moved")
    deploy_program(stack, program, "--target", format_urn("Volume", "data"), fails=True)

    set_properties(data, size="16MiB")
    assert "gets its content only" in deploy_program(stack, program, fails=True)
    set_properties(data, size="8MiB", disposable=True)
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "written"
    assert hypervisor.list_objects()["volume"] == ["default/moved"]
    stack.assert_clean()


@pytest.mark.version_dependent
def test_raw_file_stays_sparse_or_the_preview_warns(stack, hypervisor):
    volumes = {name: declare_volume(name, size="32MiB", format="raw") for name in ("a", "b")}
    disks = [{"volumeId": "${a.id}", "discard": "unmap"}, {"volumeId": "${b.id}"}]
    program = volumes | {"vm": declare_idle_domain("vm", disks=disks)}
    deploy_program(stack, program)

    for name, is_sparse in ("a", True), ("b", hypervisor.libvirt_version == "9.0"):
        set_properties(volumes[name], name=f"{name}-moved")
        assert ("allocates the whole raw file" in deploy_program(stack, program)) != is_sparse
        assert (get_allocated_bytes(hypervisor, f"{name}-moved") < MIB) == is_sparse
    stack.assert_clean()
