"""DhcpReservation and DnsRecord in a network that another stack manages."""

import pytest

from lab import PlannedStep, Stack
from lab.networks import get_network_entries, get_reserved_ips, query_dns
from lab.programs import (
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_import_error,
    get_resource_states,
    import_resources,
    mark_secret,
    run_suggested_import,
    set_properties,
)

MAC = "52:54:00:aa:00:01"


@pytest.fixture
def owner_stack(hypervisor, tmp_path):
    """The stack that manages the network `default`, with inline DHCP and DNS entries."""
    owner_stack = Stack(tmp_path / "owner", hypervisor.uri)
    network = declare_resource(
        "Network",
        name="default",
        addresses=["10.17.0.0/24", "fd00:17::/64"],
        dhcp={"hosts": [{"mac": "52:54:00:00:00:99", "ip": "10.17.0.99"}]},
        dns={"hosts": [{"ip": "10.17.0.99", "hostnames": ["web"]}]},
    )
    deploy_program(owner_stack, {"default": network})
    return owner_stack


def declare_reservation(**properties):
    return declare_resource("DhcpReservation", **{"networkName": "default"} | properties)


def declare_dns_record(**properties):
    return declare_resource("DnsRecord", **{"networkName": "default"} | properties)


def test_reservation_lifecycle_keeps_network_owners_entries(stack, hypervisor, owner_stack):
    original_xml = hypervisor.run_virsh("net-dumpxml", "default")
    uuid = get_resource_states(owner_stack)["default"]["id"]
    resources = {
        "four": declare_reservation(mac=MAC.upper(), ip="10.17.0.10", hostname="four"),
        "six": declare_reservation(
            networkName=None, networkId=uuid, ip="fd00:17::10", hostname="six"
        ),
    }
    deploy_program(stack, resources)
    assert {name: state["id"] for name, state in get_resource_states(stack).items()} == {
        "four": f"{uuid}/{MAC}",
        "six": f"{uuid}/fd00:17::10",
    }
    owner_stack.assert_clean()

    set_properties(
        resources["four"], ip="10.17.0.11", hostname=None, networkName=None, networkId=uuid
    )
    set_properties(resources["six"], ip="fd00:17::11")
    stack.write_program(resources)
    assert stack.get_planned_steps() == {
        "four": PlannedStep("update", {"ip": "update", "hostname": "delete"}),
        "six": PlannedStep("replace", {"ip": "update-replace"}),
    }
    stack.run_up()
    hypervisor.run_virsh("net-destroy default; net-start default")
    assert get_reserved_ips(hypervisor, "default") == {"10.17.0.99", "10.17.0.11", "fd00:17::11"}

    for invalid_ip, message in [
        ("10.17.0.99", "has another owner"),
        ("10.18.0.1", "outside the network"),
    ]:
        assert message in deploy_program(
            stack, resources | {"x": declare_reservation(hostname="x", ip=invalid_ip)}, fails=True
        )
    stack.write_program(resources)
    hypervisor.run_virsh(
        "net-update",
        "default",
        "delete",
        "ip-dhcp-host",
        f"<host mac='{MAC}'/>",
        "--live",
        "--config",
    )
    hypervisor.run_virsh("net-destroy", "default")
    stack.run_refresh()
    stack.run_up()
    hypervisor.run_virsh("net-start", "default")
    assert get_reserved_ips(hypervisor, "default") == {"10.17.0.99", "10.17.0.11", "fd00:17::11"}
    stack.assert_clean()

    stack.run_pulumi("state", "delete", "--all", "--yes")
    run_suggested_import(stack, deploy_program(stack, {"four": resources["four"]}, fails=True))
    stack.assert_clean()
    stack.run_pulumi("state", "delete", "--all", "--yes")
    imported = import_resources(
        stack, "DhcpReservation", {"four": f"default/{MAC}", "six": f"{uuid}/fd00:17::11"}
    )
    assert imported["four"]["properties"] == {
        "networkName": "default",
        "mac": MAC,
        "ip": "10.17.0.11",
    }
    stack.assert_clean()
    assert "`network/mac` or `network/ip`" in get_import_error(stack, "DhcpReservation", MAC)
    stack.run_destroy()
    assert hypervisor.run_virsh("net-dumpxml", "default") == original_xml


