"""A network restart reattaches every live interface to its bridge, with its settings."""

from xml.etree import ElementTree

import pytest

from lab.networks import add_bridge
from lab.programs import declare_resource, deploy_program, get_resource_states, set_properties

pytestmark = pytest.mark.version_dependent

BANDWIDTH = {"inbound": {"average": "1MiB"}}


def build_program(network, interfaces):
    domain = declare_resource(
        "Domain",
        {"dependsOn": ["${net}"]},
        name="vm",
        memory="64MiB",
        shutdownTimeout="0s",
        networkInterfaces=interfaces,
    )
    return {"net": network, "vm": domain}


def list_live_interfaces(hypervisor):
    return hypervisor.get_xml("domain", "vm", inactive=False).findall("devices/interface")


def describe_interfaces(hypervisor):
    """Returns, for each live interface, its tap device's master and its live XML settings."""
    descriptions = []
    for interface in list_live_interfaces(hypervisor):
        master = hypervisor.get_path(f"/sys/class/net/{interface.find('target').get('dev')}/master")
        source = interface.find("source")
        descriptions.append(
            {
                "master": master.readlink().name if master.is_symlink() else None,
                "source": [source.get(name) for name in ("network", "portgroup", "bridge")],
                "is_down": interface.find("link[@state='down']") is not None,
                "bandwidth": [limit.attrib for limit in interface.findall("bandwidth/*")],
                "is_isolated": interface.find("port[@isolated='yes']") is not None,
            }
        )
    return descriptions


def list_networks(hypervisor):
    return hypervisor.run_virsh("net-list", "--all", "--name").split()


@pytest.mark.parametrize("has_storage_driver", [True, False])
def test_restart_reattaches_every_interface_type(stack, hypervisor, has_storage_driver):
    if not has_storage_driver:
        hypervisor.remove_drivers(["storage"])
    network = declare_resource(
        "Network",
        name="net",
        mode="isolated",
        bridge="own",
        addresses=["10.17.0.0/24"],
        portGroups=[{"name": "slow", "bandwidth": BANDWIDTH}],
        extraXml="<network><port isolated='yes'/></network>",
    )
    interfaces = [
        {"networkName": "net"},
        {"networkName": "net", "portGroup": "slow"},
        {"networkName": "net", "linkUp": False, "bandwidth": BANDWIDTH, "mtu": 1400},
        {"bridge": "own"},
    ]
    program = build_program(network, interfaces)
    deploy_program(stack, program)
    expected, domain_id = describe_interfaces(hypervisor), hypervisor.run_virsh("domid", "vm")
    assert [interface["master"] for interface in expected] == ["own"] * len(interfaces)

    for change in ({"domain": "lab.test"}, {"addresses": ["10.18.0.0/24"]}):
        set_properties(network, **change)
        deploy_program(stack, program)
        assert describe_interfaces(hypervisor) == expected
        assert list_networks(hypervisor) == ["net"]
        assert len(hypervisor.run_virsh("net-port-list", "net").splitlines()) == 3
    assert hypervisor.run_virsh("domid", "vm") == domain_id
    stack.assert_clean()


def test_rollback_reattaches_to_host_bridge(stack, hypervisor):
    add_bridge(hypervisor, "br0")
    hypervisor.run_command("ip", "link", "add", "plain", "type", "veth")
    network = declare_resource("Network", name="net", mode="bridge", bridge="br0")
    program = build_program(network, [{"networkName": "net", "bandwidth": BANDWIDTH}])
    deploy_program(stack, program)
    expected = describe_interfaces(hypervisor)

    set_properties(network, bridge="plain")
    assert "runs with its earlier definition again" in deploy_program(stack, program, fails=True)
    assert describe_interfaces(hypervisor) == expected
    assert list_networks(hypervisor) == ["net"]
    set_properties(network, bridge="br0")
    deploy_program(stack, program)
    stack.assert_clean()


def test_interface_left_on_bridge_by_killed_run_is_reattached(stack, hypervisor, tmp_path):
    for name in "br0", "br1":
        add_bridge(hypervisor, name)
    network = declare_resource("Network", name="net", mode="bridge", bridge="br0")
    program = build_program(network, [{"networkName": "net"}])
    deploy_program(stack, program)
    [interface], xml_file = list_live_interfaces(hypervisor), tmp_path / "input.xml"
    interface.find("source").attrib = {"bridge": "br1"}
    ElementTree.SubElement(interface, "link", state="down")
    xml_file.write_bytes(ElementTree.tostring(interface))
    hypervisor.run_virsh("update-device", "vm", xml_file, "--live")

    set_properties(network, bridge="br1")
    deploy_program(stack, program)
    [actual] = describe_interfaces(hypervisor)
    assert (actual["master"], actual["source"][0], actual["is_down"]) == ("br1", "net", False)
    stack.assert_clean()


def test_interfaces_left_on_transient_network_by_killed_run_are_reattached(
    stack, hypervisor, tmp_path
):
    network = declare_resource("Network", name="net", mode="isolated", bridge="own")
    program = build_program(
        network, [{"networkName": "net", "bandwidth": BANDWIDTH}, {"bridge": "own"}]
    )
    deploy_program(stack, program)
    expected = describe_interfaces(hypervisor)

    transient_name, xml_file = (
        f"pulumi-reconnect-{get_resource_states(stack)['net']['id']}",
        tmp_path / "input.xml",
    )
    xml_file.write_text(f"<network><name>{transient_name}</name></network>")
    hypervisor.run_virsh("net-create", xml_file)
    for interface in list_live_interfaces(hypervisor):
        interface[:] = [child for child in interface if child.tag not in ("source", "bandwidth")]
        interface.set("type", "network")
        ElementTree.SubElement(interface, "source", network=transient_name)
        ElementTree.SubElement(interface, "link", state="down")
        xml_file.write_bytes(ElementTree.tostring(interface))
        hypervisor.run_virsh("update-device", "vm", xml_file, "--live")

    set_properties(network, domain="lab.test")
    deploy_program(stack, program)
    assert describe_interfaces(hypervisor) == expected
    assert list_networks(hypervisor) == ["net"]
    stack.assert_clean()

    xml_file.write_text(f"<network><name>{transient_name}</name></network>")
    hypervisor.run_virsh("net-create", xml_file)
    stack.run_destroy()
    assert "network" not in hypervisor.list_objects()
