"""Load tests with multiple hosts and concurrent stacks: no failures, lost updates or leaks."""

import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from lab import Stack, wait_until
from lab.networks import get_network_entries, get_reserved_ips
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.project import require_artifact
from lab.records import list_other_secrets

INITIAL_OBJECTS = {"pool": ["default"]}
PARALLEL = 32
THREADS_PER_CALL = 16
"""The maximum number of concurrent libvirt requests per provider call."""
CONNECTIONS_PER_HOST = 2
"""At most one for calls, and one for transfers."""


class ResourceUsage(NamedTuple):
    descriptors: int
    connections: int
    """The number of Unix sockets, which connect to the lab's hypervisors."""
    threads: int


def get_resource_usage(pid):
    proc_directory, links = Path(f"/proc/{pid}"), []
    for descriptor in (proc_directory / "fd").iterdir():
        try:
            links.append(str(descriptor.readlink()))
        except FileNotFoundError:
            continue
    unix_sockets = {
        f"socket:[{row.split()[6]}]"
        for row in (proc_directory / "net/unix").read_text().splitlines()
    }
    return ResourceUsage(
        len(links),
        len(unix_sockets.intersection(links)),
        len(list((proc_directory / "task").iterdir())),
    )


@contextmanager
def start_monitored_plugin(stack):
    """Starts one plugin process for all commands of `stack`, so that leaks accumulate.

    Yields its PID and a list to which a `ResourceUsage` sample is appended every 0.1 s.
    """
    binary, samples = require_artifact("build/bin/pulumi-resource-libvirt", "build"), []
    stop_event = threading.Event()
    with subprocess.Popen([binary], stdout=subprocess.PIPE, text=True, env=stack.env) as plugin:

        def sample_usage():
            while not stop_event.wait(0.1):
                samples.append(get_resource_usage(plugin.pid))

        sampler_thread = threading.Thread(target=sample_usage)
        try:
            stack.env["PULUMI_DEBUG_PROVIDERS"] = f"libvirt:{int(plugin.stdout.readline())}"
            sampler_thread.start()
            yield plugin.pid, samples
        finally:
            stop_event.set()
            if sampler_thread.is_alive():
                sampler_thread.join()
            plugin.terminate()


def declare_machines(prefix, count, network, pool, subnet, **host):
    """Declares five resources for each of `count` machines. `subnet` is the first three octets."""
    program = {}
    for n in range(count):
        name = f"{prefix}-{n}"
        mac = "52:54:00:aa:{:02x}:{:02x}".format(int(subnet.rpartition(".")[2]), n)
        program |= {
            f"{name}-disk": declare_resource(
                "Volume", name=name, size="1MiB", format="raw", **pool, **host
            ),
            f"{name}-seed": declare_resource("CloudInitDisk", name=f"{name}.iso", **pool, **host),
            f"{name}-lease": declare_resource(
                "DhcpReservation", mac=mac, ip=f"{subnet}.{100 + n}", **network, **host
            ),
            f"{name}-record": declare_resource(
                "DnsRecord", ip=f"{subnet}.{10 + n}", hostnames=[name], **network, **host
            ),
            name: declare_stopped_domain(
                name=name,
                disks=[{"volumeId": f"${{{name}-disk.id}}"}],
                cloudInitDiskId=f"${{{name}-seed.id}}",
                networkInterfaces=[network | {"addresses": [f"{subnet}.{10 + n}"]}],
                **host,
            ),
        }
    return program


