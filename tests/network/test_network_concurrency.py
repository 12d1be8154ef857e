"""Interfaces that switch networks, and network restarts concurrent with other changes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import Stack
from lab.libvirt_versions import SYSTEM_VERSION
from lab.network_proxy import NetworkProxy
from lab.networks import add_bridge, get_network_entries, get_reserved_ips
from lab.process import CommandError
from lab.programs import (
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.transports import TCP_PORT, enable_listening

VLAN = {"tags": [42]}


def declare_network(name, subnet_number, **properties):
    addresses = [f"10.{subnet_number}.0.0/24"]
    return declare_resource(
        "Network", name=name, mode="isolated", addresses=addresses, **properties
    )


def declare_diskless_domain(name, nic, options=None, **properties):
    """Declares a running domain with no boot device."""
    properties |= {"name": name, "memory": "64MiB", "networkInterfaces": [nic]}
    return declare_resource("Domain", options, **properties)


def get_live_interface(hypervisor, name):
    return hypervisor.get_xml("domain", name, inactive=False).find("devices/interface")


@pytest.fixture
def high_latency_uri(hypervisor):
    """A URI with added latency, which widens the race window between two libvirt calls."""
    enable_listening(hypervisor, listen_tcp=1, listen_tls=0, auth_tcp="none")
    with NetworkProxy(hypervisor, TCP_PORT, delay=0.06) as proxy:
        yield f"qemu+tcp://127.0.0.1:{proxy.port}/system"


def test_preview_classifies_network_changes_and_rejects_unsupported_vlans(stack, hypervisor):
    add_bridge(hypervisor, "br0")
    port_groups = [{"name": "slow", "default": True, "bandwidth": {"inbound": {"average": "1MiB"}}}]
    openvswitch_inputs = {"mode": "bridge", "bridge": "br0", "virtualPort": {"type": "openvswitch"}}
    nic = {"networkId": "${net.id}"}
    program = {
        "net": declare_network("net", 17, portGroups=port_groups),
        "plain": declare_network("plain", 18),
        "tagged": declare_resource("Network", name="tagged", vlan=VLAN, **openvswitch_inputs),
        "web": declare_diskless_domain("web", nic, restartPolicy="defer"),
    }
    deploy_program(stack, program)
    assert get_live_interface(hypervisor, "web").find("bandwidth") is not None

    # Applying `linkUp` live must not also apply the deferred `networkId`.
    nic |= {"networkId": "${tagged.id}", "linkUp": False}
    output = deploy_program(stack, program, "--skip-preview=false")
    assert "networkId: needs a restart (it has another VLAN there" in output
    live_interface = get_live_interface(hypervisor, "web")
    assert (
        live_interface.find("source").get("network"),
        live_interface.find("link").get("state"),
    ) == (
        "net",
        "down",
    )

    nic["networkId"] = "${plain.id}"
    assert "networkId: live" in deploy_program(stack, program, "--skip-preview=false")
    live_interface = get_live_interface(hypervisor, "web")
    assert (live_interface.find("source").get("network"), live_interface.find("bandwidth")) == (
        "plain",
        None,
    )
    stack.assert_clean()

    invalid_nics = [
        nic | {"vlan": VLAN},
        {"user": True, "vlan": VLAN},
        {"bridge": "br0", "vlan": VLAN},
    ]
    valid_nic = {"networkId": "${tagged.id}", "vlan": VLAN}
    set_properties(program["web"], networkInterfaces=[*invalid_nics, valid_nic])
    stack.write_program(program)
    output = stack.run_preview(fails=True)
    # libvirt 11.0 and later support VLANs on a host's Linux bridge, but not on a managed bridge.
    expected = [True, True, hypervisor.libvirt_version == SYSTEM_VERSION, False]
    assert [f"networkInterfaces[{index}].vlan" in output for index in range(4)] == expected

    set_properties(program["web"], networkInterfaces=[nic])
    new_resources = {"new": declare_stopped_domain(networkInterfaces=[valid_nic, invalid_nics[0]])}
    output = deploy_program(stack, program | new_resources, fails=True)
    assert "networkInterfaces[1].vlan: libvirt cannot tag there" in output
    assert hypervisor.list_objects()["domain"] == ["web"]


def test_interfaces_switch_network_while_old_network_restarts(
    hypervisor, high_latency_uri, tmp_path
):
    stack, names = (
        Stack(tmp_path / "far", high_latency_uri),
        [f"guest{index}" for index in range(3)],
    )
    nic = {"networkId": "${old.id}"}
    program = {"old": declare_network("old", 17), "new": declare_network("new", 18)}
    deploy_program(stack, program | {name: declare_diskless_domain(name, nic) for name in names})

    set_properties(program["old"], domain="lab.test")
    nic["networkId"] = "${new.id}"
    deploy_program(stack, program | {name: declare_diskless_domain(name, nic) for name in names})
    bridge = get_resource_states(stack)["new"]["outputs"]["bridge"]
    assert hypervisor.run_command("ls", f"/sys/class/net/{bridge}/brif").count("vnet") == len(names)
    stack.assert_clean()


def test_concurrently_added_entries_survive_network_redefinition(
    hypervisor, high_latency_uri, tmp_path
):
    owner_stack, network = Stack(tmp_path / "owner", high_latency_uri), declare_isolated_network()
    set_properties(network, addresses=["10.17.0.0/16"])
    deploy_program(owner_stack, {"net": network})
    stop_event = threading.Event()

    def add_reservations_with_virsh():
        added_ips = set()
        while not stop_event.wait(0.04):
            high, low = divmod(len(added_ips), 200)
            ip = f"10.17.{high + 2}.{low + 1}"
            entry = f"<host mac='52:54:00:bb:{high:02x}:{low:02x}' ip='{ip}'/>"
            try:
                hypervisor.run_virsh(
                    "net-update", "net", "add", "ip-dhcp-host", entry, "--live", "--config"
                )
                added_ips.add(ip)
            except CommandError as error:
                assert "not running" in error.output  # noqa: PT017
        return added_ips

    other_stack, ips = (
        Stack(tmp_path / "other", hypervisor.uri),
        [f"10.17.1.{index}" for index in range(1, 21)],
    )
    other_stack.write_program(
        {
            f"r{index}": declare_resource(
                "DhcpReservation", networkName="net", mac=f"52:54:00:aa:00:{index:02x}", ip=ip
            )
            for index, ip in enumerate(ips)
        }
    )
    with ThreadPoolExecutor(1) as executor:
        virsh_future = executor.submit(add_reservations_with_virsh)
        try:
            set_properties(network, domain="one.test", restartPolicy="defer")
            deploy_program(owner_stack, {"net": network})
            set_properties(network, domain="two.test", restartPolicy=None)
            with other_stack.start_up("--parallel=1") as up_process:
                deploy_program(owner_stack, {"net": network})
                up_process.wait_for_output()
        finally:
            stop_event.set()
    assert get_reserved_ips(hypervisor, "net") == virsh_future.result() | set(ips)
    owner_stack.assert_clean()
    other_stack.assert_clean()


def test_concurrent_reservation_updates_to_same_ip_fail_for_one(
    hypervisor, high_latency_uri, tmp_path
):
    stack, network_reference = Stack(tmp_path / "far", high_latency_uri), {"networkId": "${net.id}"}
    reservations = {
        f"r{index}": declare_resource(
            "DhcpReservation",
            **network_reference,
            mac=f"52:54:00:aa:00:0{index}",
            ip=f"10.17.0.{index}",
        )
        for index in (5, 6)
    }
    deploy_program(stack, {"net": declare_isolated_network()} | reservations)
    for reservation in reservations.values():
        set_properties(reservation, ip="10.17.0.9")
    deploy_program(stack, {"net": declare_isolated_network()} | reservations, fails=True)
    hosts = get_network_entries(hypervisor, "net", "ip/dhcp/host")
    assert sorted(host["mac"] for host in hosts) == ["52:54:00:aa:00:05", "52:54:00:aa:00:06"]
    assert [host["ip"] for host in hosts].count("10.17.0.9") == 1
