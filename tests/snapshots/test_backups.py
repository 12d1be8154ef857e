"""`cloneFrom` of a running guest's disk, of one with external snapshots, and across hosts."""

import os
import re
import signal
import struct
from contextlib import contextmanager, suppress

import pytest

from lab import CommandError, Process, Stack, wait_until
from lab.disk_io import declare_idle_domain, is_running, read_marker, write_marker
from lab.fault_proxy import Disconnect, FaultProxy
from lab.interruptions import (
    FAULT_KINDS,
    MODIFYING_PROCEDURES,
    create_fault_generator,
    kill_plugin,
    list_fault_points,
    run_with_fault,
    sample_faults,
)
from lab.migration import GUEST_ADDRESS, declare_guest, run_in_guest
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    deploy_program,
    get_resource_states,
    mark_secret,
    set_properties,
)
from lab.records import list_other_secrets, list_records
from lab.snapshots import deploy_idle_guest
from lab.storage import create_disk_pool
from lab.volumes import declare_volume, generate_random_bytes, get_allocated_bytes

DISK_BYTES, SECTOR_BYTES = 64 * MIB, 512
# Consecutive blocks are far apart, so a copy that is not of one instant has gaps in its numbers.
BLOCK_COUNT, BLOCK_STRIDE, FIRST_SECTOR = 4096, 1237, 2048
GET_BLOCK_JOB_INFO, START_BLOCK_COPY = 238, 345
PROCEDURES = MODIFYING_PROCEDURES | {208: "upload"}
SAMPLE_SIZE = 6


def start_scattered_writes(host, disks):
    """Makes the guest write one numbered sector after another to each of `disks`."""
    script = f"""
        echo 0 >/run/count
        for number in $(seq 0 {BLOCK_COUNT - 1}); do
            printf '%-{SECTOR_BYTES - 1}s\\n' $number >/run/block
            for disk in {" ".join(disks)}; do
                dd if=/run/block of=/dev/$disk oflag=direct conv=notrunc \\
                    seek=$(({FIRST_SECTOR} + number * {BLOCK_STRIDE} % {BLOCK_COUNT})) || break 2
            done
            echo $((number + 1)) >/run/next && mv /run/next /run/count
            [ -e /run/stop ] && break
            usleep 200000
        done </dev/null >/dev/null 2>&1 &
    """
    run_in_guest(host, script)
    wait_for_write(host)


def read_write_count(host):
    return int(run_in_guest(host, "cat /run/count"))


def wait_for_write(host):
    """Returns the count of writes after one more has succeeded."""
    previous_count = read_write_count(host)
    return wait_until("a write", lambda: (n := read_write_count(host)) > previous_count and n)


def read_content(host, outputs):
    """What a guest would read from the Volume with these `outputs`, which has no backing file."""
    path, image_format = outputs["path"], outputs["format"]
    assert "backing" not in host.run_command("qemu-img", "info", "-U", "-f", image_format, path)
    host.run_command("qemu-img", "convert", "-U", "-f", image_format, path, "/run/content")
    return host.get_path("/run/content").read_bytes()


def count_written_prefix(content, initial_content):
    """The count of writes in `content`, which must be `initial_content` after exactly those."""
    expected, count = bytearray(initial_content.ljust(len(content), b"\0")), 0
    while True:
        offset = (FIRST_SECTOR + count * BLOCK_STRIDE % BLOCK_COUNT) * SECTOR_BYTES
        block = f"{count:<{SECTOR_BYTES - 1}}\n".encode()
        if content[offset : offset + SECTOR_BYTES] != block:
            break
        expected[offset : offset + SECTOR_BYTES], count = block, count + 1
    is_prefix = content == expected
    assert is_prefix
    return count


@contextmanager
def forbid_pauses(host):
    """Fails if QEMU pauses the guest `vm` or fails one of its requests during a block copy."""
    command = ("virsh", "--connect", host.uri, "qemu-monitor-event", "vm", "--loop")
    with Process(*command) as monitor:
        yield
        monitor.send_signal(signal.SIGINT)
        events = set(re.findall(r"event (\w+) at", monitor.wait_for_output()))
    assert "JOB_STATUS_CHANGE" in events
    assert not events & {"STOP", "BLOCK_IO_ERROR"}


