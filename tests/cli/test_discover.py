"""The `discover` command and the provider functions that query a hypervisor."""

import json

import pytest

from lab import Process, Stack
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    import_from_file,
    set_properties,
)
from lab.project import require_artifact


def run_discover(*arguments, env=None):
    plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build")
    return json.loads(Process(plugin, "discover", *arguments, env=env).wait_for_output())


def declare_sample_resources():
    web = declare_stopped_domain(
        name="web 1",
        disks=[{"volumeId": "${root.id}"}],
        networkInterfaces=[{"networkId": "${net.id}"}],
        cloudInitDiskId="${seed.id}",
        graphics={"password": "hunter2"},
    )
    return {
        "net": declare_isolated_network(),
        "base": declare_resource("Volume", name="base.qcow2", size="8MiB"),
        "root": declare_resource("Volume", name="web-1", baseVolumeId="${base.id}"),
        "seed": declare_resource("CloudInitDisk", name="web_1.iso", userData="#cloud-config\n"),
        "web": web,
        "twin": declare_stopped_domain(name="web-1"),
    }


def test_discovered_resources_import_with_references(stack, hypervisor, tmp_path):
    resources = declare_sample_resources()
    reserved_interface = {"networkId": "${net.id}", "addresses": ["10.17.0.9"]}
    set_properties(
        resources["twin"],
        networkInterfaces=[reserved_interface, {"user": True, "mac": "02:00:00:00:00:01"}],
    )
    deploy_program(stack, resources)
    hypervisor.run_command(
        "qemu-img", "create", "-f", "vmdk", f"{DEFAULT_POOL_PATH}/foreign.vmdk", "1M"
    )
    listing = run_discover(hypervisor.uri)
    assert [entry["name"] for entry in listing["resources"]] == [
        "pool_default",
        "volume_base_qcow2",
        "volume_web_1",
        "cloudinitdisk_web_1_iso",
        "network_net",
        "domain_web_1",
        "domain_web_1_2",
    ]
    filtered_listing = run_discover(
        "--kind",
        "domain",
        "--kind",
        "pool",
        "--name",
        "web-*",
        env={"LIBVIRT_DEFAULT_URI": hypervisor.uri},
    )
    assert [entry["id"] for entry in filtered_listing["resources"]] == [
        get_resource_states(stack)["twin"]["id"]
    ]

    other_stack = Stack(tmp_path / "other", hypervisor.uri)
    program = import_from_file(other_stack, listing)
    web = program["domain_web_1"]["properties"]
    assert web["disks"] == [{"target": "vda", "volumeId": "${volume_web_1.id}"}]
    assert web["networkInterfaces"] == [{"networkId": "${network_net.id}"}]
    assert web["cloudInitDiskId"] == "${cloudinitdisk_web_1_iso.id}"
    assert web["graphics"] == {}
    assert program["volume_web_1"]["properties"]["baseVolumeId"] == "${volume_base_qcow2.id}"
    assert "name" not in program["domain_web_1_2"]["properties"]
    macs = [nic["mac"] for nic in program["domain_web_1_2"]["properties"]["networkInterfaces"]]
    assert macs == [
        program["network_net"]["properties"]["dhcp"]["hosts"][0]["mac"],
        "02:00:00:00:00:01",
    ]
    other_stack.assert_clean()


def build_invoke(function, **arguments):
    return {"fn::invoke": {"function": f"libvirt:{function}", "arguments": arguments}}


@pytest.mark.slow
def test_functions_query_host_given_as_argument(stack, hypervisor, tmp_path):
    nic = {
        "networkId": "${net.id}",
        "waitForIp": True,
        "addresses": ["10.17.0.9"],
        "hostname": "up",
    }
    deploy_program(
        stack,
        declare_sample_resources()
        | {"up": declare_booting_domain(name="up", networkInterfaces=[nic])},
    )
    ids = {name: state["id"] for name, state in get_resource_states(stack).items()}
    calls = {
        "domain": ("getDomain", {"name": "web 1"}),
        "running": ("getDomain", {"id": ids["up"]}),
        "network": ("getNetwork", {"name": "net"}),
        "pool": ("getPool", {"name": "default"}),
        "volume": ("getVolume", {"name": "default/web-1"}),
        "leases": ("getDhcpLeases", {"networkName": "net"}),
        "devices": ("getHostDevices", {"kind": "net"}),
        "domains": ("listDomains", {}),
        "networks": ("listNetworks", {}),
        "pools": ("listPools", {}),
        "volumes": ("listVolumes", {"pool": "default"}),
    }
    query_stack = Stack(tmp_path / "asking", None)
    variables = {
        name: build_invoke(function, host=hypervisor.uri, **arguments)
        for name, (function, arguments) in calls.items()
    }
    query_stack.write_program(
        {}, outputs={name: f"${{{name}}}" for name in calls}, variables=variables
    )
    query_stack.run_up()
    results = query_stack.get_outputs()
    assert (results["domain"]["id"], results["domain"]["memory"]) == (ids["web"], "64MiB")
    assert results["domain"]["disks"][0]["volumeId"] == ids["root"]
    assert "hunter2" not in json.dumps(results)
    assert results["running"]["ipAddress"] == "10.17.0.9"
    assert results["network"]["addresses"] == ["10.17.0.0/24"]
    assert results["pool"]["path"] == DEFAULT_POOL_PATH
    assert results["volume"]["baseVolumeId"] == ids["base"]
    [lease] = results["leases"]["leases"]
    assert (lease["ip"], lease["hostname"]) == ("10.17.0.9", "up")
    assert lease["mac"] == results["running"]["networkInterfaces"][0]["mac"]
    assert "lo" in [device["address"] for device in results["devices"]["devices"]]
    assert [(d["name"], d["running"]) for d in results["domains"]["domains"]] == [
        ("up", True),
        ("web 1", False),
        ("web-1", False),
    ]
    assert [network["id"] for network in results["networks"]["networks"]] == [ids["net"]]
    assert [pool["name"] for pool in results["pools"]["pools"]] == ["default"]
    assert [volume["id"] for volume in results["volumes"]["volumes"]] == [
        ids["base"],
        ids["root"],
        ids["seed"],
    ]
    assert not any(volume["incomplete"] for volume in results["volumes"]["volumes"])

    for function, arguments, message in [
        ("getDomain", {"name": "missing"}, "has no domain `missing`"),
        ("getVolume", {}, "is required, unless `id` is set"),
        ("getDhcpLeases", {"networkName": "missing"}, "has no network `missing`"),
    ]:
        query_stack.write_program(
            {}, variables={"x": build_invoke(function, host=hypervisor.uri, **arguments)}
        )
        assert message in query_stack.run_preview(fails=True)
