"""The Network resource without guests: its modes, its inputs, drift and import."""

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
    declare_resource,
    deploy_program,
    get_import_error,
    get_resource_states,
    import_resources,
    run_suggested_import,
    set_properties,
)

MAC = "52:54:00:aa:00:01"
BANDWIDTH_LIMIT = {"average": "1MiB", "peak": "2MiB", "burst": "512KiB"}


def declare_network(**properties):
    return declare_resource(
        "Network", **{"name": "net", "addresses": ["10.17.0.0/24"]} | properties
    )


def declare_network_per_mode():
    no_addresses = {"addresses": None}
    return {
        "nat": declare_network(
            name="nat",
            bridge="natbr",
            addresses=["10.1.0.0/24", "fd00:1::/64"],
            forwardDevices=["eth9"],
            domain="lab.test",
            mtu=1400,
            stp=True,
            dhcp={
                "hosts": [
                    {"mac": MAC, "ip": "10.1.0.10", "hostname": "four"},
                    {"ip": "fd00:1::10", "hostname": "six"},
                ],
                "leaseTime": "12h",
                "bootFile": "pxelinux.0",
                "tftpRoot": "/var/lib/libvirt/boot",
            },
            dns={
                "localOnly": True,
                "forwarders": [{"address": "10.1.0.53", "domain": "corp.test"}],
                "hosts": [{"ip": "10.1.0.20", "hostnames": ["db.lab.test", "sql"]}],
                "srvs": [{"service": "ldap", "protocol": "tcp", "target": "db", "port": 389}],
                "txts": [{"name": "note.lab.test", "value": 'a, "b" \\ #c'}],
            },
            routes=[
                {"cidr": "192.168.5.0/24", "gateway": "10.1.0.2", "metric": 7},
                {"cidr": "fd00:5::/64", "gateway": "fd00:1::2"},
            ],
            dnsmasqOptions=["address=/wild.test/10.1.0.30"],
        ),
        "route": declare_network(
            name="route",
            mode="route",
            addresses=["10.2.0.254/24", "10.3.0.0/24"],
            dhcp={"ranges": [{"start": "10.3.0.100", "end": "10.3.0.199"}]},
            dns={"enabled": False},
        ),
        "open": declare_network(
            name="open", mode="open", addresses=["10.4.0.0/16"], dhcp={"enabled": False}
        ),
        "isolated": declare_network(
            name="isolated", mode="isolated", autostart=False, **no_addresses
        ),
        "limited": declare_network(
            name="limited",
            running=False,
            bandwidth={"inbound": BANDWIDTH_LIMIT, "outbound": {"average": "1M"}},
        ),
        "lan": declare_network(name="lan", mode="bridge", bridge="br0", **no_addresses),
        "ovs": declare_network(
            name="ovs",
            mode="bridge",
            bridge="br0",
            virtualPort={"type": "openvswitch", "profileId": "lab"},
            vlan={"tags": [42]},
            portGroups=[
                {"name": "trunk", "default": True, "vlan": {"tags": [1, 2], "trunk": True}},
                {"name": "slow", "bandwidth": {"inbound": BANDWIDTH_LIMIT}},
            ],
            **no_addresses,
        ),
        "macvtap": declare_network(
            name="macvtap",
            mode="macvtap",
            macvtapMode="vepa",
            forwardDevices=["br0", "eth9"],
            **no_addresses,
        ),
        "card": declare_network(
            name="card", mode="hostdev", forwardDevices=["eth9"], running=False, **no_addresses
        ),
    }


