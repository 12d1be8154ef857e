"""Stopped guests and unattached volumes that move through the client."""

import json

import pytest

from lab import Stack
from lab.disk_io import declare_idle_domain, read_marker, read_marker_after_restart, write_marker
from lab.migration import (
    GUEST_ADDRESS,
    LINK_INTERFACE,
    BlockWriter,
    assert_host_is_empty,
    declare_guest,
    set_host,
)
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    deploy_program,
    mark_secret,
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
from stored.snapshot import FIXTURE_DIRECTORY, restore_snapshot

pytestmark = pytest.mark.no_dhcp_ping


@pytest.fixture
def unlinked_host(destination):
    """A second hypervisor, to which `hypervisor` has no route."""
    destination.run_command("ip", "link", "set", LINK_INTERFACE, "down")
    return destination


@pytest.mark.slow
def test_guest_is_shut_down_moved_and_started_without_a_route(stack, hypervisor, unlinked_host):
    (stack.project / "base.raw").write_bytes(generate_random_bytes(4 * MIB))
    pool = declare_resource("Pool", path="/var/lib/libvirt/pool")
    program = {
        "pool": pool,
        "image": declare_volume("image", pool="${pool.id}", source="base.raw"),
        "root": declare_volume("root", pool="${pool.id}", baseVolumeId="${image.id}"),
        "data": declare_volume("data", format="raw", size="4GiB"),
        **declare_guest("root", "data"),
    }
    set_host(program, hypervisor)
    deploy_program(stack, program)
    writer = BlockWriter(hypervisor, ["vda", "vdb"])
    writer.assert_no_write_is_lost(hypervisor)
    before = hypervisor.get_guest_report(GUEST_ADDRESS)

    set_host(program, unlinked_host, live=False)
    set_properties(pool, path="/var/lib/libvirt/pool/with/a/longer/path")
    assert "the guest is shut down" in deploy_program(stack, program, "--skip-preview=false")
    after = unlinked_host.get_guest_report(GUEST_ADDRESS)
    assert after["nics"] == before["nics"]
    assert [(disk["head"], disk["cleanShutdownOf"]) for disk in after["disks"]] == [
        (disk["head"], writer.boot_id) for disk in before["disks"]
    ]
    writer.assert_blocks_are_readable(unlinked_host)
    assert get_allocated_bytes(unlinked_host, "data") < 8 * MIB
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


def test_stopped_guest_keeps_its_nvram_and_is_converted_on_the_way(
    stack, hypervisor, unlinked_host
):
    device = create_disk_pool(unlinked_host)
    unlinked_host.run_command("qemu-io", "-fraw", "-c", "write -P 255 17408 64M", device)
    program = {
        "first": declare_volume("first", size="8MiB"),
        "second": declare_volume("second", size="8MiB", format="raw"),
        "vm": declare_idle_domain("vm", "${first.id}", "${second.id}", firmware="efi"),
    }
    set_host(program, hypervisor)
    deploy_program(stack, program)
    for target in "vda", "vdb":
        write_marker(hypervisor, "vm", target, target)
    nvram_path = hypervisor.get_xml("domain", "vm", inactive=False).findtext("os/nvram")
    set_properties(program["vm"], running=False)
    deploy_program(stack, program)
    variables = hypervisor.get_path(nvram_path).read_bytes()[:-6] + b"marker"
    hypervisor.get_path(nvram_path).write_bytes(variables)

    set_host(program, unlinked_host)
    set_properties(program["first"], pool="block", name="laba1")
    set_properties(program["second"], format="qcow2")
    deploy_program(stack, program)
    assert unlinked_host.run_virsh("domstate", "vm") == "shut off"
    is_same_nvram = unlinked_host.get_path(nvram_path).read_bytes() == variables
    assert is_same_nvram
    assert unlinked_host.get_path("/dev/laba1").read_bytes().rstrip(b"\0") == b"vda"
    assert get_format_and_size(unlinked_host, "second") == ("qcow2", 8 * MIB)
    assert_host_is_empty(hypervisor)
    stack.assert_clean()
    assert read_marker_after_restart(unlinked_host, "vm") == "vda"
    assert read_marker(unlinked_host, "vm", "vdb") == "vdb"


@pytest.mark.slow
@pytest.mark.parametrize("is_live", [False, True])
def test_encrypted_volume_moves_with_its_secret(stack, hypervisor, destination, is_live):
    program = {
        "key": declare_resource("Secret", value=mark_secret("passphrase")),
        "data": declare_volume("data", size="8MiB", encryption={"secretId": "${key.id}"}),
        "vm": declare_idle_domain("vm", "${data.id}"),
    }
    set_host(program, hypervisor)
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "confidential")
    if not is_live:
        set_properties(program["vm"], running=False)
        deploy_program(stack, program)

    set_host(program, destination)
    deploy_program(stack, program)
    assert b"confidential" not in destination.get_path(f"{DEFAULT_POOL_PATH}/data").read_bytes()
    assert_host_is_empty(hypervisor)
    stack.assert_clean()
    assert read_marker_after_restart(destination, "vm") == "confidential"


def test_old_volume_that_is_written_after_its_copy_is_not_deleted(stack, hypervisor, unlinked_host):
    content = generate_random_bytes(3 * MIB + 512)
    (stack.project / "data.raw").write_bytes(content)
    program = {"data": declare_volume("data", source="data.raw")}
    set_host(program, hypervisor)
    deploy_program(stack, program)
    (stack.project / "data.raw").unlink()

    # The failure of another resource keeps the engine from deleting the old volume.
    failing = declare_volume("failing", {"dependsOn": ["${data}"]}, pool="none", size="1MiB")
    set_host(program, unlinked_host)
    deploy_program(stack, program | {"failing": failing}, fails=True)
    assert has_content(unlinked_host, "data", content)
    with hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").open("r+b") as file:
        file.write(b"newer")
    assert "has been written since it was copied" in deploy_program(stack, program, fails=True)

    hypervisor.run_virsh("vol-delete", "data", "default")
    stack.run_up()
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


def test_old_volume_is_deleted_if_both_hosts_have_one_name(stack, hypervisor, destination):
    destination.run_command("hostname", hypervisor.run_virsh("hostname"))
    program = {"data": declare_volume("data", size="1MiB")}
    for host in hypervisor, destination:
        set_host(program, host)
        deploy_program(stack, program)
    assert destination.list_objects()["volume"] == ["default/data"]
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


@pytest.mark.slow
def test_stack_of_the_first_release_migrates(hypervisor, destination, tmp_path):
    """It has every resource type, a running and a stopped guest, and no volume records."""
    fixture = json.loads((FIXTURE_DIRECTORY / "1.0.0-settled.json").read_text())
    stack = Stack(tmp_path / "stack", hypervisor.uri, is_tuned=False)
    restore_snapshot(fixture, stack, hypervisor)
    hypervisor.wait_for_address("web")
    write_marker(hypervisor, "web", "written")
    expected_objects = hypervisor.list_objects()

    set_host(fixture["program"], destination, live=False)
    deploy_program(stack, fixture["program"], "--skip-preview=false")
    assert destination.list_objects() == expected_objects
    assert read_marker(destination, "web") == "written"
    assert_host_is_empty(hypervisor)
    stack.assert_clean()
