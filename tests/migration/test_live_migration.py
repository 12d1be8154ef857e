"""Running guests that move to another host."""

import re
import shutil

import pytest

from lab import Stack
from lab.disk_io import (
    create_raw_image,
    declare_idle_domain,
    is_running,
    read_marker,
    read_marker_after_restart,
    write_marker,
)
from lab.migration import (
    GUEST_ADDRESS,
    POOL_PATH,
    BlockWriter,
    assert_host_is_empty,
    declare_guest,
    get_link_address,
    get_received_bytes,
    link_hypervisors,
    run_in_guest,
    set_host,
)
from lab.networks import get_reserved_ips
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.storage import create_disk_pool, serve_iscsi
from lab.transports import CertificateAuthority
from lab.volumes import declare_volume, generate_random_bytes, get_allocated_bytes

pytestmark = pytest.mark.no_dhcp_ping


def write_image(stack, name="base.raw", length=4 * MIB, seed=0):
    (stack.project / name).write_bytes(generate_random_bytes(length, seed))
    return name


def declare_whole_machine(stack):
    return {
        "pool": declare_resource("Pool", path=POOL_PATH),
        "image": declare_volume(None, pool="${pool.id}", source=write_image(stack)),
        "root": declare_volume(None, pool="${pool.id}", baseVolumeId="${image.id}", size="16MiB"),
        "data": declare_volume("data", format="raw", size="64MiB"),
        "seed": declare_resource("CloudInitDisk", pool="${pool.id}", userData="#cloud-config\n"),
        **declare_guest("root", "data", cloudInitDiskId="${seed.id}", autostart=True),
    }


@pytest.mark.version_dependent
def test_one_variable_moves_the_whole_machine_over_tls(stack, hypervisor, destination, tmp_path):
    program = declare_whole_machine(stack)
    set_host(program, hypervisor)
    deploy_program(stack, program)
    writer = BlockWriter(hypervisor, ["vda", "vdb"])
    report, uuid = hypervisor.get_guest_report(GUEST_ADDRESS), hypervisor.run_virsh("domuuid", "vm")

    set_host(program, destination, transport=None)
    stack.write_program(program)
    assert "encrypted by default" in stack.run_preview(fails=True)
    authority = CertificateAuthority(tmp_path / "authority")
    for host in hypervisor, destination:
        authority.enable_qemu_tls(host, get_link_address(host))
    output = stack.run_up("--skip-preview=false")
    assert re.search(r"host: needs a migration \(live over TLS, with 128.0 MiB of memory", output)
    assert "needs a restart" not in output
    assert re.search(r"downtime of at most \d+ ms", output)

    writer.assert_no_write_is_lost(destination)
    migrated_report = destination.get_guest_report(GUEST_ADDRESS)
    assert [migrated_report[key] for key in ("nics", "disks", "cidata")] == [
        report[key] for key in ("nics", "disks", "cidata")
    ]
    assert destination.run_virsh("list", "--autostart", "--uuid") == uuid
    assert get_reserved_ips(destination, destination.list_objects()["network"][0]) == {
        GUEST_ADDRESS
    }
    assert get_allocated_bytes(destination, "data") < 8 * MIB
    assert "allocates the whole raw file" not in output
    assert get_resource_states(stack)["vm"]["outputs"]["ipAddress"] == GUEST_ADDRESS
    assert "pulumi-migration" not in destination.run_virsh("dumpxml", "vm", "--inactive")
    assert_host_is_empty(hypervisor)

    # The destination has no lease until the guest renews it, and ARP entries expire.
    destination.run_command("ip", "neighbour", "flush", "all")
    program["vm"]["properties"]["networkInterfaces"][0]["hostname"] = "renamed"
    set_properties(program["vm"], ipTimeout="0s")
    deploy_program(stack, program)
    assert get_resource_states(stack)["vm"]["outputs"]["ipAddress"] == GUEST_ADDRESS
    stack.assert_clean()
    stack.run_destroy()
    assert_host_is_empty(destination)


