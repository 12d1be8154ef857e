"""Moves that are interrupted under a writing guest, and then finished or reverted.

The sweep injects a seeded sample of faults by default, and all of them with FAULTS=all.
"""

import re
import signal
from contextlib import ExitStack, contextmanager
from itertools import product

import pytest

from lab import wait_until
from lab.disk_io import (
    declare_idle_domain,
    get_disk_sources,
    read_marker_after_restart,
    write_marker,
)
from lab.fault_proxy import FaultProxy
from lab.interruptions import (
    FAULT_KINDS,
    MODIFYING_PROCEDURES,
    create_fault_generator,
    kill_plugin,
    list_fault_points,
    restart_daemon,
    run_with_fault,
    sample_faults,
)
from lab.migration import (
    GUEST_ADDRESS,
    LINK_INTERFACE,
    BlockWriter,
    assert_host_is_empty,
    declare_guest,
    get_received_bytes,
    set_host,
)
from lab.networks import get_reserved_ips
from lab.programs import DEFAULT_POOL_PATH, MIB, deploy_program, set_properties
from lab.records import list_records
from lab.volumes import declare_volume, generate_random_bytes

# A copy domain's start and end modify nothing that a move depends on.
PROCEDURES = {n: name for n, name in MODIFYING_PROCEDURES.items() if n not in (10, 12)}
SAMPLE_SIZE = 8
TIMEOUT_SECONDS = 20


def declare_program(stack, disk_bytes=8 * MIB):
    (stack.project / "data.raw").write_bytes(generate_random_bytes(disk_bytes))
    return {"data": declare_volume("data", source="data.raw"), **declare_guest("data")}


def assert_guest_is_only_on(host, other_host, writer):
    writer.assert_no_write_is_lost(host)
    [network] = host.list_objects()["network"]
    assert get_reserved_ips(host, network) == {GUEST_ADDRESS}
    assert "domain" not in other_host.list_objects()


def cut_link(source, destination):
    """Restores it after the timeout, since QEMU cannot cancel a copy on a stalled connection."""

    def has_timed_out():
        elapsed = re.search(r"Time elapsed: +(\d+)", source.run_virsh("domjobinfo", "vm"))
        return not elapsed or int(elapsed[1]) > (TIMEOUT_SECONDS + 2) * 1000

    destination.run_command("ip", "link", "set", LINK_INTERFACE, "down")
    wait_until("the migration's timeout", has_timed_out)
    destination.run_command("ip", "link", "set", LINK_INTERFACE, "up")


INTERRUPTIONS = {
    "Ctrl-C": lambda up_process, _, __: up_process.send_signal(signal.SIGINT),
    "killed plugin": lambda up_process, _, __: kill_plugin(up_process),
    "source daemon": lambda _, source, __: restart_daemon(source),
    "destination daemon": lambda _, __, destination: restart_daemon(destination),
    "cut link": lambda _, source, destination: cut_link(source, destination),
}


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["Ctrl-C", "killed plugin"], marks=pytest.mark.no_dhcp_ping),
        pytest.param(["source daemon", "destination daemon"], marks=pytest.mark.slow),
        pytest.param(["cut link"], marks=pytest.mark.slow),
    ],
    ids=", ".join,
)
def test_interrupted_migration_is_reverted_or_finished(names, stack, hypervisor, destination):
    program = declare_program(stack)
    set_host(program, hypervisor)
    deploy_program(stack, program)
    writer = BlockWriter(hypervisor)

    for name in names:
        set_host(program, destination, bandwidth="2MiB", timeout=f"{TIMEOUT_SECONDS}s")
        stack.write_program(program)
        threshold = get_received_bytes(destination) + MIB
        with stack.start_up() as up_process:
            wait_until("the copy", lambda bytes=threshold: get_received_bytes(destination) > bytes)
            INTERRUPTIONS[name](up_process, hypervisor, destination)
            up_process.wait_for_output(fails=True)
        writer.assert_no_write_is_lost(hypervisor)
        if name != names[-1]:
            set_host(program, hypervisor)
            deploy_program(stack, program)
            assert_guest_is_only_on(hypervisor, destination, writer)
            assert_host_is_empty(destination)

    set_host(program, destination)
    deploy_program(stack, program, "--refresh")
    assert_guest_is_only_on(destination, hypervisor, writer)
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


