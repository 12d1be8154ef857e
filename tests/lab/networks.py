"""Queries of a hypervisor's networks and interfaces."""

from .hypervisor import Hypervisor


def get_network_entries(hypervisor: Hypervisor, network: str, xpath: str) -> list[dict[str, str]]:
    """The attributes of the elements at `xpath`. The live and persistent XML must agree."""
    persistent, live = (
        [
            element.attrib
            for element in hypervisor.get_xml("network", network, inactive).findall(xpath)
        ]
        for inactive in (True, False)
    )
    assert sorted(map(str, persistent)) == sorted(map(str, live))
    return persistent


def get_reserved_ips(hypervisor: Hypervisor, network: str) -> set[str]:
    return {host["ip"] for host in get_network_entries(hypervisor, network, "ip/dhcp/host")}


def query_dns(hypervisor: Hypervisor, server: str, name: str, record_type: str = "A") -> list[str]:
    """The answers of the DNS server at `server` for `name`."""
    return hypervisor.run_command(
        "dig", "+short", "+tries=5", "+time=1", f"@{server}", name, record_type
    ).splitlines()


def get_interface_index(hypervisor: Hypervisor, interface: str) -> str:
    """The ifindex of `interface`, which changes when the interface is recreated."""
    return hypervisor.run_command("cat", f"/sys/class/net/{interface}/ifindex")


def add_bridge(hypervisor: Hypervisor, name: str) -> None:
    hypervisor.run_command("ip", "link", "add", name, "up", "type", "bridge")
