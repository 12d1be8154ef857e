"""Seeds and resizes in a block pool. tests/stock repeats them on LVM."""

import re

import pytest

from lab.disk_io import declare_idle_domain, get_disk_capacity, is_running
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    define_domain,
    deploy_program,
    get_resource_states,
    import_resources,
    set_properties,
)
from lab.stack import Stack, parse_diagnostics
from lab.storage import create_disk_pool
from lab.volumes import declare_volume

NOT_ZEROED_WARNING = "has started since the extension, so the range"
STALE_DATA_ERROR = "the added range contains data"
EXPOSED_BYTES_KEY = "__exposedBytes"


def write_last_sector(hypervisor):
    """Writes 0x01 to the last guest-visible sector of `vm`'s disk and returns its content."""
    offset = get_disk_capacity(hypervisor, "vm") - 512
    command = (
        f'qemu-io -d /machine/peripheral/virtio-disk0/virtio-backend "write -fP 1 {offset} 512"'
    )
    hypervisor.run_virsh("qemu-monitor-command", "vm", "--hmp", command)
    return b"\1" * 512


def build_user_data(length):
    return "#cloud-config\n" + "#" * length + "\n"


def assert_seed_is_zero_padded(hypervisor):
    content = hypervisor.get_path("/dev/laba1").read_bytes()
    # The primary volume descriptor stores the image length in 2048-byte sectors.
    image_length = 2048 * int.from_bytes(content[32848:32852], "little")
    assert 0 < len(content.rstrip(b"\0")) <= image_length < len(content)


@pytest.mark.slow
def test_cloud_init_disk_in_a_partition_is_zero_padded_editable_and_importable(
    stack, hypervisor, tmp_path
):
    device = create_disk_pool(hypervisor)
    hypervisor.run_command("qemu-io", "-fraw", "-c", "write -P 255 17408 64M", device)
    seed = declare_resource(
        "CloudInitDisk", name="laba1", pool="block", userData=build_user_data(3000)
    )
    program = {
        "net": declare_isolated_network(),
        "seed": seed,
        "vm": declare_booting_domain(cloudInitDiskId="${seed.id}"),
    }
    set_properties(program["vm"], name="vm")
    deploy_program(stack, program)
    report = hypervisor.get_guest_report(hypervisor.wait_for_address("vm"))
    assert report["cidata"]["meta-data"] == 'instance-id: "laba1"\n'
    assert_seed_is_zero_padded(hypervisor)

    for length in 200_000, 1:
        set_properties(seed, userData=build_user_data(length))
        deploy_program(stack, program)
        user_data = hypervisor.run_command("isoinfo", "-J", "-x", "/user-data", "-i", "/dev/laba1")
        assert user_data == build_user_data(length)
        assert_seed_is_zero_padded(hypervisor)
    stack.assert_clean()

    other_stack = Stack(tmp_path / "other", hypervisor.uri)
    import_resources(other_stack, "CloudInitDisk", {"seed": "block/laba1"})
    state = other_stack.export_state("--show-secrets")["resources"][-1]
    assert "#cloud-config" in str(state["outputs"]["userData"])
    other_stack.assert_clean()

    set_properties(seed, userData=build_user_data(4 * MIB))
    stack.write_program(program)
    assert "change `name` to get a new volume" in stack.run_preview(fails=True)
    set_properties(seed, name="laba2")
    deploy_program(stack, program)
    assert hypervisor.list_objects()["volume"] == ["block/laba2"]
    stack.assert_clean()


def declare_partition_over_stale_data(hypervisor):
    device = create_disk_pool(hypervisor)
    hypervisor.run_command("qemu-io", "-fraw", "-c", "write -P 255 17408 96M", device)
    return device, declare_volume("laba1", pool="block", size="8MiB")