def test_only_the_overlay_is_sent_to_a_host_with_the_same_base(stack, hypervisor, destination):
    base_bytes = 96 * MIB
    images = {"a": (hypervisor, 0), "b": (destination, 0), "other": (destination, 1)}
    fixed = {
        name: declare_volume(
            name, host=host.uri, source=write_image(stack, f"{seed}.raw", base_bytes, seed)
        )
        for name, (host, seed) in images.items()
    }
    root = declare_volume("root", baseVolumeId="${a.id}")
    moving = {"root": root, "vm": declare_idle_domain("vm", "${root.id}")}
    set_host(moving, hypervisor)
    deploy_program(stack, fixed | moving)
    write_marker(hypervisor, "vm", "written")

    set_host(moving, destination)
    set_properties(root, baseVolumeId="${other.id}")
    assert "differs from the overlay's backing file" in deploy_program(
        stack, fixed | moving, fails=True
    )
    assert is_running(hypervisor, "vm")

    set_properties(root, baseVolumeId="${b.id}")
    deploy_program(stack, fixed | moving)
    assert read_marker(destination, "vm") == "written"
    assert get_received_bytes(destination) < base_bytes / 4
    overlay = destination.get_xml("volume", "default/root")
    assert overlay.findtext("backingStore/path") == f"{DEFAULT_POOL_PATH}/b"
    assert hypervisor.list_objects() == {"pool": ["default"], "volume": ["default/a"]}
    stack.assert_clean()


def test_read_only_disk_is_converted_in_a_migration(stack, hypervisor, destination):
    (stack.project / "data.raw").write_bytes(b"content".ljust(MIB, b"\0"))
    data = declare_volume("data", source="data.raw")
    disk = {"volumeId": "${data.id}", "readOnly": True}
    program = {"data": data, "vm": declare_idle_domain("vm", disks=[disk])}
    set_host(program, hypervisor)
    deploy_program(stack, program)

    set_host(program, destination)
    set_properties(data, format="qcow2")
    deploy_program(stack, program)
    assert read_marker(destination, "vm") == "content"
    stack.assert_clean()
    assert read_marker_after_restart(destination, "vm") == "content"


def test_preview_refuses_a_migration_that_would_fail(stack, hypervisor, destination):
    hypervisor.define_object("network", "<network><name>lan</name></network>")
    hypervisor.run_virsh("net-start", "lan")
    vm = declare_idle_domain("vm", "${data.id}", networkInterfaces=[{"networkName": "lan"}])
    program = {"data": declare_volume("data", size="8MiB"), "vm": vm}
    set_host(program, hypervisor)
    deploy_program(stack, program)

    def assert_refused(reason):
        stack.write_program(program)
        assert reason in stack.run_preview(fails=True)

    set_host({"data": program["data"]}, destination)
    assert_refused("give the Domain the same `host`")
    set_host(program, hypervisor)
    set_host({"vm": vm}, destination)
    assert_refused("give its resource the same `host`")
    destination.run_virsh("vol-create-as", "default", "data", "8M")
    assert_refused("neither storage that")
    set_host(program, destination)
    assert_refused("has another volume named `data`")
    destination.run_virsh("vol-delete", "data", "default")
    assert_refused("the network `lan` is not active")
    destination.define_object("network", "<network><name>lan</name></network>")
    destination.run_virsh("net-start", "lan")
    hypervisor.run_virsh("snapshot-create-as", "vm", "before")
    assert_refused("the snapshot `vm/before` cannot follow")
    hypervisor.run_virsh("snapshot-delete", "vm", "before")
    destination.run_command("mount", "-t", "tmpfs", "-o", "size=64k", "none", DEFAULT_POOL_PATH)
    assert_refused("free up space there")
    destination.run_command("umount", DEFAULT_POOL_PATH)
    destination.get_path("/run/meminfo").write_text(
        "MemTotal: 99999 kB\nMemFree: 999 kB\nBuffers: 0 kB\nCached: 0 kB\n"
    )
    destination.run_command("mount", "--bind", "/run/meminfo", "/proc/meminfo")
    assert_refused("free up memory there")
    destination.run_command("umount", "/proc/meminfo")

    assert hypervisor.list_objects()["domain"] == ["vm"]
    stack.run_up()
    assert is_running(destination, "vm")
    stack.assert_clean()


def test_shared_storage_is_neither_copied_nor_deleted(stack, hypervisors):
    hosts = source, destination = [hypervisors(libvirt_version="11.3") for _ in range(2)]
    link_hypervisors(source, destination)
    shared_directory = source.directory / "shared"
    shared_directory.mkdir()
    for host in hosts:
        host.run_command("mount", "--bind", shared_directory, DEFAULT_POOL_PATH)
        host.stop_daemon()
        with host.get_path("/etc/libvirt/qemu.conf").open("a") as settings:
            settings.write(f'shared_filesystems = ["{DEFAULT_POOL_PATH}"]\n')
        host.start_daemon()
    program = {
        "image": declare_volume("image", source=write_image(stack)),
        "root": declare_volume("root", baseVolumeId="${image.id}"),
        "seed": declare_resource("CloudInitDisk", userData="#cloud-config\n"),
        **declare_guest("root", cloudInitDiskId="${seed.id}"),
    }
    set_host(program, source)
    deploy_program(stack, program)
    writer, inode = BlockWriter(source), (shared_directory / "root").stat().st_ino

    for host, previous_host in hosts[::-1], hosts:
        set_host(program, host)
        assert "the storage is shared" in deploy_program(stack, program)
        writer.assert_no_write_is_lost(host)
        assert (shared_directory / "root").stat().st_ino == inode
        assert previous_host.run_virsh("secret-list") == ""
    # Without its guest, the volume changes hosts at once.
    del program["vm"]
    set_host(program, destination)
    deploy_program(stack, program)
    assert (shared_directory / "root").stat().st_ino == inode
    stack.assert_clean()
    stack.run_destroy()
    assert list(shared_directory.iterdir()) == []


