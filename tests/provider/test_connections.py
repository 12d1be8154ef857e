"""Multiple hosts in one program, and connections that are shared, slow, unresponsive or lost."""

import os
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from lab import Stack, send_response, wait_until
from lab.client import HANG_TIMEOUT
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_booting_domain,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.transports import SSH_PORT

CONTINUE_ON_ERROR = "--continue-on-error"


def declare_small_volume(name, options=None, /, **properties):
    return declare_resource("Volume", options, name=name, **properties or {"size": "1MiB"})


def declare_network(name, subnet_index=0, **properties):
    addresses = [f"10.17.{subnet_index}.0/24"]
    return declare_resource(
        "Network", name=name, mode="isolated", addresses=addresses, **properties
    )


def list_volume_names(hypervisor):
    return {path.name for path in hypervisor.get_path(DEFAULT_POOL_PATH).iterdir()}


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "image.raw"
    path.write_bytes(os.urandom(2 * MIB))
    return path


@pytest.mark.slow
def test_one_program_runs_guests_on_three_hypervisors(client, hypervisors, server):
    stack, hosts = client.stack, [hypervisors() for _ in range(3)]
    initial_objects = [lab_host.list_objects() for lab_host in hosts]
    client.set_up_ssh(hosts[1], "kvm")
    stack.set_config("libvirt:uri", hosts[0].uri)
    resources = {}
    for i, host in enumerate([None, "kvm", client.set_up_tcp(hosts[2])[0]]):
        # Every host uses the same names and paths.
        resources[f"net{i}"] = declare_network("net", i, host=host)
        resources[f"root{i}"] = declare_small_volume("root", host=host, source=server.image_url)
        resources[f"seed{i}"] = declare_resource(
            "CloudInitDisk", host=host, name="seed", userData=f"#{i}"
        )
        resources[f"vm{i}"] = declare_booting_domain(
            host=host,
            name="vm",
            disks=[{"volumeId": f"${{root{i}.id}}"}],
            cloudInitDiskId=f"${{seed{i}.id}}",
            networkInterfaces=[{"networkId": f"${{net{i}.id}}", "waitForIp": True}],
        )
    deploy_program(stack, resources, "--parallel=12")
    state = get_resource_states(stack)
    for i, lab_host in enumerate(hosts):
        ip = state[f"vm{i}"]["outputs"]["ipAddress"]
        assert ip.startswith(f"10.17.{i}.")
        assert lab_host.get_guest_report(ip)["cidata"]["user-data"] == f"#{i}"
    stack.assert_clean()
    stack.run_destroy()
    assert [lab_host.list_objects() for lab_host in hosts] == initial_objects
    deploy_program(stack, {})
    stack.assert_clean()


@pytest.mark.slow
def test_fifty_resources_share_two_ssh_connections(client, hypervisor, image_path):
    stack, proxy = client.stack, client.set_up_ssh(hypervisor, "kvm", MaxStartups=2, MaxSessions=1)
    stack.set_config("libvirt:uri", "kvm")
    resources = {}
    for i in range(10):
        resources[f"pool{i}"] = declare_resource("Pool", path=f"/var/lib/libvirt/pool{i}")
        resources[f"disk{i}"] = declare_resource("Volume", source=str(image_path))
        resources[f"seed{i}"] = declare_resource("CloudInitDisk", userData=f"#{i}")
        resources[f"net{i}"] = declare_network(f"net{i}", i)
        resources[f"vm{i}"] = declare_stopped_domain(disks=[{"volumeId": f"${{disk{i}.id}}"}])
    deploy_program(stack, resources, "--parallel=50")
    assert proxy.connection_count == 2
    counts = {kind: len(names) for kind, names in hypervisor.list_objects().items()}
    assert counts == {"pool": 11, "volume": 20, "network": 10, "domain": 10}
    stack.run_refresh("--parallel=50")
    assert proxy.connection_count == 3
    stack.assert_clean()