@contextmanager
def throttle_copies(host, bytes_per_second, count=None):
    """Yields a proxy of `host` that limits the rate of the first `count` block copies."""
    parameter = struct.pack(">II12sIQ", 1, 9, b"bandwidth", 4, bytes_per_second)

    def add_bandwidth(procedure, body):
        is_limited = count is None or proxy.calls.count(START_BLOCK_COPY) <= count
        # The call ends with an empty list of parameters, and the flags.
        return (
            body[:-8] + parameter + body[-4:]
            if procedure == START_BLOCK_COPY and is_limited
            else body
        )

    with FaultProxy(host, host.directory / "proxy") as proxy:
        proxy.rewrite_call = add_bandwidth
        yield proxy


def has_block_job(host):
    return "<mirror" in host.run_virsh("dumpxml", "vm")


def kill_during_copy(stack, host):
    with stack.start_up() as up_process:
        wait_until("the copy", lambda: has_block_job(host))
        kill_plugin(up_process)
        up_process.wait_for_output(fails=True)
    assert has_block_job(host)


def assert_no_leftovers(host, *volumes):
    """Asserts that `host` has only these volumes with their records, and at most the guest `vm`."""
    objects = host.list_objects()
    assert [name.partition("/")[2] for name in objects.get("volume", [])] == sorted(volumes)
    assert (sorted(list_records(host)), list_other_secrets(host)) == (sorted(volumes), [])
    assert objects.get("domain", ["vm"]) == ["vm"]
    assert "domain" not in objects or not has_block_job(host)


def declare_idle_guest(stack, data_bytes=MIB, **properties):
    (stack.project / "data.raw").write_bytes(generate_random_bytes(data_bytes))
    data = declare_volume("data", source="data.raw", size=f"{DISK_BYTES}B", **properties)
    return {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}


def read_markers(stack, hosts_by_name):
    """The first bytes of each of these Volumes, up to the first NUL."""
    states = get_resource_states(stack)
    return {
        name: read_content(host, states[name]["outputs"]).partition(b"\0")[0].decode()
        for name, host in hosts_by_name.items()
    }


@pytest.mark.version_dependent
@pytest.mark.no_dhcp_ping
def test_copies_of_a_writing_guest_hold_a_prefix_of_its_writes(stack, hypervisor, hypervisors):
    other_host, image = hypervisors(), generate_random_bytes(4 * MIB)
    (stack.project / "image.raw").write_bytes(image)
    create_disk_pool(hypervisor)
    size = "16MiB"
    program = {
        "base": declare_volume("base", source="image.raw"),
        "root": declare_volume("root", baseVolumeId="${base.id}", size=size),
        "data": declare_volume("data", source="image.raw", size=size),
        **declare_guest("root", "data"),
    }
    deploy_program(stack, program)
    start_scattered_writes(hypervisor, ["vda", "vdb"])
    boot_id = hypervisor.get_guest_report(GUEST_ADDRESS)["bootId"]

    # Each copy then overlaps several writes.
    with throttle_copies(hypervisor, 16 * MIB) as proxy, forbid_pauses(hypervisor):
        copies = {
            "flat": (hypervisor, {"cloneFrom": "${root.id}", "size": "17MiB"}),
            "raw": (hypervisor, {"cloneFrom": "${data.id}"}),
            "laba1": (hypervisor, {"cloneFrom": "${root.id}", "pool": "block"}),
            "far": (other_host, {"cloneFrom": f"{proxy.uri}#${{root.id}}"}),
            "far-raw": (other_host, {"cloneFrom": f"{proxy.uri}#${{data.id}}", "size": "17MiB"}),
        }
        for name, (host, inputs) in copies.items():
            uri = proxy.uri if host is hypervisor else host.uri
            program[name] = declare_volume(name, host=uri, **inputs)
        stack.write_program(program)
        first_count, output = read_write_count(hypervisor), stack.run_pulumi("up", "--yes")
        last_count = wait_for_write(hypervisor)
        assert re.search(r"up to 4\.\d MiB are copied from the running guest `vm`", output)
        assert "copying the running guest's disk: " in output
        assert hypervisor.get_guest_report(GUEST_ADDRESS)["bootId"] == boot_id
        run_in_guest(hypervisor, "touch /run/stop")

        states = get_resource_states(stack)
        for name, (host, inputs) in copies.items():
            content = read_content(host, states[name]["outputs"])
            assert first_count < count_written_prefix(content, image) <= last_count, name
            if "pool" not in inputs:
                assert len(content) == (16 + ("size" in inputs)) * MIB, name
                assert get_allocated_bytes(host, name) < 6 * MIB, name
        assert_no_leftovers(other_host, "far", "far-raw")
        assert not has_block_job(hypervisor)
        assert not [name for name in hypervisor.list_objects()["volume"] if "staging" in name]
        stack.assert_clean()