@pytest.mark.parametrize("flags", [["--undefinesource"], []])
def test_guest_that_was_migrated_by_hand_is_adopted(stack, hypervisor, destination, flags):
    for host in hypervisor, destination:
        dhcp = (
            "<ip address='10.17.0.1' prefix='24'><dhcp><range start='10.17.0.2' end='10.17.0.9'/>"
        )
        host.define_object("network", f"<network><name>lan</name>{dhcp}</dhcp></ip></network>")
        host.run_virsh("net-start", "lan")
    interface = {"networkName": "lan", "addresses": [GUEST_ADDRESS]}
    program = {
        "data": declare_volume("data", size="8MiB"),
        "seed": declare_resource("CloudInitDisk", name="seed", userData="#cloud-config\n"),
        "vm": declare_idle_domain(
            "vm", "${data.id}", networkInterfaces=[interface], cloudInitDiskId="${seed.id}"
        ),
    }
    set_host(program, hypervisor)
    deploy_program(stack, program)
    shutil.copy(*(host.get_path(f"{DEFAULT_POOL_PATH}/seed") for host in (hypervisor, destination)))
    route = ("vm", destination.uri, f"tcp://{get_link_address(destination)}")
    hypervisor.run_virsh("migrate", "--live", "--persistent", "--copy-storage-all", *flags, *route)
    write_marker(destination, "vm", "after")
    runtime_id = destination.run_virsh("domid", "vm")

    set_host(program, destination)
    assert "the content is there already" in deploy_program(stack, program, "--skip-preview=false")
    assert (read_marker(destination, "vm"), destination.run_virsh("domid", "vm")) == (
        "after",
        runtime_id,
    )
    assert [get_reserved_ips(host, "lan") for host in (hypervisor, destination)] == [
        set(),
        {GUEST_ADDRESS},
    ]
    assert hypervisor.list_objects() == {"pool": ["default"], "network": ["lan"]}
    stack.assert_clean()


@pytest.mark.slow
def test_nvram_and_tpm_state_follow_the_guest(stack, hypervisor, destination):
    program = {"vm": declare_idle_domain("vm", firmware="efi", tpm={}, memory="128MiB")}
    set_host(program, hypervisor)
    deploy_program(stack, program)
    hypervisor.run_virsh("suspend", "vm")
    nvram_path = hypervisor.get_xml("domain", "vm", inactive=False).findtext("os/nvram")
    variables = hypervisor.get_path(nvram_path).read_bytes()

    set_host(program, destination, live=False)
    assert "only a live migration carries the TPM" in deploy_program(stack, program, fails=True)
    set_host(program, destination)
    deploy_program(stack, program)
    assert destination.run_virsh("domstate", "vm") == "paused"
    is_same_nvram = destination.get_path(nvram_path).read_bytes() == variables
    assert is_same_nvram
    assert list(destination.get_path("/var/lib/libvirt/swtpm").rglob("tpm2-00.permall"))
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


@pytest.mark.slow
def test_guest_that_dirties_memory_too_fast_stays_on_the_source(stack, hypervisor, destination):
    program = {"data": declare_volume("data", size="8MiB"), **declare_guest("data")}
    set_host(program, hypervisor)
    deploy_program(stack, program)
    writer = BlockWriter(hypervisor)
    dirty_memory = "dd if=/dev/urandom of=/run/noise bs=1M count=16 conv=notrunc"
    run_in_guest(hypervisor, f"while [ ! -e /run/stop ]; do {dirty_memory}; done >/dev/null 2>&1 &")

    set_host(program, destination, bandwidth="2MiB", timeout="8s")
    output = deploy_program(stack, program, fails=True)
    assert "did not finish within 8s" in output
    assert re.search(r"migrating: .* of .*/s, .* left", output)
    assert "domain" not in destination.list_objects()
    writer.assert_no_write_is_lost(hypervisor)

    set_host(program, destination, maxDowntime="1s")
    deploy_program(stack, program)
    run_in_guest(destination, "touch /run/stop")
    writer.assert_no_write_is_lost(destination)
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