def test_every_mode_and_input_is_applied_and_round_trips_through_import(stack, hypervisor):
    add_bridge(hypervisor, "br0")
    host_bridge_index = get_interface_index(hypervisor, "br0")
    initial_objects = hypervisor.list_objects()
    resources = declare_network_per_mode()
    deploy_program(stack, resources)

    assert query_dns(hypervisor, "10.1.0.1", "sql") == ["10.1.0.20"]
    assert query_dns(hypervisor, "10.1.0.1", "x.wild.test") == ["10.1.0.30"]
    assert query_dns(hypervisor, "10.1.0.1", "_ldap._tcp.lab.test", "SRV") == ["0 0 389 db."]
    assert query_dns(hypervisor, "10.1.0.1", "note.lab.test", "TXT") == ['"a, \\"b\\" \\\\ #c"']
    assert "mtu 1400" in hypervisor.run_command("ip", "link", "show", "natbr")
    assert "192.168.5.0/24 via 10.1.0.2 metric 7" in hypervisor.run_command(
        "ip", "route", "show", "dev", "natbr"
    )
    assert "fd00:5::/64 via fd00:1::2" in hypervisor.run_command("ip", "-6", "route")
    dnsmasq_settings = (
        hypervisor.get_path("/var/lib/libvirt/dnsmasq/nat.conf").read_text().splitlines()
    )
    assert {
        "local=/lab.test/",
        "server=/corp.test/10.1.0.53",
        "dhcp-range=10.1.0.2,10.1.0.254,255.255.255.0,43200s",
        "dhcp-range=fd00:1::2,fd00:1::ffff,64,43200s",
        "dhcp-boot=pxelinux.0",
        "tftp-root=/var/lib/libvirt/boot",
    } <= set(dnsmasq_settings)
    assert get_network_entries(hypervisor, "nat", "ip[@family='ipv6']/dhcp/host") == [
        {"name": "six", "ip": "fd00:1::10"}
    ]
    assert get_network_entries(hypervisor, "nat", "forward") == [{"dev": "eth9", "mode": "nat"}]
    assert get_network_entries(hypervisor, "nat", "forward/nat") == [{"ipv6": "yes"}]
    assert [ip["address"] for ip in get_network_entries(hypervisor, "route", "ip")] == [
        "10.2.0.254",
        "10.3.0.1",
    ]
    assert get_network_entries(hypervisor, "open", "ip/dhcp") == []
    assert get_network_entries(hypervisor, "isolated", "forward") == []
    assert get_network_entries(hypervisor, "limited", "bandwidth/inbound") == [
        {"average": "1024", "peak": "2048", "burst": "512"}
    ]
    assert get_network_entries(hypervisor, "ovs", "vlan/tag") == [{"id": "42"}]
    assert get_network_entries(hypervisor, "ovs", "portgroup/vlan") == [{"trunk": "yes"}]
    assert get_network_entries(hypervisor, "macvtap", "forward")[0]["mode"] == "vepa"
    assert get_network_entries(hypervisor, "card", "forward/pf") == [{"dev": "eth9"}]
    assert set(hypervisor.run_virsh("net-list", "--inactive", "--name").split()) == {
        "limited",
        "card",
    }
    assert hypervisor.run_virsh("net-list", "--no-autostart", "--name") == "isolated"
    stack.assert_clean()

    ids = {name: state["id"] for name, state in get_resource_states(stack).items()} | {"nat": "nat"}
    stack.run_pulumi("state", "delete", "--all", "--yes")
    imported = import_resources(stack, "Network", ids)
    set_properties(
        resources["limited"],
        bandwidth={"inbound": BANDWIDTH_LIMIT, "outbound": {"average": "1MiB"}},
    )
    for name, resource in resources.items():
        assert imported[name]["properties"] == resource["properties"], name
    stack.assert_clean()
    assert "its UUID or its name" in get_import_error(stack, "Network", "missing")

    stack.run_destroy()
    assert hypervisor.list_objects() == initial_objects
    assert get_interface_index(hypervisor, "br0") == host_bridge_index


