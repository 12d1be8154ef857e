"""The data-loss guards under `--refresh`, `--replace`, pending restarts and repeated updates."""

import re
import shlex

import pytest

from lab.disk_io import (
    create_overlay,
    create_raw_image,
    declare_idle_domain,
    get_disk_capacity,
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
    declare_stopped_domain,
    define_domain,
    deploy_program,
    format_file_disk_xml,
    format_urn,
    get_resource_states,
    run_suggested_import,
    set_properties,
)
from lab.volumes import declare_volume, get_format_and_size, has_content

COPY_PATH = "/var/lib/libvirt/copy"


def declare_domain_with_volume(resource_name):
    return {
        resource_name: declare_volume(None, size="1MiB"),
        "vm": declare_stopped_domain(name="vm", disks=[{"volumeId": f"${{{resource_name}.id}}"}]),
    }


def deploy_pivoted_domain(stack, hypervisor):
    """Deploys a domain without a `name`, which then writes "new" to a block copy of `root`."""
    program = {
        "root": declare_volume("root", size="1MiB"),
        "vm": declare_idle_domain(None, "${root.id}"),
    }
    deploy_program(stack, program)
    name = get_resource_states(stack)["vm"]["outputs"]["name"]
    hypervisor.run_virsh(
        "blockcopy", name, "vda", COPY_PATH, "--transient-job", "--wait", "--pivot"
    )
    write_marker(hypervisor, name, "new")
    return program, name


def test_pivoted_volume_is_not_used_by_a_replacement_clone_or_overlay(stack, hypervisor):
    program, name = deploy_pivoted_domain(stack, hypervisor)
    assert "is outdated" in stack.run_preview("--replace", format_urn("Domain", "vm"), fails=True)
    assert COPY_PATH in stack.run_up("--replace", format_urn("Domain", "vm"), fails=True)
    for source_input in "cloneFrom", "baseVolumeId":
        derived = {"derived": declare_volume("derived", **{source_input: "${root.id}"})}
        assert "is outdated" in deploy_program(stack, program | derived, fails=True)
    assert read_marker(hypervisor, name) == "new"

    set_properties(program["vm"], disks=[{"file": COPY_PATH, "format": "qcow2"}], title="accepted")
    deploy_program(stack, program, "--refresh")
    deploy_program(stack, program | derived)
    assert read_marker_after_restart(hypervisor, name) == "new"
    stack.assert_clean()


def test_pivoted_volume_is_not_attached_again_after_its_domain_is_deleted(stack, hypervisor):
    deploy_pivoted_domain(stack, hypervisor)
    stack.run_destroy("--target", format_urn("Domain", "vm"))
    assert f"its guest wrote to `{COPY_PATH}`" in stack.run_up(fails=True)
    hypervisor.run_command("mv", COPY_PATH, f"{DEFAULT_POOL_PATH}/root")
    stack.run_up()
    assert read_marker(hypervisor, get_resource_states(stack)["vm"]["outputs"]["name"]) == "new"
    stack.assert_clean()


def test_pending_restart_exempts_only_the_disks_that_the_program_removed(stack, hypervisor):
    program = {name: declare_volume(name, size="1MiB") for name in ("root", "data")}
    disks = [{"volumeId": "${root.id}"}, {"volumeId": "${data.id}", "bus": "sata"}]
    program["vm"] = declare_idle_domain("vm", disks=disks, restartPolicy="defer")
    deploy_program(stack, program)
    set_properties(program["vm"], disks=disks[:1])
    deploy_program(stack, program)
    path = create_raw_image(hypervisor, COPY_PATH, "manual")
    hypervisor.run_virsh("attach-disk", "vm", path, "vdx", "--live")

    set_properties(program["vm"], running=False)
    assert f"only the running guest has `{path}`" in deploy_program(stack, program, fails=True)
    assert read_marker(hypervisor, "vm", "vdx") == "manual"
    manual_disk = {"target": "vdx", "file": path, "format": "raw"}
    set_properties(program["vm"], disks=[disks[0], manual_disk])
    deploy_program(stack, program)
    assert not is_running(hypervisor, "vm")
    stack.assert_clean()
    assert read_marker_after_restart(hypervisor, "vm", "vdx") == "manual"


def test_linked_clone_is_not_classified_as_external_snapshot(stack, hypervisor):
    program = {"base": declare_volume("base", size="1MiB", format="raw")}
    deploy_program(stack, program)
    overlay = create_overlay(hypervisor, COPY_PATH, f"{DEFAULT_POOL_PATH}/base")
    program["vm"] = declare_idle_domain("vm", disks=[{"file": overlay, "format": "qcow2"}])
    deploy_program(stack, program)
    set_properties(program["base"], size="2MiB")
    deploy_program(stack, program | {"clone": declare_volume("clone", cloneFrom="${base.id}")})
    assert (get_format_and_size(hypervisor, "clone"), get_disk_capacity(hypervisor, "vm")) == (
        ("raw", 2 * MIB),
        MIB,
    )
    stack.assert_clean()