def test_copy_has_the_data_of_external_snapshots_and_restores_across_hosts(
    stack, hypervisor, hypervisors
):
    other_host, program = hypervisors(), declare_idle_guest(stack)
    deploy_program(stack, program)
    hypervisor.run_virsh("snapshot-create-as vm first --disk-only")
    write_marker(hypervisor, "vm", "running")
    program["live"] = declare_volume("live", cloneFrom="${data.id}")
    deploy_program(stack, program)

    hypervisor.run_virsh("snapshot-create-as vm second --disk-only")
    write_marker(hypervisor, "vm", "stopped")
    set_properties(program["vm"], running=False)
    source, options = f"{hypervisor.uri}#${{data.id}}", {"dependsOn": ["${vm}"]}
    program |= {
        "near": declare_volume("near", options, cloneFrom=source, format="raw"),
        "far": declare_volume("far", options, host=other_host.uri, cloneFrom=source),
        "restored": declare_volume("restored", cloneFrom=f"{other_host.uri}#${{far.id}}"),
        "second": declare_idle_domain("second", "${restored.id}"),
    }
    deploy_program(stack, program)
    markers = read_markers(stack, {"live": hypervisor, "near": hypervisor, "far": other_host})
    assert markers == {"live": "running", "near": "stopped", "far": "stopped"}
    assert (read_marker(hypervisor, "second"), is_running(hypervisor, "vm")) == ("stopped", False)
    assert_no_leftovers(other_host, "far")
    stack.assert_clean()


def test_interrupted_backup_leaves_nothing_and_never_pauses_the_guest(stack, hypervisor):
    program = declare_idle_guest(stack, 48 * MIB)
    deploy_program(stack, program)
    with throttle_copies(hypervisor, MIB, count=2) as proxy, forbid_pauses(hypervisor):
        backup = declare_volume(None, host=proxy.uri, cloneFrom="${data.id}", format="qcow2")
        stack.write_program(program | {"backup": backup})
        with stack.start_up() as up_process:
            wait_until("the copy", lambda: has_block_job(hypervisor))
            up_process.send_signal(signal.SIGINT)
            up_process.wait_for_output(fails=True)
        assert_no_leftovers(hypervisor, "data")

        kill_during_copy(stack, hypervisor)

        small_path = "/var/lib/libvirt/small"
        hypervisor.run_command("mount", "--mkdir", "-ttmpfs", "-osize=8m", "none", small_path)
        hypervisor.run_virsh(f"pool-create-as small dir --target {small_path}")
        set_properties(backup, pool="small")
        stack.write_program(program | {"backup": backup})
        output = stack.run_pulumi("up", "--yes", fails=True)
        assert "the pool `small`" in output
        assert "the block copy failed: No space left" in output
        assert_no_leftovers(hypervisor, "data")

        write_marker(hypervisor, "vm", "last")
        set_properties(backup, pool=None)
        deploy_program(stack, program | {"backup": backup})
        assert read_markers(stack, {"backup": hypervisor}) == {"backup": "last"}
        stack.assert_clean()


@pytest.mark.slow
def test_block_copy_of_a_killed_backup_blocks_no_later_change(stack, hypervisor):
    program = declare_idle_guest(stack, 48 * MIB)
    deploy_program(stack, program)
    snapshot = declare_resource("DomainSnapshot", domainId="${vm.id}", name="first")
    edits = [
        lambda: set_properties(program["data"], size="65MiB"),
        lambda: set_properties(program["data"], name="moved"),
        lambda: program.update(snapshot=snapshot),
    ]
    with throttle_copies(hypervisor, MIB) as proxy:
        backup = declare_volume("backup", host=proxy.uri, cloneFrom="${data.id}")
        for apply_edit in edits:
            stack.write_program(program | {"backup": backup})
            kill_during_copy(stack, hypervisor)
            apply_edit()
            deploy_program(stack, program)
            assert not has_block_job(hypervisor)
            names = hypervisor.list_objects()["volume"]
            assert not [name for name in names if re.search("backup|staging", name)]
    stack.assert_clean()