def test_mode_change_keeps_uuid(stack, hypervisor):
    add_bridge(hypervisor, "br0")
    host_bridge_index = get_interface_index(hypervisor, "br0")
    networks = declare_network_per_mode()
    mode_sequence = ["nat", "lan", "route", "macvtap", "ovs", "isolated", "card", "open", "nat"]
    uuids = set()
    for name in mode_sequence:
        set_properties(networks[name], name="net", running=name != "card")
        deploy_program(stack, {"net": networks[name]})
        stack.run_refresh("--expect-no-changes", "--diff")
        uuids.add(hypervisor.run_virsh("net-list", "--all", "--uuid"))
    assert uuids == {get_resource_states(stack)["net"]["id"]}
    assert query_dns(hypervisor, "10.1.0.1", "sql") == ["10.1.0.20"]
    assert get_interface_index(hypervisor, "br0") == host_bridge_index

    deploy_program(stack, {"net": declare_network()})
    persistent_xml = hypervisor.get_xml("network", "net")
    assert {child.tag for child in persistent_xml} == {
        "name",
        "uuid",
        "forward",
        "bridge",
        "mac",
        "ip",
    }
    assert [
        element.tag for element in persistent_xml.findall("ip/*") + persistent_xml.findall("ip/*/*")
    ] == [
        "dhcp",
        "range",
    ]
    stack.assert_clean()


def test_entry_update_is_live_and_persistent_and_keeps_foreign_entries(stack, hypervisor):
    network = declare_network(
        dhcp={"hosts": [{"mac": MAC, "ip": "10.17.0.10"}]},
        dns={
            "hosts": [
                {"ip": "10.17.0.10", "hostnames": ["web"]},
                {"ip": "10.17.0.11", "hostnames": ["web"]},
            ]
        },
        portGroups=[{"name": "a", "default": True}],
        restartPolicy="fail",
    )
    deploy_program(stack, {"net": network})
    bridge_index = get_interface_index(hypervisor, "virbr0")
    foreign_entry = "<host mac='52:54:00:00:00:99' ip='10.17.0.99'/>"
    hypervisor.run_virsh(
        "net-update", "net", "add", "ip-dhcp-host", foreign_entry, "--live", "--config"
    )

    set_properties(
        network,
        dhcp={
            "ranges": [{"start": "10.17.0.100", "end": "10.17.0.150"}],
            "hosts": [{"mac": MAC, "ip": "10.17.0.12"}, {"hostname": "b", "ip": "10.17.0.10"}],
            "leaseTime": "0s",
        },
        dns={
            "hosts": [{"ip": "10.17.0.11", "hostnames": ["web", "www"]}],
            "srvs": [
                {
                    "service": "http",
                    "protocol": "tcp",
                    "domain": "x.test",
                    "target": "web",
                    "port": 80,
                }
            ],
            "txts": [{"name": "t.test", "value": "v=spf1 -all"}],
        },
        portGroups=[
            {"name": "a"},
            {"name": "b", "default": True, "bandwidth": {"inbound": BANDWIDTH_LIMIT}},
        ],
    )
    stack.write_program({"net": network})
    assert "dhcp.hosts[0].ip: live" in stack.run_preview()
    stack.run_up()
    assert get_interface_index(hypervisor, "virbr0") == bridge_index
    assert get_reserved_ips(hypervisor, "net") == {"10.17.0.10", "10.17.0.12", "10.17.0.99"}
    assert get_network_entries(hypervisor, "net", "ip/dhcp/range") == [
        {"start": "10.17.0.100", "end": "10.17.0.150"}
    ]
    assert get_network_entries(hypervisor, "net", "ip/dhcp/range/lease") == [{"expiry": "0"}]
    assert get_network_entries(hypervisor, "net", "portgroup") == [
        {"name": "a"},
        {"name": "b", "default": "yes"},
    ]
    assert (
        query_dns(hypervisor, "10.17.0.1", "web")
        == query_dns(hypervisor, "10.17.0.1", "www")
        == ["10.17.0.11"]
    )
    assert query_dns(hypervisor, "10.17.0.1", "_http._tcp.x.test", "SRV") == ["0 0 80 web."]
    assert query_dns(hypervisor, "10.17.0.1", "t.test", "TXT") == ['"v=spf1 -all"']
    stack.assert_clean()

    set_properties(network, dhcp={"hosts": [{"mac": MAC, "ip": "10.17.0.99"}]})
    assert "has another owner" in deploy_program(stack, {"net": network}, fails=True)
    assert get_reserved_ips(hypervisor, "net") == {"10.17.0.10", "10.17.0.12", "10.17.0.99"}

    set_properties(network, dhcp=None, dns=None, portGroups=None)
    deploy_program(stack, {"net": network})
    assert get_reserved_ips(hypervisor, "net") == {"10.17.0.99"}
    assert get_network_entries(hypervisor, "net", "ip/dhcp/range") == [
        {"start": "10.17.0.2", "end": "10.17.0.254"}
    ]
    assert (
        get_network_entries(hypervisor, "net", "dns/*")
        + get_network_entries(hypervisor, "net", "portgroup")
        == []
    )
    for enabled in (False, True):
        set_properties(network, dhcp={"enabled": enabled})
        deploy_program(stack, {"net": network})
        assert (
            "dhcp-range" in hypervisor.get_path("/var/lib/libvirt/dnsmasq/net.conf").read_text()
        ) == enabled
    assert get_interface_index(hypervisor, "virbr0") == bridge_index
    stack.assert_clean()