def assert_machines_exist(hypervisor, network, pool, machine_groups):
    """`machine_groups` maps each name prefix to its machine count and subnet."""
    machines = [
        (f"{prefix}-{n}", subnet, n)
        for prefix, (count, subnet) in machine_groups.items()
        for n in range(count)
    ]
    objects, names = hypervisor.list_objects(), sorted(name for name, _, _ in machines)
    assert objects.get("domain", []) == names
    assert set(objects.get("volume", [])) == {
        f"{pool}/{n}{suffix}" for n in names for suffix in ("", ".iso")
    }
    assert get_reserved_ips(hypervisor, network) == {
        f"{subnet}.{offset + n}" for _, subnet, n in machines for offset in (10, 100)
    }
    records = sorted(
        record["ip"] for record in get_network_entries(hypervisor, network, "dns/host")
    )
    assert records == sorted(f"{subnet}.{10 + n}" for _, subnet, n in machines)


def declare_host_resources(name, uri, machine_count):
    """Declares a pool, a network, three secrets and `machine_count` machines on the host `uri`."""
    host, subnets = {"host": uri}, ["10.17.0.0/16"]
    network, pool = {"networkId": f"${{{name}-net.id}}"}, {"pool": f"${{{name}-pool.id}}"}
    return {
        f"{name}-pool": declare_resource(
            "Pool", name="pool", path=f"{DEFAULT_POOL_PATH}-{name}", **host
        ),
        f"{name}-net": declare_resource(
            "Network", name="net", mode="isolated", addresses=subnets, **host
        ),
        **{f"{name}-secret{n}": declare_resource("Secret", value="hush", **host) for n in range(3)},
        **declare_machines(name, machine_count, network, pool, "10.17.1", **host),
    }


@pytest.fixture
def hosts(hypervisors):
    started = {name: hypervisors() for name in "abcde"}
    yield started
    # pytest prints this output after a failure.
    for name, host in started.items():
        log = "pgrep --list-name libvirtd; tail -n 5 /var/log/libvirt/libvirtd.log"
        print(name, host.uri, host.run_command("sh", "-c", log))


@pytest.mark.slow
def test_thousand_resources_on_five_hosts_leak_nothing(hosts, tmp_path):
    stack = Stack(tmp_path / "stack", None)
    # Otherwise Pulumi writes the whole state after each resource, which dominates the run time.
    stack.env["PULUMI_SKIP_CHECKPOINTS"] = "true"
    parallel = f"--parallel={PARALLEL}"

    def build_program(machine_count):
        host_programs = (
            declare_host_resources(name, host.uri, machine_count) for name, host in hosts.items()
        )
        return {
            name: resource
            for host_program in host_programs
            for name, resource in host_program.items()
        }

    with start_monitored_plugin(stack) as (plugin_pid, samples):
        initial = get_resource_usage(plugin_pid)
        deploy_program(stack, build_program(1), parallel)
        warmed_up = get_resource_usage(plugin_pid)
        assert warmed_up.connections >= initial.connections + len(hosts)

        deploy_program(stack, build_program(39), parallel)
        assert len(get_resource_states(stack)) == 1000
        for name, host in hosts.items():
            assert_machines_exist(host, "net", "pool", {name: (39, "10.17.1")})
        stack.run_refresh("--expect-no-changes", parallel)
        stack.run_preview("--expect-no-changes", parallel)
        stack.run_destroy(parallel)
        for host in hosts.values():
            assert (host.list_objects(), host.run_virsh("secret-list")) == (INITIAL_OBJECTS, "")

        peak = ResourceUsage(*map(max, zip(*samples, strict=True)))
        print(f"initial: {initial}, after 50 resources: {warmed_up}, peak: {peak}")
        assert peak.connections <= initial.connections + CONNECTIONS_PER_HOST * len(hosts)
        assert peak.descriptors <= warmed_up.descriptors + PARALLEL
        assert peak.threads <= initial.threads + THREADS_PER_CALL * PARALLEL

        # A run starts with no connection, and a leaked libvirt object would keep one open.
        stack.write_program(
            {"later": declare_resource("Secret", value="hush", host=hosts["a"].uri)}
        )
        stack.run_preview()

        # libvirt's event loop remains: one thread and its wakeup descriptor.
        # So does the descriptor whose locks publish the declared volumes.
        expected_idle = ResourceUsage(
            initial.descriptors + 2, initial.connections, initial.threads + 1
        )
        try:
            wait_until(
                f"the plugin's usage to return to {expected_idle}",
                lambda: get_resource_usage(plugin_pid) == expected_idle,
                timeout=30,
            )
        finally:
            print(f"idle: {get_resource_usage(plugin_pid)}")