@pytest.mark.slow
def test_backup_stops_before_it_fills_the_file_system_of_the_guest(stack, hypervisor):
    hypervisor.run_command("mount", "-ttmpfs", "-osize=120m", "none", DEFAULT_POOL_PATH)
    program = declare_idle_guest(stack, DISK_BYTES)
    deploy_program(stack, program)
    with throttle_copies(hypervisor, 1) as proxy:
        backup = declare_volume("backup", host=proxy.uri, cloneFrom="${data.id}", format="qcow2")
        stack.write_program(program | {"backup": backup})
        with stack.start_up() as up_process:
            wait_until("the copy", lambda: has_block_job(hypervisor))
            # QEMU writes nothing after its first 16 MiB, so only the reserve can end the copy.
            wait_until("the first query", lambda: proxy.calls.count(GET_BLOCK_JOB_INFO) > 80)
            free_bytes = os.statvfs(hypervisor.get_path(DEFAULT_POOL_PATH)).f_bavail * 4096
            filler = hypervisor.get_path(f"{DEFAULT_POOL_PATH}/filler")
            filler.write_bytes(b"x" * (free_bytes - MIB))
            assert "which guests' disks may need" in up_process.wait_for_output(fails=True)
    filler.unlink()
    assert_no_leftovers(hypervisor, "data")
    stack.write_program(program)
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.no_dhcp_ping
def test_guest_that_outpaces_the_copy_is_backed_up_with_synchronous_writes(stack, hypervisor):
    program = {"data": declare_volume("data", size=f"{DISK_BYTES}B"), **declare_guest("data")}
    deploy_program(stack, program)
    # Rewrites the same bytes, which QEMU must copy again each time.
    rewrite = "dd if=/run/data of=/dev/vda bs=1M seek=$((8 + n % 48)) oflag=direct conv=notrunc"
    run_in_guest(
        hypervisor,
        f"""
        yes | head -c {MIB} >/run/data
        for n in $(seq 48); do {rewrite}; done 2>/dev/null
        for n in $(seq 9999); do {rewrite}; usleep 100000; done </dev/null >/dev/null 2>&1 &
        """,
    )
    start_scattered_writes(hypervisor, ["vda"])
    with throttle_copies(hypervisor, 2 * MIB, count=1) as proxy, forbid_pauses(hypervisor):
        program["backup"] = declare_volume("backup", host=proxy.uri, cloneFrom="${data.id}")
        first_count = read_write_count(hypervisor)
        assert "each write now waits for it" in deploy_program(stack, program)
        content = read_content(hypervisor, get_resource_states(stack)["backup"]["outputs"])
        assert count_written_prefix(content, bytes(8 * MIB) + b"y\n" * 24 * MIB) > first_count
        stack.assert_clean()


def test_preview_reports_problems_and_foreign_block_job_is_kept(stack, hypervisor, hypervisors):
    other_host, program = hypervisors(), declare_idle_guest(stack)
    deploy_program(stack, program)
    create_disk_pool(other_host, size=32 * MIB)
    source = f"{hypervisor.uri}#default/data"
    unreachable_uri = f"qemu+unix:///system?socket={hypervisor.directory}/hush-socket"
    inputs_by_message = {
        "has no volume `default/absent`": {"cloneFrom": f"{hypervisor.uri}#default/absent"},
        "changes that first: ": {"cloneFrom": mark_secret(f"{unreachable_uri}#default/hush-id")},
        "has no volume `[secret]`": {"cloneFrom": mark_secret(f"{other_host.uri}#hush-id")},
        "the volume needs 64.0 MiB": {"cloneFrom": source, "pool": "block"},
    }
    for message, inputs in inputs_by_message.items():
        copy = declare_volume("laba1", host=other_host.uri, **inputs)
        stack.write_program(program | {"copy": copy})
        output = stack.run_preview(fails="pool" in inputs)
        assert message in output
        assert "hush" not in output

    hypervisor.run_virsh("blockcopy vm vda /var/lib/libvirt/foreign --transient-job")
    program["copy"] = declare_volume("copy", host=other_host.uri, cloneFrom=source)
    command = re.search(
        r"`virsh [^`]*(blockjob [^`]+)`", deploy_program(stack, program, fails=True)
    )
    assert command
    assert has_block_job(hypervisor)
    assert_no_leftovers(other_host)
    hypervisor.run_virsh(command[1])
    stack.run_up()
    stack.assert_clean()