@pytest.mark.slow
def test_dns_record_lifecycle_keeps_network_owners_entries(stack, hypervisor, owner_stack):
    original_xml = hypervisor.run_virsh("net-dumpxml", "default")
    ldap_inputs = {"service": "ldap", "protocol": "tcp", "domain": "lab.test", "port": 389}
    resources = {
        "host": declare_dns_record(ip="10.17.0.10", hostnames=["web", "www"]),
        "first": declare_dns_record(target="a", **ldap_inputs),
        "second": declare_dns_record(target="b", **ldap_inputs),
        "txt": declare_dns_record(name="note.test", value="a, b"),
    }
    deploy_program(stack, resources)
    assert sorted(query_dns(hypervisor, "10.17.0.1", "web")) == ["10.17.0.10", "10.17.0.99"]
    assert get_resource_states(stack)["first"]["id"].endswith("/srv/_ldap._tcp.lab.test")

    set_properties(resources["host"], hostnames=["web", "${later.bridge}"])
    stack.write_program(resources | {"later": declare_resource("Network", mode="isolated")})
    assert stack.get_planned_steps()["host"].op == "update"

    set_properties(resources["host"], ip="10.17.0.11", hostnames=["web"])
    set_properties(resources["second"], priority=5)
    set_properties(resources["txt"], value="c")
    stack.write_program(resources)
    assert {step.op for step in stack.get_planned_steps().values()} == {"update"}
    stack.run_up()
    assert sorted(query_dns(hypervisor, "10.17.0.1", "web")) == ["10.17.0.11", "10.17.0.99"]
    assert sorted(query_dns(hypervisor, "10.17.0.1", "_ldap._tcp.lab.test", "SRV")) == [
        "0 0 389 a.",
        "5 0 389 b.",
    ]
    assert query_dns(hypervisor, "10.17.0.1", "note.test", "TXT") == ['"c"']
    stack.assert_clean()
    owner_stack.assert_clean()

    # The record of `owner_stack` with the same hostname must not match this resource.
    hypervisor.run_virsh(
        "net-update",
        "default",
        "delete",
        "dns-host",
        "<host ip='10.17.0.11'/>",
        "--live",
        "--config",
    )
    stack.run_refresh()
    assert stack.get_planned_steps() == {"host": PlannedStep("create", {})}
    stack.run_up()

    stack.run_pulumi("state", "delete", "--all", "--yes")
    assert "`host/10.17.0.11`" in get_import_error(stack, "DnsRecord", "default/host/web")
    ids = {
        "host": "default/host/10.17.0.11",
        "first": "default/srv/_ldap._tcp.lab.test/a",
        "second": "default/srv/_ldap._tcp.lab.test/b",
        "txt": "default/txt/note.test",
    }
    imported = import_resources(stack, "DnsRecord", ids)
    assert {name: resource["properties"] for name, resource in imported.items()} == {
        name: resource["properties"] for name, resource in resources.items()
    }
    stack.assert_clean()
    stack.run_destroy()
    assert hypervisor.run_virsh("net-dumpxml", "default") == original_xml


def test_two_stacks_add_and_remove_entries_concurrently(hypervisor, owner_stack, tmp_path):
    stacks = [Stack(tmp_path / name, hypervisor.uri) for name in "ab"]
    for number, stack in enumerate(stacks, 1):
        ips = [f"10.17.0.{100 * number + index}" for index in range(10)]
        names = {ip: f"h{ip.rpartition('.')[2]}" for ip in ips}
        stack.write_program(
            {
                f"dhcp-{name}": declare_reservation(ip=ip, hostname=name)
                for ip, name in names.items()
            }
            | {
                f"dns-{name}": declare_dns_record(ip=ip, hostnames=[name])
                for ip, name in names.items()
            }
        )
    for up_process in [stack.start_up() for stack in stacks]:
        up_process.wait_for_output()
    assert (
        len(get_reserved_ips(hypervisor, "default"))
        == len(get_network_entries(hypervisor, "default", "dns/host"))
        == 21
    )

    # A network restart by `owner_stack` keeps the entries of both stacks.
    program = (owner_stack.project / "Pulumi.yaml").read_text()
    (owner_stack.project / "Pulumi.yaml").write_text(
        program.replace('"name": "default",', '"name": "default", "mtu": 1400,')
    )
    owner_stack.run_up()
    stacks[0].run_destroy()
    assert len(get_reserved_ips(hypervisor, "default")) == 11
    assert query_dns(hypervisor, "10.17.0.1", "h209") == ["10.17.0.209"]
    stacks[1].assert_clean()