def test_running_guest_reads_zeros_in_manually_extended_partition(stack, hypervisor):
    device, data = declare_partition_over_stale_data(hypervisor)
    program = {
        "net": declare_isolated_network(),
        "data": data,
        "vm": declare_booting_domain(name="vm", disks=[{"volumeId": "${data.id}"}]),
    }
    deploy_program(stack, program)
    address = hypervisor.wait_for_address("vm")
    boot_id = hypervisor.get_guest_report(address)["bootId"]
    expected = bytearray()

    def assert_guest_disk_matches_partition():
        capacity = int(hypervisor.run_command("blockdev", "--getsize64", "/dev/laba1"))
        report = hypervisor.get_guest_report(address)
        assert (report["bootId"], report["disks"][0]["sizeBytes"]) == (boot_id, capacity)
        is_expected = hypervisor.get_path("/dev/laba1").read_bytes() == expected.ljust(
            capacity, b"\0"
        )
        assert is_expected
        # The next extension must preserve this sector.
        expected[:] = expected.ljust(capacity - 512, b"\0") + write_last_sector(hypervisor)

    assert_guest_disk_matches_partition()
    set_properties(data, size="32MiB")
    stack.write_program(program)
    assert "resize it with `parted`" in stack.run_preview(fails=True)
    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "40MiB")
    assert NOT_ZEROED_WARNING not in stack.run_up()
    assert_guest_disk_matches_partition()

    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "80MiB")
    hypervisor.run_virsh("pool-refresh", "block")
    assert "once `size` is raised" in stack.run_refresh()
    assert EXPOSED_BYTES_KEY in stack.run_pulumi("stack", "export")
    set_properties(data, size="64MiB")
    deploy_program(stack, program)
    assert_guest_disk_matches_partition()

    # libvirt's cached capacity predates this extension, and the new `size` is within it.
    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "90MiB")
    set_properties(data, size="72MiB")
    deploy_program(stack, program)
    assert_guest_disk_matches_partition()
    stack.assert_clean()


def test_guest_writable_range_is_never_zeroed(stack, hypervisor):
    device, data = declare_partition_over_stale_data(hypervisor)
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}", running=False)}
    deploy_program(stack, program)
    set_properties(data, size="32MiB")
    stack.write_program(program)
    zero_command = re.search(r"`(blkdiscard [^`]+)`", stack.run_preview(fails=True))[1]
    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "40MiB")
    hypervisor.run_command(*zero_command.split())

    hypervisor.run_virsh("start", "vm")
    last_sector = write_last_sector(hypervisor)
    hypervisor.run_virsh("destroy", "vm")
    assert STALE_DATA_ERROR in stack.run_up(fails=True)
    hypervisor.run_virsh("start", "vm")
    set_properties(program["vm"], running=True)
    assert NOT_ZEROED_WARNING in deploy_program(stack, program)
    assert hypervisor.get_path("/dev/laba1").read_bytes().lstrip(b"\0") == last_sector
    stack.assert_clean()


@pytest.mark.parametrize("is_shared", [False, True])
def test_unzeroable_stale_data_is_not_exposed_to_guest(stack, hypervisor, is_shared):
    device, data = declare_partition_over_stale_data(hypervisor)
    disks = [{"volumeId": "${data.id}", "shareable": is_shared}]
    vm = declare_idle_domain("vm", disks=disks, running=is_shared)
    program = {"data": data, "vm": vm}
    deploy_program(stack, program)
    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "40MiB")
    hypervisor.run_virsh("pool-refresh", "block")
    set_properties(data, size="32MiB")
    set_properties(vm, running=True)
    for flags in [], ["--refresh"]:
        error_output = deploy_program(stack, program, *flags, fails=True)
        assert STALE_DATA_ERROR in error_output
    assert (
        get_disk_capacity(hypervisor, "vm") < 32 * MIB
        if is_shared
        else not is_running(hypervisor, "vm")
    )

    hypervisor.run_command(*re.search(r"`(blkdiscard [^`]+)`", error_output)[1].split())
    assert NOT_ZEROED_WARNING not in stack.run_up()
    content = hypervisor.get_path("/dev/laba1").read_bytes()
    assert content.count(0) == len(content) == get_disk_capacity(hypervisor, "vm")
    assert EXPOSED_BYTES_KEY not in stack.run_pulumi("stack", "export")
    stack.assert_clean()