def test_refresh_detects_drift_and_up_reverts_it(stack, hypervisor):
    dhcp_range = {"start": "10.17.0.100", "end": "10.17.0.150"}
    dhcp = {"ranges": [dhcp_range], "hosts": [{"mac": MAC, "ip": "10.17.0.10"}]}
    network = declare_network(
        running=True, dhcp=dhcp, dns={"txts": [{"name": "t.test", "value": "ours"}]}
    )
    deploy_program(
        stack, {"net": network, "gone": declare_network(name="gone", addresses=["10.18.0.0/24"])}
    )
    for command, section, entry in [
        ("delete", "ip-dhcp-range", "<range start='10.17.0.100' end='10.17.0.150'/>"),
        ("add", "ip-dhcp-range", "<range start='10.17.0.100' end='10.17.0.120'/>"),
        ("delete", "ip-dhcp-host", f"<host mac='{MAC}'/>"),
        ("delete", "dns-txt", "<txt name='t.test'/>"),
        ("add", "dns-txt", "<txt name='t.test' value='edited'/>"),
    ]:
        hypervisor.run_virsh("net-update", "net", command, section, entry, "--live", "--config")
    hypervisor.run_virsh("net-destroy net; net-destroy gone; net-undefine gone")

    stack.run_refresh()
    drift = {
        "running": "update",
        "dhcp.ranges[0].end": "update",
        "dhcp.hosts[0]": "add",
        "dns.txts[0].value": "update",
    }
    assert stack.get_planned_steps() == {
        "net": PlannedStep("update", drift),
        "gone": PlannedStep("create", {}),
    }
    stack.run_up()
    assert get_network_entries(hypervisor, "net", "ip/dhcp/range") == [dhcp_range]
    assert get_reserved_ips(hypervisor, "net") == {"10.17.0.10"}
    assert query_dns(hypervisor, "10.17.0.1", "t.test", "TXT") == ['"ours"']
    stack.assert_clean()


def test_restart_policy_applies_to_changes_that_require_restart(stack, hypervisor):
    network = declare_network(restartPolicy="fail")
    deploy_program(stack, {"net": network})
    bridge_index = get_interface_index(hypervisor, "virbr0")
    set_properties(network, addresses=["10.16.0.0/24", "10.17.0.0/24"], mtu=1400)
    set_properties(network, dhcp={"ranges": [{"start": "10.17.0.9", "end": "10.17.0.99"}]})
    stack.write_program({"net": network})
    assert "which `restartPolicy` forbids" in stack.run_preview(fails=True)

    set_properties(network, restartPolicy="defer")
    deploy_program(stack, {"net": network})
    # The subnet's index differs between the persistent and the live definition.
    network["properties"]["dhcp"]["hosts"] = [{"mac": MAC, "ip": "10.17.0.10"}]
    deploy_program(stack, {"net": network})
    assert get_reserved_ips(hypervisor, "net") == {"10.17.0.10"}
    assert get_network_entries(hypervisor, "net", "ip/dhcp/range") == [
        {"start": "10.17.0.9", "end": "10.17.0.99"}
    ]
    assert get_interface_index(hypervisor, "virbr0") == bridge_index
    stack.assert_clean()
    assert get_resource_states(stack)["net"]["outputs"]["restartPending"]

    set_properties(network, restartPolicy=None)
    deploy_program(stack, {"net": network})
    assert "mtu 1400" in hypervisor.run_command("ip", "link", "show", "virbr0")
    assert not get_resource_states(stack)["net"]["outputs"]["restartPending"]

    set_properties(network, restartPolicy="defer", mtu=1300)
    deploy_program(stack, {"net": network})
    hypervisor.run_virsh("net-destroy net; net-start net")
    stack.assert_clean()
    assert not get_resource_states(stack)["net"]["outputs"]["restartPending"]