def test_reservation_follows_subnet_change_and_secret_txt_value_is_redacted(stack, hypervisor):
    network = declare_resource("Network", name="default", addresses=["10.17.0.0/24"])
    network_reference = {"networkName": None, "networkId": "${net.id}"}
    resources = {
        "net": network,
        "fixed": declare_reservation(
            mac=MAC, ip="10.17.0.10", hostname="fixed", **network_reference
        ),
        "txt": declare_dns_record(
            name="key.test", value=mark_secret("hush <&>"), **network_reference
        ),
    }
    deploy_program(stack, resources)
    set_properties(network, addresses=["10.18.0.0/24"])
    set_properties(resources["fixed"], ip="10.18.0.10")
    assert "removes DHCP reservations" in deploy_program(stack, resources)
    assert get_network_entries(hypervisor, "default", "ip/dhcp/host") == [
        {"mac": MAC, "name": "fixed", "ip": "10.18.0.10"}
    ]
    assert "hush" not in stack.run_refresh("--expect-no-changes") + stack.export_plaintext()

    set_properties(network, dns={"txts": [{"name": "key.test", "value": "mine"}]})
    error_output = deploy_program(stack, resources, fails=True)
    assert "has another owner" in error_output
    assert "hush" not in error_output + stack.export_plaintext()


def test_network_id_from_get_is_valid_only_on_its_host(stack, hypervisors):
    other_host = hypervisors()
    other_host.define_object(
        "network", "<network><name>default</name><ip address='10.17.0.1' prefix='24'/></network>"
    )
    network_reference = {"networkName": None, "networkId": "${net.id}", "host": other_host.uri}
    resources = {
        "net": {"type": "libvirt:Network", "get": {"id": f"{other_host.uri}#default"}},
        "fixed": declare_reservation(mac=MAC, ip="10.17.0.10", **network_reference),
        "name": declare_dns_record(ip="10.17.0.10", hostnames=["web"], **network_reference),
        "vm": declare_stopped_domain(
            name="vm",
            host=other_host.uri,
            networkInterfaces=[{"networkId": "${net.id}", "addresses": ["10.17.0.11"]}],
        ),
    }
    deploy_program(stack, resources)
    assert get_reserved_ips(other_host, "default") == {"10.17.0.10", "10.17.0.11"}
    assert other_host.get_xml("domain", "vm").find("devices/interface/source").attrib == {
        "network": "default"
    }
    # The refresh adds the new entries to the network's outputs.
    stack.run_refresh()
    stack.run_preview("--expect-no-changes")

    wrong_host_reservation = declare_reservation(
        **network_reference | {"host": None, "hostname": "x", "ip": "10.17.0.12"}
    )
    assert "set `host` to the former" in deploy_program(
        stack, resources | {"x": wrong_host_reservation}, fails=True
    )
    stack.run_pulumi("state", "delete", "--all", "--yes")
    conflicting_program = {
        "fixed": declare_reservation(mac=MAC, ip="10.17.0.10", host=other_host.uri)
    }
    run_suggested_import(stack, deploy_program(stack, conflicting_program, fails=True))
    assert stack.get_planned_steps() == {}


def test_check_rejects_incomplete_or_mixed_entry(stack):
    resources = {
        "mixed": declare_dns_record(networkName=None, ip="10.17.0.10", value="x"),
        "nameless": declare_reservation(ip="fd00::1"),
    }
    for name, expected_errors in {
        "mixed": [
            "hostnames: is required in a `host` record",
            "does not belong",
            "networkId: is required",
        ],
        "nameless": ["hostname: is required for an IPv6 address"],
    }.items():
        error_output = deploy_program(stack, {name: resources[name]}, fails=True)
        assert [message for message in expected_errors if message not in error_output] == []