@pytest.mark.slow
def test_block_copy_of_another_stack_is_kept(stack, hypervisor, tmp_path):
    deploy_program(stack, declare_idle_guest(stack, 48 * MIB))
    with throttle_copies(hypervisor, MIB, count=1) as proxy:
        backup_stack = Stack(tmp_path / "backups", proxy.uri)
        backup_stack.run_pulumi("stack", "rename", "backups")
        backup_stack.write_program({"first": declare_volume("first", cloneFrom="default/data")})
        with backup_stack.start_up() as up_process:
            wait_until("the copy", lambda: has_block_job(hypervisor))
            second = {"second": declare_volume("second", cloneFrom="default/data")}
            program = declare_idle_guest(stack, 48 * MIB) | second
            assert "of another tool or stack" in deploy_program(stack, program, fails=True)
            hypervisor.run_virsh("blockjob vm vda --bandwidth 1000")
            up_process.wait_for_output()
        stack.run_up()
        assert_no_leftovers(hypervisor, "data", "first", "second")
        stack.assert_clean()


@pytest.mark.slow
def test_device_is_backed_up_sparse_and_restored_from_another_host(stack, hypervisor, hypervisors):
    other_host = hypervisors()
    device = create_disk_pool(hypervisor, size=256 * MIB)
    hypervisor.run_command("dd", "if=/dev/urandom", f"of={device}", "bs=1M", "seek=1", "count=250")
    program = declare_idle_guest(stack, pool="block")
    set_properties(program["data"], name="laba1")
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "device")
    source, backup = f"{hypervisor.uri}#${{data.id}}", f"{other_host.uri}#${{far.id}}"
    program |= {
        "near": declare_volume("near", cloneFrom=source, format="qcow2"),
        "far": declare_volume("far", host=other_host.uri, cloneFrom=source, format="qcow2"),
        "restored": declare_volume("laba2", pool="block", cloneFrom=backup, size="80MiB"),
    }
    deploy_program(stack, program)
    states = get_resource_states(stack)
    expected = read_content(hypervisor, states["data"]["outputs"])
    for name, host in {"near": hypervisor, "far": other_host, "restored": hypervisor}.items():
        content = read_content(host, states[name]["outputs"])
        is_equal = content == expected.ljust(len(content), b"\0")
        assert is_equal, name
        assert name == "restored" or get_allocated_bytes(host, name) < 3 * MIB
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
def test_encrypted_volume_is_copied_only_encrypted(image_format, stack, hypervisor, hypervisors):
    other_host, near_key, far_key = hypervisors(), "${key.id}", "${far-key.id}"
    program = {
        "key": declare_resource("Secret", value="hush"),
        "other-key": declare_resource("Secret", value="other"),
        "far-key": declare_resource("Secret", host=other_host.uri, value="hush"),
        "wrong-key": declare_resource("Secret", host=other_host.uri, value="other"),
        "data": declare_volume(
            "data", size="4MiB", format=image_format, encryption={"secretId": near_key}
        ),
        "vm": declare_idle_domain("vm", "${data.id}"),
    }
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "confidential")
    far = declare_volume("far", host=other_host.uri, cloneFrom=f"{hypervisor.uri}#${{data.id}}")
    program["far"] = far
    stack.write_program(program)
    assert "with the same passphrase" in stack.run_preview(fails=True)
    set_properties(far, encryption={"secretId": "${wrong-key.id}"})
    assert "the original's passphrase" in deploy_program(stack, program, fails=True)
    assert "volume" not in other_host.list_objects()

    set_properties(far, encryption={"secretId": far_key})
    program |= {
        "near": declare_volume(
            "near", cloneFrom="${data.id}", size="5MiB", encryption={"secretId": "${other-key.id}"}
        ),
        "restored": declare_volume(
            "restored", cloneFrom=f"{other_host.uri}#${{far.id}}", encryption={"secretId": near_key}
        ),
        "reader": declare_idle_domain("reader", "${near.id}", "${restored.id}"),
    }
    # The proxy sees each byte that is sent to the other host.
    sent_bytes = bytearray()
    with FaultProxy(other_host, other_host.directory / "proxy") as proxy:
        proxy.rewrite_call = lambda _, body: sent_bytes.extend(body) or body
        set_properties(far, host=proxy.uri)
        stack.write_program(program)
        stack.run_pulumi("up", "--yes")
        stack.assert_clean()
    assert b"LUKS" in sent_bytes
    assert b"confidential" not in sent_bytes
    markers = [read_marker(hypervisor, "reader", target) for target in ("vda", "vdb")]
    assert markers == ["confidential"] * 2
    files = [f for h in (hypervisor, other_host) for f in h.get_path(DEFAULT_POOL_PATH).iterdir()]
    assert {file.name: b"confidential" in file.read_bytes() for file in files} == dict.fromkeys(
        ["data", "near", "restored", "far"], False
    )