def run_concurrently(stacks, *command):
    with ExitStack() as exit_stack:
        for process in [
            exit_stack.enter_context(stack.start_command(*command)) for stack in stacks
        ]:
            process.wait_for_output()


UP_COMMAND = ("up", "--yes", "--skip-preview", f"--parallel={PARALLEL}")
DESTROY_COMMAND = ("destroy", *UP_COMMAND[1:])


@pytest.mark.slow
def test_two_stacks_share_pool_and_network_concurrently(stack, hypervisor, tmp_path):
    shared_network = declare_resource(
        "Network", name="net", mode="isolated", addresses=["10.17.0.0/16"]
    )
    deploy_program(stack, {"net": shared_network})
    stacks = {name: Stack(tmp_path / name, hypervisor.uri) for name in "ab"}

    def deploy_machines(**machine_groups):
        for name, current_stack in stacks.items():
            count, subnet = machine_groups[name]
            current_stack.write_program(
                declare_machines(name, count, {"networkName": "net"}, {}, subnet)
            )
        run_concurrently(stacks.values(), *UP_COMMAND)
        assert_machines_exist(hypervisor, "net", "default", machine_groups)

    deploy_machines(a=(12, "10.17.1"), b=(6, "10.17.2"))
    # One stack scales down and changes its subnet while the other scales up.
    deploy_machines(a=(6, "10.17.3"), b=(12, "10.17.2"))
    for current_stack in (*stacks.values(), stack):
        current_stack.assert_clean()
    run_concurrently(stacks.values(), *DESTROY_COMMAND)
    assert_machines_exist(hypervisor, "net", "default", {})


@pytest.mark.slow
def test_stacks_sharing_secret_preserve_each_others_volume_records(stack, hypervisor, tmp_path):
    """The stacks import copies of one encrypted volume, because each create takes seconds."""
    encrypted_volume = declare_resource(
        "Volume", name="safe", size="1MiB", encryption={"secretId": "${key.id}"}
    )
    program = {"key": declare_resource("Secret", value="hush"), "safe": encrypted_volume}
    deploy_program(stack, program)
    encryption = {"secretId": get_resource_states(stack)["key"]["id"]}
    stacks = {name: Stack(tmp_path / name, hypervisor.uri) for name in "ab"}
    for name, current_stack in stacks.items():
        copies = [f"{name}{n}" for n in range(20)]
        hypervisor.run_command(
            "sh",
            "-ec",
            "\n".join(f"cp {DEFAULT_POOL_PATH}/safe {DEFAULT_POOL_PATH}/{c}" for c in copies),
        )
        current_stack.write_program(
            {
                copy: declare_resource(
                    "Volume", {"import": f"default/{copy}"}, encryption=encryption
                )
                for copy in copies
            }
        )
    hypervisor.run_virsh("pool-refresh", "default")
    run_concurrently(stacks.values(), *UP_COMMAND)

    set_properties(program["key"], value="other")
    assert "and 36 more permanently" in deploy_program(stack, program, fails=True)
    for current_stack in stacks.values():
        current_stack.assert_clean()
    run_concurrently(stacks.values(), *DESTROY_COMMAND)
    assert "would lock the volume `" in stack.run_up(fails=True)

    # The record of a manually deleted volume is removed with its secret.
    hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/safe")
    stack.run_destroy("--refresh")
    assert (hypervisor.list_objects(), list_other_secrets(hypervisor)) == (INITIAL_OBJECTS, [])
