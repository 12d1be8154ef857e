"""Refresh detects a virsh change to any input, and the next `up` reverts it."""

import re
from xml.etree import ElementTree

from lab.domain_variants import DOMAIN_INPUTS, collect_changes, declare_dependencies, select_variant
from lab.programs import declare_resource, deploy_program

STATE_ONLY_INPUTS = {"waitForIp", "ipFamily", "shutdownTimeout", "ipTimeout", "migration"}


def assert_paths_in_diff(drifted_paths, diff_paths):
    """A parent path also matches, because a list item whose key drifted is reported as a whole."""

    def is_in_diff(path):
        return any(
            path == diff_path or path.startswith((f"{diff_path}.", f"{diff_path}["))
            for diff_path in diff_paths
        )

    assert [path for path in drifted_paths if not is_in_diff(path)] == []


def test_drift_of_each_domain_input_is_detected_and_repaired(stack, hypervisor):
    resources = declare_dependencies()
    old, new = (
        declare_resource("Domain", **select_variant(DOMAIN_INPUTS, name), running=False)
        for name in ("old", "new")
    )
    del old["properties"]["networkInterfaces"][1]["waitForIp"]
    deploy_program(stack, resources | {"web": old})
    drifted_xml = hypervisor.run_virsh("dumpxml", "web", "--security-info")
    deploy_program(stack, resources | {"web": new})

    hypervisor.run_virsh("domrename renamed web; autostart web --disable")
    # A writable disk's source and format are not repaired: see domain/test_disk_drift.py.
    drifted_xml = re.sub(r"(<target dev='vd[abcg]' bus='virtio'/>)", r"\1<readonly/>", drifted_xml)
    drifted_xml = drifted_xml.replace("type='raw' cache='unsafe'", "type='qcow2' cache='unsafe'")
    hypervisor.define_object("domain", drifted_xml)
    hypervisor.run_virsh(
        "net-update", "net", "delete", "ip-dhcp-host", "<host name='two'/>", "--live", "--config"
    )
    stack.run_refresh()
    input_changes = collect_changes(DOMAIN_INPUTS)
    drifted = [
        path
        for path, change in input_changes.items()
        if change.new is not None and not set(path.split(".")) & STATE_ONLY_INPUTS
    ]
    drifted.remove("disks[6].format")
    assert_paths_in_diff(drifted, stack.get_planned_steps()["web"].diff)
    stack.run_up()
    repaired = ElementTree.fromstring(hypervisor.run_virsh("dumpxml", "renamed", "--security-info"))
    assert [
        path
        for path, change in input_changes.items()
        if change.xpath and repaired.find(change.xpath) is None
    ] == []
    stack.assert_clean()


NETWORK_DRIFT_CASES = {
    "mode": ("route", "mode='route'", "mode='nat'"),
    "bridge": ("br7", "name='br7'", "name='br8'"),
    "forwardDevices": (["eth7"], "'eth7'", "'eth8'"),
    "addresses": (["10.17.0.0/24", "fd00::/64"], "'fd00::1'", "'fd00::2'"),
    "domain": ("a.test", "name='a.test'", "name='b.test'"),
    "mtu": (1400, "1400", "1300"),
    "stp": (False, "stp='off'", "stp='on'"),
    "dhcp.ranges[0].end": ({"start": "10.17.0.9", "end": "10.17.0.90"}, "0.90'", "0.91'"),
    "dhcp.hosts[0].ip": ({"mac": "52:54:00:aa:00:01", "ip": "10.17.0.5"}, "0.5'", "0.6'"),
    "dhcp.leaseTime": ("2h", "'7200'", "'7300'"),
    "dhcp.bootFile": ("boot.0", "boot.0", "boot.1"),
    "dhcp.tftpRoot": ("/tmp", "'/tmp'", "'/run'"),
    "dns.localOnly": (True, "localOnly='yes'", "localOnly='no'"),
    "dns.forwarders[0].address": ({"domain": "c.test", "address": "10.17.0.53"}, "0.53'", "0.54'"),
    "dns.hosts[0].hostnames": ({"ip": "10.17.0.7", "hostnames": ["db"]}, ">db<", ">sql<"),
    "dns.srvs[0].port": (
        {"service": "a", "protocol": "tcp", "target": "db", "port": 389},
        "'389'",
        "'390'",
    ),
    "dns.txts[0].value": ({"name": "t", "value": "ours"}, "'ours'", "'theirs'"),
    "routes[0].metric": (
        {"cidr": "10.9.0.0/24", "gateway": "10.17.0.3", "metric": 77},
        "'77'",
        "'78'",
    ),
    "dnsmasqOptions": (["cache-size=9"], "size=9", "size=8"),
    "portGroups[0].default": ({"name": "g", "default": True}, " default='yes'", ""),
    "bandwidth.inbound.average": ("3MiB", "'3072'", "'3073'"),
}


def test_network_drift_is_repaired_and_restart_is_not_drift(stack, hypervisor):
    properties = {}
    for path, (value, _, _) in NETWORK_DRIFT_CASES.items():
        *parent_keys, name = path.partition("[")[0].split(".")
        parent = properties
        for key in parent_keys:
            parent = parent.setdefault(key, {})
        parent[name] = [value] if "[" in path else value
    deploy_program(
        stack, {"net": declare_resource("Network", name="net", autostart=True, **properties)}
    )
    expected_xml = drifted_xml = hypervisor.run_virsh("net-dumpxml", "net", "--inactive")
    hypervisor.run_virsh("net-destroy net; net-start net")
    stack.assert_clean()

    for _, declared_text, drifted_text in NETWORK_DRIFT_CASES.values():
        assert declared_text in drifted_xml
        drifted_xml = drifted_xml.replace(declared_text, drifted_text)
    hypervisor.define_object("network", drifted_xml)
    hypervisor.run_virsh("net-autostart", "net", "--disable")
    stack.run_refresh()
    assert set(stack.get_planned_steps()["net"].diff) == {*NETWORK_DRIFT_CASES, "autostart"}
    stack.run_up()
    assert hypervisor.run_virsh("net-dumpxml", "net", "--inactive") == expected_xml
    stack.assert_clean()
