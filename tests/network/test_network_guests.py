"""Network updates with running guests, and the DHCP reservations of their interfaces."""

import pytest

from lab import PlannedStep
from lab.networks import (
    add_bridge,
    get_interface_index,
    get_network_entries,
    get_reserved_ips,
    query_dns,
)
from lab.programs import (
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    get_resource_states,
    set_properties,
)


def get_ip_addresses(stack, *names):
    return [get_resource_states(stack)[name]["outputs"]["ipAddress"] for name in names]


def test_restart_reconnects_guests_and_failed_update_rolls_back(stack, hypervisor):
    network = declare_resource("Network", name="net", addresses=["10.17.0.0/24"], running=True)
    resources = {
        "net": network,
        "one": declare_booting_domain(name="one"),
        "two": declare_booting_domain(name="two"),
    }
    deploy_program(stack, resources)
    ips = get_ip_addresses(stack, "one", "two")
    boot_ids = [hypervisor.get_guest_report(ip)["bootId"] for ip in ips]
    uuid, bridge_index = (
        get_resource_states(stack)["net"]["id"],
        get_interface_index(hypervisor, "virbr0"),
    )

    def assert_connected():
        assert [hypervisor.get_guest_report(ip, timeout=20)["bootId"] for ip in ips] == boot_ids

    set_properties(
        network,
        mode="isolated",
        mtu=1400,
        domain="lab.test",
        addresses=["10.17.0.0/24", "fd00:17::/64"],
    )
    stack.write_program(resources)
    assert "mtu: needs a restart" in stack.run_preview()
    stack.run_up()
    assert get_interface_index(hypervisor, "virbr0") != bridge_index
    assert_connected()

    set_properties(network, bridge="labbr", mtu=None)
    deploy_program(stack, resources)
    assert hypervisor.run_command("ls", "/sys/class/net/labbr/brif").count("vnet") == 2
    assert_connected()

    persistent_xml = hypervisor.run_virsh("net-dumpxml", "net", "--inactive")
    for invalid_inputs, message in [
        ({"vlan": {"tags": [5]}}, "could not define"),
        ({"dnsmasqOptions": ["no-such-option"]}, "runs with its earlier definition again"),
        ({"name": "other"}, "in use by the guests `one`, `two`"),
    ]:
        invalid_network = declare_resource("Network", **network["properties"] | invalid_inputs)
        assert message in deploy_program(stack, resources | {"net": invalid_network}, fails=True)
        assert hypervisor.run_virsh("net-dumpxml", "net", "--inactive") == persistent_xml
        assert_connected()

    stack.write_program(resources)
    hypervisor.run_virsh("net-destroy", "net")
    stack.run_refresh()
    assert stack.get_planned_steps() == {"net": PlannedStep("update", {"running": "update"})}
    stack.run_up()
    assert_connected()
    assert get_resource_states(stack)["net"]["id"] == uuid
    stack.assert_clean()


@pytest.mark.slow
def test_host_bridge_change_reconnects_guests_without_reboot(stack, hypervisor):
    for name in ("br0", "br1"):
        add_bridge(hypervisor, name)
    bridge_indices = [get_interface_index(hypervisor, name) for name in ("br0", "br1")]
    hypervisor.run_command("ip", "address", "add", "10.30.0.1/24", "dev", "br0")
    external_dhcp_options = (
        "--port=0",
        "--no-ping",
        "--interface=br0",
        "--dhcp-range=10.30.0.50,10.30.0.50",
    )
    hypervisor.run_command(
        "dnsmasq", "--conf-file=/dev/null", "--leasefile-ro", *external_dhcp_options
    )
    network = declare_resource("Network", name="net", mode="bridge", bridge="br0")
    domain = declare_booting_domain(name="web", networkInterfaces=[{"networkId": "${net.id}"}])
    resources = {"net": network, "web": domain}
    deploy_program(stack, resources)
    boot_id = hypervisor.get_guest_report("10.30.0.50")["bootId"]

    hypervisor.run_command("ip", "link", "add", "plain", "type", "veth")
    for invalid_bridge, message in [
        ("typo", "has no interface `typo`"),
        ("plain", "earlier definition"),
    ]:
        set_properties(network, bridge=invalid_bridge)
        assert message in deploy_program(stack, resources, fails=True)
        assert hypervisor.get_guest_report("10.30.0.50", timeout=20)["bootId"] == boot_id

    set_properties(network, bridge="br1")
    deploy_program(stack, resources)
    hypervisor.run_command("ip", "address", "flush", "dev", "br0")
    hypervisor.run_command("ip", "address", "add", "10.30.0.1/24", "dev", "br1")
    assert hypervisor.get_guest_report("10.30.0.50", timeout=20)["bootId"] == boot_id
    stack.assert_clean()

    macvtap = declare_resource("Network", name="net", mode="macvtap", forwardDevices=["br0"])
    assert "Stop the guests first" in deploy_program(
        stack, resources | {"net": macvtap}, fails=True
    )
    stack.run_destroy()
    assert [get_interface_index(hypervisor, name) for name in ("br0", "br1")] == bridge_indices