@pytest.mark.slow
def test_ten_guests_are_drained_two_at_a_time(stack, hypervisor, destination):
    names = [f"vm{number}" for number in range(10)]
    program = {"image": declare_volume("image", source=write_image(stack))}
    for name in names:
        program[f"{name}-root"] = declare_volume(name, baseVolumeId="${image.id}")
        program[name] = declare_idle_domain(name, f"${{{name}-root.id}}")
    set_host(program, hypervisor)
    deploy_program(stack, program)
    for name in names:
        write_marker(hypervisor, name, name)

    set_host(program, destination)
    stack.write_program(program)
    up_process, incoming_counts = stack.start_up("--parallel=32"), set()
    while up_process.is_running():
        # A guest is paused on the destination for as long as it is migrating.
        incoming_counts.add(len(destination.run_virsh("list", "--state-paused", "--name").split()))
    up_process.wait_for_output()
    assert max(incoming_counts) == 2
    assert [read_marker(destination, name) for name in names] == names
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


@pytest.mark.slow
def test_guest_migrates_from_libvirt_9_to_11_but_not_with_a_newer_machine(hypervisors, tmp_path):
    old, new = (hypervisors(libvirt_version=version) for version in ("9.0", "11.3"))
    link_hypervisors(old, new)
    stack = Stack(tmp_path / "stack", None)
    program = declare_whole_machine(stack)
    set_host(program, old)
    newer = {"newer": declare_idle_domain("newer")}
    set_host(newer, new)
    deploy_program(stack, program | newer)
    writer = BlockWriter(old, ["vda", "vdb"])

    set_host(program, new)
    deploy_program(stack, program | newer)
    writer.assert_no_write_is_lost(new)
    assert get_allocated_bytes(new, "data") < 8 * MIB
    assert_host_is_empty(old)
    stack.assert_clean()

    set_host(newer, old)
    stack.write_program(program | newer)
    assert "lacks the machine type `pc-q35-10.0`" in stack.run_preview(fails=True)


def test_device_on_the_destination_keeps_none_of_its_old_data(stack, hypervisor, destination):
    device = create_disk_pool(destination)
    destination.run_command("qemu-io", "-fraw", "-c", "write -P 255 17408 64M", device)
    data = declare_volume("data", size="8MiB")
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}
    set_host(program, hypervisor)
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "written")

    set_host(program, destination)
    set_properties(data, pool="block", name="laba1")
    deploy_program(stack, program)
    assert destination.get_path("/dev/laba1").read_bytes().rstrip(b"\0") == b"written"
    assert_host_is_empty(hypervisor)
    stack.assert_clean()
    assert read_marker_after_restart(destination, "vm") == "written"


@pytest.mark.slow
def test_preview_refuses_an_incompatible_cpu_and_a_host_device(hypervisors, tmp_path):
    old, new = (hypervisors(libvirt_version=version) for version in ("9.0", "11.3"))
    link_hypervisors(old, new)
    stack = Stack(tmp_path / "stack", None)
    # Only the newer QEMU emulates this feature.
    cpu = {"model": "qemu64", "features": [{"name": "sha-ni", "policy": "require"}]}
    guests = {
        "lacks features": declare_idle_domain("cpu", machine="pc-q35-7.2", cpu=cpu),
        "a device of its present host": declare_idle_domain(
            "device", running=False, hostDevices=[{"pci": "0000:03:00.0"}]
        ),
    }
    program = {guest["properties"]["name"]: guest for guest in guests.values()}
    set_host(program, new)
    deploy_program(stack, program)
    for reason, guest in guests.items():
        set_host({"guest": guest}, old)
        stack.write_program(program)
        assert reason in stack.run_preview(fails=True)
        set_host(program, new)
    stack.write_program(program)
    stack.assert_clean()


def test_iscsi_lun_is_neither_copied_nor_deleted(stack, hypervisor, destination):
    target, portal = "iqn.2026-01.lab:shared", get_link_address(hypervisor)
    serve_iscsi(hypervisor, target, create_raw_image(hypervisor, "/run/lun"), address=portal)
    source = {"hosts": [{"name": portal}], "devices": [target], "initiator": f"{target}-client"}
    program = {
        "san": declare_resource("Pool", name="san", type="iscsi-direct", source=source),
        "vm": declare_idle_domain("vm", "${san.name}/unit:0:0:1"),
    }
    set_host(program, hypervisor)
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "before")

    set_host(program, destination)
    deploy_program(stack, program, "--skip-preview=false")
    assert read_marker(destination, "vm") == "before"
    write_marker(destination, "vm", "after")
    assert hypervisor.get_path("/run/lun").read_bytes().startswith(b"after\0")
    assert_host_is_empty(hypervisor)
    stack.assert_clean()