def test_extended_device_with_stale_data_is_not_started_attached_or_copied(
    stack, hypervisor, tmp_path
):
    device, data = declare_partition_over_stale_data(hypervisor)
    vm = declare_idle_domain("vm", "${data.id}")
    program = {"data": data, "vm": vm}
    deploy_program(stack, program)
    last_sector = write_last_sector(hypervisor)
    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "40MiB")

    set_properties(vm, memory="96MiB")
    assert "was left running" in deploy_program(stack, program, fails=True)
    set_properties(vm, running=False)
    deploy_program(stack, program)
    set_properties(vm, running=True)
    error_output = deploy_program(stack, program, fails=True)
    assert STALE_DATA_ERROR in error_output
    assert not is_running(hypervisor, "vm")

    # Another stack has only the volume's record.
    other_stack = Stack(tmp_path / "other", hypervisor.uri)
    readers = {
        "reader": declare_idle_domain(
            "reader", disks=[{"blockDevice": "/dev/laba1", "readOnly": True}]
        ),
        "clone": declare_volume("clone", cloneFrom="/dev/laba1"),
    }
    output = deploy_program(other_stack, readers, "--continue-on-error", fails=True)
    assert [name for name, text in parse_diagnostics(output) if STALE_DATA_ERROR not in text] == []
    assert get_resource_states(other_stack) == {}

    hypervisor.run_command(*re.search(r"`(blkdiscard [^`]+)`", error_output)[1].split())
    stack.run_up()
    assert hypervisor.get_path("/dev/laba1").read_bytes().strip(b"\0") == last_sector
    # What the guest writes to the added range is not mistaken for stale data.
    write_last_sector(hypervisor)
    for running in False, True:
        set_properties(vm, running=running)
        deploy_program(stack, program)
    stack.run_refresh()
    stack.assert_clean()


def test_range_backing_external_snapshot_is_zeroed(stack, hypervisor):
    device, data = declare_partition_over_stale_data(hypervisor)
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}
    deploy_program(stack, program)
    last_sector = write_last_sector(hypervisor)
    disk_option = f"--diskspec=vda,file={DEFAULT_POOL_PATH}/layer"
    hypervisor.run_virsh("snapshot-create-as", "vm", "--disk-only", disk_option)
    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "40MiB")
    set_properties(data, size="32MiB")
    deploy_program(stack, program)
    assert get_disk_capacity(hypervisor, "vm") == 32 * MIB
    assert hypervisor.get_path("/dev/laba1").read_bytes().strip(b"\0") == last_sector
    stack.assert_clean()


def test_range_backing_snapshot_is_not_zeroed_if_another_domain_uses_device(stack, hypervisor):
    device, data = declare_partition_over_stale_data(hypervisor)
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}
    deploy_program(stack, program)
    hypervisor.run_virsh(
        "snapshot-create-as", "vm", "--disk-only", f"--diskspec=vda,file={DEFAULT_POOL_PATH}/top"
    )
    hypervisor.run_command("parted", "--script", device, "resizepart", "1", "40MiB")
    disk = "<disk type='block'><source dev='/dev/laba1'/><target dev='vda'/></disk>"
    define_domain(hypervisor, "other", disk)
    expected = hypervisor.get_path("/dev/laba1").read_bytes()
    set_properties(data, size="32MiB")
    assert STALE_DATA_ERROR in deploy_program(stack, program, fails=True)
    is_unchanged = hypervisor.get_path("/dev/laba1").read_bytes() == expected
    assert is_unchanged
    set_properties(data, size="8MiB")
    deploy_program(stack, program)
    stack.assert_clean()