def test_interface_address_is_reserved_before_start_and_released_on_delete(stack, hypervisor):
    network = declare_isolated_network()
    set_properties(network, addresses=["10.17.0.0/24", "fd00:17::/64"], dhcp={"ranges": []})
    deploy_program(stack, {"net": network})
    original_xml = [
        hypervisor.run_virsh("net-dumpxml", "net", *flags) for flags in ([], ["--inactive"])
    ]
    nic = {
        "networkId": "${net.id}",
        "addresses": ["fd00:17::10", "10.17.0.10"],
        "hostname": "web",
        "waitForIp": True,
    }
    resources = {
        "net": network,
        "web": declare_booting_domain(networkInterfaces=[nic], ipTimeout="40s"),
    }
    deploy_program(stack, resources)
    assert get_ip_addresses(stack, "web") == ["10.17.0.10"]
    boot_id = hypervisor.get_guest_report("10.17.0.10")["bootId"]
    assert get_reserved_ips(hypervisor, "net") == {"10.17.0.10", "fd00:17::10"}
    assert query_dns(hypervisor, "10.17.0.1", "web") == ["10.17.0.10"]
    stack.assert_clean()

    conflicting_domain = declare_stopped_domain(
        networkInterfaces=[{"networkName": "net", "addresses": ["10.17.0.10"]}]
    )
    assert "10.17.0.10 is leased to the guest" in deploy_program(
        stack, resources | {"rival": conflicting_domain}, fails=True
    )

    hypervisor.run_virsh(
        "net-update",
        "net",
        "delete",
        "ip-dhcp-host",
        "<host ip='10.17.0.10'/>",
        "--live",
        "--config",
    )
    stack.write_program(resources)
    stack.run_refresh()
    assert stack.get_planned_steps() == {
        "web": PlannedStep("update", {"networkInterfaces[0].addresses": "update"})
    }
    nic["hostname"] = "www"
    deploy_program(stack, resources)
    assert [host["name"] for host in get_network_entries(hypervisor, "net", "ip/dhcp/host")] == [
        "www",
        "www",
    ]
    assert hypervisor.get_guest_report("10.17.0.10")["bootId"] == boot_id

    # The first domain's DHCP lease remains after its deletion.
    deploy_program(stack, {"net": network})
    assert [
        hypervisor.run_virsh("net-dumpxml", "net", *flags) for flags in ([], ["--inactive"])
    ] == original_xml
    deploy_program(stack, resources)
    assert hypervisor.get_guest_report("10.17.0.10")["bootId"] != boot_id
    stack.assert_clean()


def test_reservations_follow_interface_and_roll_back_on_failure(stack, hypervisor):
    other_network = declare_resource(
        "Network", name="other", mode="isolated", addresses=["10.18.0.0/24"]
    )
    networks = {"net": declare_isolated_network(), "other": other_network}
    nic = {"networkId": "${net.id}", "addresses": ["10.17.0.10"]}
    unstartable_domain = declare_resource(
        "Domain", memory="64MiB", kernel="/missing", networkInterfaces=[nic]
    )
    assert "/missing" in deploy_program(stack, networks | {"web": unstartable_domain}, fails=True)
    assert get_reserved_ips(hypervisor, "net") == set()

    domain = declare_stopped_domain(name="web", networkInterfaces=[nic])
    deploy_program(stack, networks | {"web": domain})
    moved_nic = {"networkId": "${other.id}", "addresses": ["10.18.0.10"]}
    invalid_domain = declare_stopped_domain(
        name="web", machine="nonsense", networkInterfaces=[moved_nic]
    )
    assert "could not define" in deploy_program(
        stack, networks | {"web": invalid_domain}, fails=True
    )
    assert (get_reserved_ips(hypervisor, "net"), get_reserved_ips(hypervisor, "other")) == (
        {"10.17.0.10"},
        set(),
    )

    set_properties(domain, networkInterfaces=[moved_nic | {"addresses": ["10.17.0.10"]}])
    assert "choose an address in 10.18.0.0/24" in deploy_program(
        stack, networks | {"web": domain}, fails=True
    )
    set_properties(domain, networkInterfaces=[moved_nic])
    deploy_program(stack, networks | {"web": domain})
    assert (get_reserved_ips(hypervisor, "net"), get_reserved_ips(hypervisor, "other")) == (
        set(),
        {"10.18.0.10"},
    )

    set_properties(domain, networkInterfaces=[{"networkId": "${other.id}"}])
    deploy_program(stack, networks | {"web": domain})
    assert get_reserved_ips(hypervisor, "other") == set()
    stack.assert_clean()


def test_delete_is_rejected_while_a_domain_uses_the_network(stack, hypervisor):
    deploy_program(stack, {"net": declare_isolated_network()})
    define_domain(
        hypervisor, "theirs", "<interface type='network'><source network='net'/></interface>"
    )
    assert "in use by the guest `theirs`" in stack.run_destroy(fails=True)
    assert hypervisor.run_virsh("net-list", "--name") == "net"
    stack.assert_clean()
    hypervisor.run_virsh("undefine", "theirs")
    stack.run_destroy()
    assert "network" not in hypervisor.list_objects()