def test_failed_start_rolls_back_create_and_retry_succeeds(stack, hypervisor):
    add_bridge(hypervisor, "br0")
    host_bridge_index = get_interface_index(hypervisor, "br0")
    initial_objects = hypervisor.list_objects()
    resources = {
        "mistaken": declare_network(name="mistaken", bridge="br0"),
        "early": declare_network(name="early", mode="bridge", bridge="br1", addresses=None),
    }
    error_output = deploy_program(stack, resources, "--continue-on-error", fails=True)
    assert "set `mode` to `bridge`" in error_output
    assert "has no interface `br1`" in error_output
    assert hypervisor.list_objects() == initial_objects
    assert get_resource_states(stack) == {}

    add_bridge(hypervisor, "br1")
    set_properties(resources["mistaken"], mode="bridge", addresses=None)
    deploy_program(stack, resources)
    assert get_interface_index(hypervisor, "br0") == host_bridge_index
    stack.assert_clean()


def test_extra_xml_is_validated_checked_for_drift_and_fully_removed(stack, hypervisor):
    network = declare_network()
    deploy_program(stack, {"net": network})
    original_xml = hypervisor.run_virsh("net-dumpxml", "net", "--inactive")
    set_properties(network, extraXml="<network><brige delay='1'/></network>")
    assert "brige" in deploy_program(stack, {"net": network}, fails=True)
    assert hypervisor.run_virsh("net-dumpxml", "net", "--inactive") == original_xml

    fragment = """\ufeff<?xml version="1.0"?>\r
        <network ipv6="yes"><!-- guests must not see each other -->\r
          <port isolated="yes"/><bridge delay="3"/>
          <dns forwardPlainNames="no"><txt name="x.test" value="extra"/></dns>
        </network>"""
    set_properties(
        network, extraXml=fragment, dns={"txts": [{"name": "y.test", "value": "declared"}]}
    )
    deploy_program(stack, {"net": network})
    assert get_network_entries(hypervisor, "net", "port") == [{"isolated": "yes"}]
    assert get_network_entries(hypervisor, "net", "bridge") == [
        {"name": "virbr0", "stp": "off", "delay": "3"}
    ]
    assert query_dns(hypervisor, "10.17.0.1", "x.test", "TXT") == ['"extra"']
    assert query_dns(hypervisor, "10.17.0.1", "y.test", "TXT") == ['"declared"']
    stack.assert_clean()

    persistent_xml = hypervisor.run_virsh("net-dumpxml", "net", "--inactive")
    hypervisor.define_object("network", persistent_xml.replace("isolated='yes'", "isolated='no'"))
    stack.run_refresh()
    assert stack.get_planned_steps() == {"net": PlannedStep("update", {"extraXml": "update"})}
    stack.run_up()
    assert get_network_entries(hypervisor, "net", "port") == [{"isolated": "yes"}]

    set_properties(network, extraXml=None, dns=None)
    deploy_program(stack, {"net": network})
    assert hypervisor.run_virsh("net-dumpxml", "net", "--inactive") == original_xml
    stack.assert_clean()


def test_name_conflict_requires_import_and_update_keeps_unmanaged_xml(stack, hypervisor):
    hypervisor.define_object(
        "network",
        """<network><name>net</name><metadata><x:own xmlns:x='urn:x'>theirs</x:own></metadata>
        <forward><nat><port start='2000' end='3000'/></nat></forward>
        <ip address='10.17.0.1' netmask='255.255.255.0' localPtr='yes'><dhcp>
          <range start='10.17.0.50' end='10.17.0.60'/><bootp file='x' server='10.17.0.9'/>
        </dhcp></ip></network>""",
    )
    original_xml = hypervisor.run_virsh("net-dumpxml", "net", "--inactive")
    network = declare_network()
    run_suggested_import(stack, deploy_program(stack, {"net": network}, fails=True))
    stack.assert_clean()
    set_properties(network, mtu=1400)
    deploy_program(stack, {"net": network})
    updated_xml = hypervisor.run_virsh("net-dumpxml", "net", "--inactive")
    assert updated_xml.replace("  <mtu size='1400'/>\n", "") == original_xml
    stack.assert_clean()