def test_one_volume_is_hot_plugged_into_only_one_of_two_guests(stack, hypervisor):
    guests = {name: declare_idle_domain(name) for name in ("one", "two")}
    program = {"data": declare_volume("data", size="1MiB")} | guests
    deploy_program(stack, program)
    for guest in guests.values():
        set_properties(guest, disks=[{"volumeId": "${data.id}"}])
    assert "is attached to" in deploy_program(stack, program, "--continue-on-error", fails=True)
    (rejected_name,) = (name for name in guests if not hypervisor.run_virsh("domblklist", name))
    set_properties(guests[rejected_name], disks=None)
    deploy_program(stack, program)
    stack.assert_clean()


@pytest.mark.parametrize("change", ["passphrase", "arch"])
def test_update_that_would_lose_tpm_state_is_rejected(stack, hypervisor, change):
    backend = "<backend type='emulator' version='2.0'><encryption secret='${key.id}'/></backend>"
    tpm = f"<domain><devices><tpm model='tpm-tis'>{backend}</tpm></devices></domain>"
    program = {
        "key": declare_resource("Secret", value="first"),
        "vm": declare_stopped_domain(name="vm", extraXml=tpm),
    }
    deploy_program(stack, program)
    uuid = hypervisor.run_virsh("domuuid", "vm")
    if change == "passphrase":
        set_properties(program["key"], value="second")
    else:
        set_properties(program["vm"], arch="i686")
    assert "TPM state" in deploy_program(stack, program, fails=True)
    assert hypervisor.run_virsh("domuuid", "vm") == uuid

    set_properties(program["key"], value="first")
    program["vm"]["options"] = {"deleteBeforeReplace": True}
    deploy_program(stack, program, "--replace", format_urn("Domain", "vm"))
    stack.assert_clean()


def test_import_under_a_new_name_does_not_delete_the_volume(stack, hypervisor):
    deploy_program(stack, {"first": declare_volume("data", size="1MiB")})
    error_output = deploy_program(
        stack, {"second": declare_volume("data", size="1MiB")}, fails=True
    )
    assert f"belongs to `{format_urn('Volume', 'first')}`" in error_output
    assert "`aliases`" in error_output
    run_suggested_import(stack, error_output)
    assert "was not deleted, since" in stack.run_up()
    assert (get_resource_states(stack).keys(), get_format_and_size(hypervisor, "data")) == (
        {"second"},
        ("qcow2", MIB),
    )
    stack.assert_clean()
    stack.run_destroy()
    assert (hypervisor.list_objects(), hypervisor.run_virsh("secret-list")) == (
        {"pool": ["default"]},
        "",
    )


def test_state_substitutes_for_missing_attachment_metadata_until_next_update(stack, hypervisor):
    program = {
        "root": declare_volume("root", size="1MiB"),
        "vm": declare_idle_domain("vm", "${root.id}"),
    }
    deploy_program(stack, program)
    hypervisor.run_virsh("metadata vm urn:pulumi-resource-libvirt:disks --remove --config")
    hypervisor.run_virsh(
        "blockcopy", "vm", "vda", COPY_PATH, "--transient-job", "--wait", "--pivot"
    )
    clone = {"clone": declare_volume("clone", {"dependsOn": ["${vm}"]}, cloneFrom="${root.id}")}
    assert "is outdated" in deploy_program(stack, program | clone, fails=True)

    set_properties(program["vm"], title="updated")
    deploy_program(stack, program)
    # With `--target`, the provider does not receive the Domain's state.
    flags = ("--target", format_urn("Volume", "clone"))
    assert "is outdated" in deploy_program(stack, program | clone, *flags, fails=True)
    set_properties(program["vm"], disks=[{"file": COPY_PATH, "format": "qcow2"}])
    deploy_program(stack, program, "--refresh")
    stack.assert_clean()


def test_moved_disk_keeps_its_source_when_made_read_only(stack, hypervisor):
    program = {name: declare_volume(name, size="1MiB") for name in ("copied", "snapshotted")}
    disks = [{"volumeId": "${copied.id}"}, {"volumeId": "${snapshotted.id}"}]
    program["vm"] = declare_idle_domain("vm", disks=disks)
    deploy_program(stack, program)
    hypervisor.run_virsh(
        "blockcopy", "vm", "vda", COPY_PATH, "--transient-job", "--wait", "--pivot"
    )
    hypervisor.run_virsh(
        "snapshot-create-as vm --disk-only --no-metadata --diskspec vda,snapshot=no"
    )
    for target in "vda", "vdb":
        write_marker(hypervisor, "vm", "new", target)
    hypervisor.run_virsh("destroy", "vm")

    set_properties(program["vm"], disks=[disk | {"readOnly": True} for disk in disks])
    assert "outside Pulumi" in deploy_program(stack, program, fails=True)
    disks[0] = {"file": COPY_PATH, "format": "qcow2"}
    set_properties(program["vm"], disks=[disk | {"readOnly": True} for disk in disks])
    deploy_program(stack, program, "--refresh")
    stack.run_up("--refresh")
    assert [read_marker(hypervisor, "vm", target) for target in ("vda", "vdb")] == ["new", "new"]
    stack.assert_clean()