def test_ssh_login_rejected_by_max_startups_is_retried(client, hypervisor):
    proxy = client.set_up_ssh(hypervisor, "kvm", MaxStartups=1)
    client.stack.write_program({"disk": declare_small_volume("disk", host="kvm", size="1MiB")})
    other_proxy = client.start_proxy(hypervisor, SSH_PORT)
    with socket.create_connection(("127.0.0.1", other_proxy.port)) as unfinished_login:
        assert unfinished_login.recv(4) == b"SSH-"
        with client.stack.start_up() as up:
            wait_until("a second attempt", lambda: proxy.connection_count > 1)
            other_proxy.close_connections()
            up.wait_for_output()
    assert list_volume_names(hypervisor) == {"disk"}
    client.stack.assert_clean()


@pytest.mark.slow
def test_two_providers_write_to_one_pool_concurrently(stack, hypervisor, image_path, tmp_path):
    stacks = {"a": stack, "b": Stack(tmp_path / "b", hypervisor.uri)}
    for prefix, current_stack in stacks.items():
        resources = {}
        for i in range(10):
            resources[f"up{i}"] = declare_small_volume(f"{prefix}-up{i}", source=str(image_path))
            resources[f"new{i}"] = declare_small_volume(f"{prefix}-new{i}")
        current_stack.write_program(resources)

    def run_concurrently(*command):
        with ExitStack() as exit_stack:
            flags = ("--yes", "--skip-preview", "--parallel=20")
            processes = [
                exit_stack.enter_context(current_stack.start_command(*command, *flags))
                for current_stack in stacks.values()
            ]
            for process in processes:
                process.wait_for_output()

    run_concurrently("up")
    assert len(list_volume_names(hypervisor)) == 40
    uploads = [path.read_bytes() for path in hypervisor.get_path(DEFAULT_POOL_PATH).glob("*-up*")]
    assert uploads == [image_path.read_bytes()] * 20

    # Each delete refreshes the pool while both processes are creating volumes.
    for prefix, current_stack in stacks.items():
        current_stack.write_program(
            {
                f"next{i}": declare_small_volume(f"{prefix}-{i}", source=str(image_path))
                for i in range(20)
            }
        )
    run_concurrently("up")
    assert list_volume_names(hypervisor) == {
        f"{prefix}-{i}" for prefix in stacks for i in range(20)
    }
    for current_stack in stacks.values():
        current_stack.assert_clean()


@pytest.fixture
def blocking_volume(server):
    """Yields a Volume and an event. The create, and so its dependents, block until it is set."""
    released = threading.Event()

    def respond_when_released(request):
        released.wait()
        send_response(request, b"\x01" * MIB)

    yield (
        declare_small_volume("gate", source=server.add_handler("gate.raw", respond_when_released)),
        released,
    )
    released.set()


def test_throttled_upload_does_not_block_other_calls(
    client, hypervisor, hypervisors, blocking_volume, tmp_path
):
    stack, (uri, proxy), (blocked_volume, released) = (
        client.stack,
        client.set_up_tcp(hypervisor),
        blocking_volume,
    )
    stack.set_config("libvirt:uri", uri)
    stack.set_config("libvirt:connectTimeout", "10m")
    large_image = tmp_path / "big.raw"
    large_image.write_bytes(os.urandom(MIB) * 128)
    proxy.throttle_after_bytes = MIB
    set_properties(blocked_volume, host=hypervisors().uri)
    dependent_options = {"dependsOn": ["${gate}"]}
    resources = {
        "big": declare_small_volume("big", source=str(large_image)),
        "gate": blocked_volume,
        "small": declare_small_volume("small", dependent_options),
        "vm": declare_stopped_domain(
            dependent_options, name="vm", disks=[{"volumeId": "${small.id}"}]
        ),
    }
    stack.write_program(resources)
    with stack.start_up() as up:
        wait_until("the upload to be throttled", lambda: proxy.sent_bytes > MIB)
        released.set()
        wait_until("the other resources", lambda: hypervisor.run_virsh("list", "--all", "--name"))
        assert proxy.sent_bytes < 64 * MIB
        proxy.throttle_after_bytes = None
        up.wait_for_output()
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/big").read_bytes() == large_image.read_bytes()
    stack.assert_clean()


