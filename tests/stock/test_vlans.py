"""VLAN tags on Open vSwitch and on a Linux bridge with VLAN filtering."""

import json

from lab.disk_io import declare_idle_domain
from lab.programs import deploy_program


def test_interfaces_get_their_vlan_tags(stack, hypervisor):
    hypervisor.run_script("""
        systemctl start openvswitch-switch
        ovs-vsctl add-br ovs0
        ip link add br0 up type bridge vlan_filtering 1
    """)
    interfaces = [
        {"bridge": "ovs0", "virtualPort": {"type": "openvswitch"}, "vlan": {"tags": [42]}},
        {"bridge": "br0", "vlan": {"tags": [43]}},
    ]
    deploy_program(stack, {"vm": declare_idle_domain("vm", networkInterfaces=interfaces)})
    targets = hypervisor.get_xml("domain", "vm", inactive=False).findall("devices/interface/target")
    ovs_port, bridge_port = (target.get("dev") for target in targets)
    assert hypervisor.run_command("ovs-vsctl", "get", "port", ovs_port, "tag").strip() == "42"
    [port] = json.loads(
        hypervisor.run_command("bridge", "-json", "vlan", "show", "dev", bridge_port)
    )
    assert [vlan["vlan"] for vlan in port["vlans"] if "PVID" in vlan.get("flags", [])] == [43]
    stack.assert_clean()