def has_incomplete_marker(host):
    return any("Unused" in row for row in list_other_secrets(host))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["local", "remote"])
def test_backup_converges_after_a_fault_at_any_step(route, stack, hypervisor, hypervisors):
    """Injects a seeded sample of faults by default, and all of them with FAULTS=all."""
    host = hypervisors() if route == "remote" else hypervisor
    guest_stack = Stack(stack.project.parent.with_name("guest"), hypervisor.uri)
    deploy_program(guest_stack, declare_idle_guest(guest_stack))
    with (
        FaultProxy(hypervisor, hypervisor.directory / "source") as source_proxy,
        FaultProxy(host, host.directory / "destination") as proxy,
    ):
        source = f"{source_proxy.uri}#default/data" if route == "remote" else "default/data"
        backup = declare_volume("backup", host=proxy.uri, cloneFrom=source, format="qcow2")
        deploy_program(stack, {"backup": backup})
        faults = [
            (faulty_proxy, calls, kind)
            for faulty_proxy in (source_proxy, proxy)
            for calls in list_fault_points(faulty_proxy.calls, PROCEDURES)
            for kind in (*FAULT_KINDS, "reconnected")
        ]
        sample = sample_faults(faults, create_fault_generator(), SAMPLE_SIZE)
        for index, (faulty_proxy, calls, kind) in enumerate(sample):
            stack.run_destroy()
            write_marker(hypervisor, "vm", str(index))
            if kind == "reconnected":
                # The run can connect again, and cleans up by itself.
                faulty_proxy.schedule_fault(calls, Disconnect.AFTER)
                faulty_proxy.on_fault = lambda: None
                with suppress(CommandError):
                    stack.run_up()
                assert faulty_proxy.has_injected_fault
            else:
                assert run_with_fault(stack, faulty_proxy, calls, kind)
            is_complete = "backup" in list_records(host) and not has_incomplete_marker(host)
            if kind == "killed" and is_complete:
                # The plugin was killed between the end of the copy and its response.
                assert "pulumi import" in stack.run_up(fails=True)
                host.run_virsh(f"vol-delete {DEFAULT_POOL_PATH}/backup")
            stack.run_up()
            assert read_markers(stack, {"backup": host}) == {"backup": str(index)}
            assert is_running(hypervisor, "vm")
            assert not has_block_job(hypervisor)
            volumes = {*hypervisor.list_objects()["volume"], *host.list_objects()["volume"]}
            if is_complete and kind == "disconnected" and faulty_proxy is source_proxy:
                # The backup has succeeded, and the next one deletes its staging file.
                volumes = {name for name in volumes if "staging" not in name}
            assert volumes == {"default/backup", "default/data"}

        # A journal that was not deleted after a complete backup lasts until the next one.
        stack.run_destroy()
        stack.run_up()
        assert_no_leftovers(hypervisor, "data", *["backup"] * (host is hypervisor))
        assert list_other_secrets(host) == []
        stack.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("is_disposable", [False, True])
def test_backup_keeps_its_data_when_its_original_moves(is_disposable, stack, hypervisor):
    program = deploy_idle_guest(stack, hypervisor, "raw")
    program["backup"] = declare_volume(
        None, {"dependsOn": ["${vm}"]}, cloneFrom="${data.id}", disposable=is_disposable
    )
    deploy_program(stack, program)
    write_marker(hypervisor, "vm", "new")
    set_properties(program["data"], name="moved")
    stack.write_program(program)
    assert stack.get_planned_steps()["backup"].op == "update"
    stack.run_up()
    assert read_markers(stack, {"backup": hypervisor}) == {"backup": "old"}
    stack.assert_clean()