@pytest.mark.slow
@pytest.mark.no_dhcp_ping
def test_destination_that_fills_up_loses_no_write(stack, hypervisor, destination):
    destination.run_command("mount", "-t", "tmpfs", "-o", "size=80m", "none", DEFAULT_POOL_PATH)
    # QEMU sends the first 16 MiB at once, whatever the bandwidth.
    program = declare_program(stack, 64 * MIB)
    set_host(program, hypervisor)
    deploy_program(stack, program)
    writer = BlockWriter(hypervisor)

    set_host(program, destination, bandwidth="4MiB", timeout="60s")
    stack.write_program(program)
    with stack.start_up() as up_process:
        wait_until("the copy", lambda: get_received_bytes(destination) > MIB)
        fill_command = ("dd", "if=/dev/zero", f"of={DEFAULT_POOL_PATH}/filler", "bs=64k")
        destination.run_command(*fill_command, fails=True)
        output = up_process.wait_for_output(fails=True)
    assert "the guest stays on" in output
    assert "No space left" in output
    writer.assert_no_write_is_lost(hypervisor)

    destination.get_path(f"{DEFAULT_POOL_PATH}/filler").unlink()
    set_host(program, destination)
    deploy_program(stack, program)
    assert_guest_is_only_on(destination, hypervisor, writer)
    assert_host_is_empty(hypervisor)
    stack.assert_clean()


def select_faults(calls_by_role):
    """Each fault as the index of its proxy, the calls that trigger it, its kind and its sequel."""
    points = [
        (role, trigger_calls)
        for role, calls in enumerate(calls_by_role)
        for trigger_calls in list_fault_points(calls, PROCEDURES)
    ]
    generator = create_fault_generator()
    # The sequel is whether the edit is reverted before the move is finished.
    variants = list(product(FAULT_KINDS, [False, True]))
    faults = [(*point, *generator.choice(variants)) for point in points]
    return sample_faults(faults, generator, SAMPLE_SIZE)


@contextmanager
def proxy_hosts(hosts):
    """Yields a fault proxy for each of `hosts`."""
    with ExitStack() as stack:
        yield {
            host: stack.enter_context(FaultProxy(host, host.directory / "proxy")) for host in hosts
        }


@pytest.fixture
def proxy(stack, hypervisor):
    """A fault proxy for `hypervisor`, which is the default host of `stack`."""
    with proxy_hosts([hypervisor]) as proxies:
        stack.set_config("libvirt:uri", proxies[hypervisor].uri)
        yield proxies[hypervisor]


@pytest.mark.slow
def test_migration_converges_after_a_fault_at_any_step(stack, hypervisor, destination):
    hosts, program = [hypervisor, destination], declare_program(stack)
    with proxy_hosts(hosts) as proxies:

        def write_program_for(host):
            set_host(program, host, proxies[host].uri)
            stack.write_program(program)

        write_program_for(hypervisor)
        stack.run_up()
        writer = BlockWriter(hypervisor)
        proxies[hypervisor].calls.clear()
        write_program_for(destination)
        stack.run_up()
        hosts.reverse()

        faults, injected_count = select_faults([proxy.calls for proxy in proxies.values()]), 0
        for role, calls, kind, is_reverted in faults:
            write_program_for(hosts[1])
            injected_count += run_with_fault(stack, proxies[hosts[role]], calls, kind)
            running = [host for host in hosts if host.run_virsh("list", "--state-running")]
            assert len(running) <= 1
            if is_reverted:
                write_program_for(hosts[0])
                stack.run_up("--skip-preview=false")
                assert_guest_is_only_on(*hosts, writer)
                write_program_for(hosts[1])
            stack.run_up("--refresh")
            hosts.reverse()
            assert_guest_is_only_on(*hosts, writer)
            assert_host_is_empty(hosts[1])
        assert injected_count > len(faults) / 2
        stack.assert_clean()


@pytest.mark.slow
def test_storage_move_converges_after_a_fault_at_any_step(stack, hypervisor, proxy):
    names, program = ["data", "moved"], declare_program(stack)

    def write_program_for(name):
        set_properties(program["data"], name=name)
        stack.write_program(program)

    def assert_guest_writes_to(name):
        writer.assert_no_write_is_lost(hypervisor)
        assert get_disk_sources(hypervisor, "vm") == {"vda": f"{DEFAULT_POOL_PATH}/{name}"}

    deploy_program(stack, program)
    writer = BlockWriter(hypervisor)
    proxy.calls.clear()
    write_program_for(names[1])
    stack.run_up()
    names.reverse()

    faults, injected_count = select_faults([proxy.calls]), 0
    for _, calls, kind, is_reverted in faults:
        write_program_for(names[1])
        injected_count += run_with_fault(stack, proxy, calls, kind)
        if is_reverted:
            write_program_for(names[0])
            stack.run_up("--skip-preview=false")
            assert_guest_writes_to(names[0])
            write_program_for(names[1])
        stack.run_up("--refresh")
        names.reverse()
        assert_guest_writes_to(names[0])
        assert hypervisor.list_objects()["volume"] == [f"default/{names[0]}"]
    assert injected_count > len(faults) / 2
    stack.assert_clean()