@pytest.mark.parametrize("disruption", ["cut", "restart", "idle"])
def test_connection_is_kept_alive_or_reopened(
    disruption, client, hypervisor, hypervisors, blocking_volume
):
    stack, proxy, (blocked_volume, released) = (
        client.stack,
        client.set_up_ssh(hypervisor, "kvm"),
        blocking_volume,
    )
    stack.set_config("libvirt:uri", "kvm")
    if disruption == "idle":
        hypervisor.stop_daemon()
        hypervisor.start_daemon(keepalive_interval=1, keepalive_count=1)
    other_host = hypervisors()
    set_properties(blocked_volume, host=other_host.uri)
    resources = {
        "first": declare_small_volume("first"),
        "mark": declare_small_volume(
            "mark", {"dependsOn": ["${first}"]}, host=other_host.uri, size="1MiB"
        ),
        "gate": blocked_volume,
        "last": declare_small_volume("last", {"dependsOn": ["${first}", "${gate}"]}),
    }
    stack.write_program(resources)
    with stack.start_up() as up:
        wait_until("the first volume", lambda: "mark" in list_volume_names(other_host))
        if disruption == "cut":
            proxy.close_connections()
            wait_until("ssh to exit", lambda: "ssh" not in client.list_processes().values())
        elif disruption == "restart":
            hypervisor.stop_daemon()
            released.set()
            wait_until("a failed connection attempt", lambda: proxy.connection_count > 2)
            hypervisor.start_daemon()
        else:
            # Twice the daemon's keepalive timeout.
            time.sleep(4)
        released.set()
        up.wait_for_output()
    assert list_volume_names(hypervisor) == {"first", "last"}
    assert (proxy.connection_count == 1) == (disruption == "idle")
    stack.assert_clean()


def test_unresponsive_host_times_out_once_and_does_not_block_others(client, hypervisors):
    stack, unresponsive_host, healthy_host = client.stack, hypervisors(), hypervisors()
    uri, proxy = client.set_up_tcp(unresponsive_host)
    proxy.is_dropping_traffic = True
    resources = {f"dead{i}": declare_small_volume(f"v{i}", host=uri, size="1MiB") for i in range(6)}
    stack.set_config("libvirt:connectTimeout", "10m")
    stack.write_program(
        resources | {"live": declare_small_volume("live", host=healthy_host.uri, size="1MiB")}
    )
    with stack.start_up(CONTINUE_ON_ERROR, "--parallel=10") as up:
        wait_until(
            "the other host's volume",
            lambda: proxy.connection_count and list_volume_names(healthy_host),
        )
        proxy.close_connections()
        up.wait_for_output(fails=True, timeout=HANG_TIMEOUT)

    stack.set_config("libvirt:connectTimeout", "5s")
    proxy.connection_count = 0
    output = stack.start_up(CONTINUE_ON_ERROR, "--parallel=2").wait_for_output(
        fails=True, timeout=HANG_TIMEOUT
    )
    assert f"could not connect to {uri}: no answer within 5s" in output
    assert proxy.connection_count == 1
    assert set(get_resource_states(stack)) == {"live"}

    proxy.is_dropping_traffic = False
    stack.set_config("libvirt:connectTimeout", None)
    stack.run_up()
    assert len(list_volume_names(unresponsive_host)) == 6
    stack.assert_clean()


def test_upload_to_unresponsive_host_fails_and_retry_succeeds(client, hypervisor, tmp_path):
    stack, proxy = client.stack, client.set_up_ssh(hypervisor, "kvm")
    large_image = tmp_path / "big.raw"
    large_image.write_bytes(os.urandom(MIB) * 32)
    stack.set_config("libvirt:connectTimeout", "4s")
    stack.write_program({"big": declare_small_volume("big", host="kvm", source=str(large_image))})
    proxy.throttle_after_bytes = MIB
    with stack.start_up() as up:
        wait_until("the upload", lambda: proxy.sent_bytes > MIB)
        proxy.is_dropping_traffic = True
        assert "the host stopped responding" in up.wait_for_output(fails=True, timeout=HANG_TIMEOUT)

    proxy.close_connections()
    proxy.is_dropping_traffic, proxy.throttle_after_bytes = False, None
    stack.set_config("libvirt:connectTimeout", None)
    stack.run_up()
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/big").read_bytes() == large_image.read_bytes()
    stack.assert_clean()