def test_import_omits_invalid_inputs_and_manages_valid_ones(stack, hypervisor):
    hypervisor.define_object(
        "network",
        f"""<network><name>net</name><virtualport type='openvswitch'/>
        <ip address='10.17.0.1' prefix='24'><dhcp>
          <host mac='52:54:00:00:00:02' ip='10.99.0.2'/><host name='byname' ip='10.17.0.9'/>
          <host mac='{MAC}' name='old' ip='10.17.0.10'/>
        </dhcp></ip></network>""",
    )
    resources = import_resources(stack, "Network", {"net": "net"})
    stack.assert_clean()
    resources["net"]["properties"]["dhcp"]["hosts"][1]["hostname"] = "new"
    deploy_program(stack, resources)
    names = {
        host["ip"]: host.get("name")
        for host in get_network_entries(hypervisor, "net", "ip/dhcp/host")
    }
    assert names == {"10.99.0.2": None, "10.17.0.9": "byname", "10.17.0.10": "new"}
    assert get_network_entries(hypervisor, "net", "virtualport") == [{"type": "openvswitch"}]
    stack.assert_clean()


@pytest.mark.parametrize(
    ("properties", "expected_errors"),
    [
        (
            {"mode": "bridge", "dhcp": {}, "dns": {}, "mtu": 1500, "virtualPort": {}},
            ["mtu", "virtualPort.type: is required"]
            + [
                f"{name}: cannot be set in the mode `bridge`"
                for name in ("addresses", "dhcp", "dns")
            ]
            + ["bridge: is required in the mode `bridge`"],
        ),
        (
            {
                "addresses": ["10.17.0.0/24", "10.18.0.0/24", "10.17.0.128/25"],
                "dhcp": {
                    "hosts": [
                        {"ip": "10.17.0.1", "mac": MAC},
                        {"ip": "10.9.0.5", "mac": MAC},
                        {"ip": "fd00::5", "mac": "52:54:00:00:00:02"},
                    ],
                    "leaseTime": "30s",
                    "bootFile": "a,b",
                },
                "dns": {"localOnly": True, "txts": [{"name": "t", "value": "a\nport=1"}]},
                "routes": [{"cidr": "10.5.0.0/24", "gateway": "10.99.0.1"}],
                "forwardDevices": ["a", "b"],
                "extraXml": "<domain/>",
            },
            [
                "addresses[2]: overlaps 10.17.0.0/24",
                "addresses: has two subnets of one family",
                "dhcp.hosts[0].ip: is the hypervisor's own address",
                "dhcp.hosts[1].ip: lies in none",
                "dhcp.hosts[1]: shares with `dhcp.hosts[0]` its `mac`",
                "dhcp.hosts[2].mac: cannot identify a guest to DHCPv6",
                "dhcp.leaseTime: must be whole seconds and at least `2m`",
                "dhcp.bootFile: must have",
                "dns.localOnly: applies to the network's `domain`",
                "dns.txts[0].value: must be one line",
                "routes[0].gateway: lies in none",
                "forwardDevices[1]: exceeds the limit",
                "must have `<network>` as its root",
            ],
        ),
        ({"addresses": None}, ["addresses: is required"]),
    ],
    ids=["bridge", "nat", "empty"],
)
def test_check_reports_every_invalid_input(stack, hypervisor, properties, expected_errors):
    initial_objects = hypervisor.list_objects()
    error_output = deploy_program(stack, {"net": declare_network(**properties)}, fails=True)
    assert [message for message in expected_errors if message not in error_output] == []
    assert hypervisor.list_objects() == initial_objects