def run_until_procedure(stack, proxy, name, count=1):
    procedure = {name: number for number, name in MODIFYING_PROCEDURES.items()}[name]
    assert run_with_fault(stack, proxy, [procedure] * count, "killed")


def test_copy_under_an_earlier_generated_name_is_deleted(stack, hypervisor, proxy):
    data = declare_volume(None, size="8MiB", format="qcow2")
    deploy_program(stack, {"data": data})
    set_properties(data, format="raw")
    stack.write_program({"data": data})
    run_until_procedure(stack, proxy, "start block copy")
    assert len(hypervisor.list_objects()["volume"]) == 2
    stack.run_up()
    assert len(hypervisor.list_objects()["volume"]) == 1
    stack.assert_clean()


def test_interrupted_delete_of_the_old_volume_is_finished_after_a_refresh(stack, hypervisor, proxy):
    data = declare_volume("data", size="1MiB")
    deploy_program(stack, {"data": data})
    set_properties(data, name="moved")
    stack.write_program({"data": data})
    run_until_procedure(stack, proxy, "delete volume")
    stack.run_up("--refresh")
    assert list(list_records(hypervisor)) == ["moved"]
    stack.assert_clean()


def test_refresh_keeps_a_guest_whose_run_was_killed_at_its_last_call(
    stack, hypervisor, destination
):
    """That call deletes the record that names the guest's destination."""
    program = {"vm": declare_idle_domain("vm")}
    with FaultProxy(hypervisor, hypervisor.directory / "proxy") as proxy:
        set_host(program, hypervisor, proxy.uri)
        deploy_program(stack, program)
        set_host(program, destination)
        stack.write_program(program)
        run_until_procedure(stack, proxy, "undefine secret")

        set_host(program, hypervisor, proxy.uri)
        deploy_program(stack, program, "--refresh")
        assert hypervisor.run_virsh("domstate", "vm") == "running"
        assert_host_is_empty(destination)
        stack.assert_clean()


def test_revert_is_refused_if_the_deleted_guest_may_have_written_the_copy(stack, hypervisor, proxy):
    data = declare_volume("data", size="8MiB")
    program = {"data": data, "vm": declare_idle_domain("vm", "${data.id}")}
    deploy_program(stack, program)
    set_properties(data, name="moved")
    stack.write_program(program)
    run_until_procedure(stack, proxy, "end block job")
    wait_until("the pivot", lambda: "moved" in hypervisor.run_virsh("domblklist", "vm"))
    write_marker(hypervisor, "vm", "after")
    hypervisor.run_virsh("destroy vm; undefine vm")

    assert "its guest has not moved" in deploy_program(stack, {"data": data}, fails=True)
    set_properties(data, name="data")
    assert "has the last writes" in deploy_program(stack, {"data": data}, fails=True)
    assert hypervisor.list_objects()["volume"] == ["default/data", "default/moved"]


@pytest.mark.slow
def test_offline_migration_converges_after_a_fault_at_any_step(stack, hypervisor, destination):
    hosts = [hypervisor, destination]
    vm = declare_idle_domain("vm", "${data.id}", running=False)
    program = {"data": declare_volume("data", size="8MiB"), "vm": vm}
    with proxy_hosts(hosts) as proxies:

        def write_program_for(host):
            set_host(program, host, proxies[host].uri)
            stack.write_program(program)

        def replace_marker(host, marker):
            """Returns the previous marker."""
            previous = read_marker_after_restart(host, "vm")
            write_marker(host, "vm", marker)
            host.run_virsh("destroy", "vm")
            return previous

        write_program_for(hypervisor)
        stack.run_up()
        replace_marker(hypervisor, "0")
        proxies[hypervisor].calls.clear()
        write_program_for(destination)
        stack.run_up()

        faults, injected_count = select_faults([proxies[host].calls for host in hosts]), 0
        hosts.reverse()
        for index, (role, calls, kind, is_reverted) in enumerate(faults):
            write_program_for(hosts[1])
            injected_count += run_with_fault(stack, proxies[hosts[role]], calls, kind)
            if not is_reverted:
                hosts.reverse()
            write_program_for(hosts[0])
            stack.run_up("--refresh", "--skip-preview=false")
            assert replace_marker(hosts[0], str(index + 1)) == str(index)
            assert "domain" not in hosts[1].list_objects()
        assert injected_count > len(faults) / 2
        stack.assert_clean()