def test_new_disk_does_not_reuse_target_of_manually_detached_disk(stack, hypervisor):
    program = {name: declare_volume(name, size="1MiB") for name in "abc"}
    disks = [{"volumeId": f"${{{name}.id}}"} for name in "abc"]
    program["vm"] = declare_stopped_domain(name="vm", disks=disks[:2])
    deploy_program(stack, program)
    hypervisor.run_virsh("detach-disk vm vdb --config")
    set_properties(program["vm"], disks=disks)
    deploy_program(stack, program)
    stack.run_up("--refresh")
    expected = {
        "vda": f"{DEFAULT_POOL_PATH}/a",
        "vdb": f"{DEFAULT_POOL_PATH}/b",
        "vdc": f"{DEFAULT_POOL_PATH}/c",
    }
    assert get_disk_sources(hypervisor, "vm") == expected
    stack.assert_clean()


def test_raw_volume_with_guest_written_luks_header_is_resized(stack, hypervisor):
    program = {"data": declare_volume("data", size="8MiB", format="raw")}
    deploy_program(stack, program)
    with hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").open("r+b") as file:
        file.write(b"LUKS\xba\xbe\x00\x01")
    hypervisor.run_virsh("pool-refresh", "default")
    assert hypervisor.get_xml("volume", "default/data").find("target/encryption") is not None
    set_properties(program["data"], size="16MiB")
    deploy_program(stack, program)
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").stat().st_size == 16 * MIB
    stack.assert_clean()


@pytest.mark.parametrize("option", ["backing_fmt=raw,backing_file", "data_file_raw=on,data_file"])
def test_qcow2_volume_that_a_guest_wrote_as_raw_exposes_no_host_file(stack, hypervisor, option):
    program = {"data": declare_volume("data", size="1MiB")}
    deploy_program(stack, program)
    path, host_file = f"{DEFAULT_POOL_PATH}/data", "/run/host-file"
    define_domain(hypervisor, "other", format_file_disk_xml(path))
    create_raw_image(hypervisor, host_file)
    hypervisor.run_command("qemu-img", "create", "-fqcow2", f"-o{option}={host_file}", path, "1M")
    create_raw_image(hypervisor, host_file, "confidential")

    program["first"] = declare_volume("first", cloneFrom="${data.id}")
    deploy_program(stack, program)
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/first").read_bytes().startswith(b"QFI")
    assert b"confidential" not in hypervisor.get_path(f"{DEFAULT_POOL_PATH}/first").read_bytes()
    guest = {
        "vm": declare_stopped_domain(
            name="vm", disks=[{"volumeId": "${data.id}", "format": "qcow2"}]
        )
    }
    assert "as a writable raw disk" in deploy_program(stack, program | guest, fails=True)
    hypervisor.run_virsh("undefine", "other")
    for consumer in guest, {"second": declare_volume("second", cloneFrom="${data.id}")}:
        assert "refers to another file" in deploy_program(stack, program | consumer, fails=True)
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


def test_suggested_blockcommit_does_not_modify_shared_backing_file(stack, hypervisor):
    program = {
        "base": declare_volume("base", size="1MiB", format="raw"),
        "root": declare_volume("root", baseVolumeId="${base.id}"),
        "vm": declare_idle_domain("vm", "${root.id}"),
    }
    deploy_program(stack, program)
    hypervisor.run_virsh("snapshot-create-as vm --disk-only --no-metadata")
    write_marker(hypervisor, "vm", "new")
    overlay = {"overlay": declare_volume("overlay", baseVolumeId="${root.id}")}
    command = re.search(
        r"`virsh [^`]*(blockcommit [^`]+)`", deploy_program(stack, program | overlay, fails=True)
    )
    assert command
    hypervisor.run_virsh(*shlex.split(command[1]))
    assert read_marker(hypervisor, "vm") == "new"
    assert has_content(hypervisor, "base", bytes(MIB))
    stack.write_program(program)
    stack.assert_clean()


def test_volume_is_kept_if_state_lacks_its_identity(stack, hypervisor):
    program = declare_domain_with_volume("data")
    deploy_program(stack, program)
    export = stack.run_pulumi("stack", "export").replace('"__identity"', '"__dropped"')
    (stack.project / "export.json").write_text(export)
    stack.run_pulumi("stack", "import", "--file", "export.json")
    stack.assert_clean()
    set_properties(program["data"], size="2MiB")
    command = re.search(
        r"`virsh [^`]*(secret-undefine [^`]+)`", deploy_program(stack, program, fails=True)
    )
    assert command
    hypervisor.run_virsh(command[1])
    stack.run_up()
    stack.assert_clean()
