"""A Network never makes libvirt create a bridge whose name is in use."""

import pytest

from lab.networks import add_bridge, get_interface_index
from lab.plugin import UNKNOWN, Plugin, RequestRejectedError
from lab.programs import (
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    set_properties,
)

pytestmark = pytest.mark.version_dependent

INTERFACE_EXISTS = "already has an interface of that name"
INTERFACE_MISSING = "does not exist"
FIRST_INTERFACE_PREFIX = "networkInterfaces[0]:"
LONG_NAME = "br-0123456789ab"
SUBNETS = ["10.17.0.0/24"]


def build_fragment(bridge):
    return f"<network><bridge name='{bridge}'/></network>"


def describe_interface(hypervisor, name):
    """Returns the index, flags and addresses of the interface `name`."""
    flags = hypervisor.run_command("cat", f"/sys/class/net/{name}/flags")
    return (
        get_interface_index(hypervisor, name),
        flags,
        hypervisor.run_command("ip", "-4", "-o", "addr", "show", name),
    )


@pytest.fixture
def host_bridge(hypervisor):
    """The host's own `br0`, which must be unchanged at the end of the test."""
    add_bridge(hypervisor, "br0")
    hypervisor.run_command("ip", "addr", "add", "10.99.0.1/24", "dev", "br0")
    expected = describe_interface(hypervisor, "br0")
    yield
    assert describe_interface(hypervisor, "br0") == expected


@pytest.mark.usefixtures("host_bridge")
def test_create_rejects_name_of_host_bridge(stack, hypervisor):
    program = {
        "default-mode": declare_resource("Network", bridge="br0", addresses=SUBNETS),
        "stopped": declare_resource("Network", mode="isolated", bridge="br0", running=False),
        "fragment": declare_resource("Network", mode="isolated", extraXml=build_fragment("br0")),
        "alias": declare_resource("Network", mode="isolated", extraXml=build_fragment("br0:1")),
    }
    error_output = deploy_program(stack, program, "--continue-on-error", fails=True)
    assert error_output.count(INTERFACE_EXISTS) >= 3
    assert "cannot contain `:`" in error_output
    assert "network" not in hypervisor.list_objects()

    network = program["default-mode"]
    stack.write_program({"net": network})
    error_output = stack.run_preview(fails=True)
    assert INTERFACE_EXISTS in error_output
    assert "set `mode` to `bridge` and remove `addresses`" in error_output
    set_properties(network, mode="bridge", addresses=None)
    deploy_program(stack, {"net": network})
    stack.assert_clean()
    stack.run_destroy()


@pytest.mark.usefixtures("host_bridge")
@pytest.mark.parametrize(
    ("inputs", "change"),
    [
        ({"mode": "isolated"}, {"bridge": "br0"}),
        ({"mode": "isolated"}, {"bridge": "br0", "addresses": UNKNOWN}),
        pytest.param(
            {"mode": "isolated"},
            {"bridge": "br0", "restartPolicy": "defer"},
            marks=pytest.mark.slow,
        ),
        ({"mode": "isolated"}, {"extraXml": build_fragment("br0")}),
        pytest.param(
            {"mode": "isolated", "running": False}, {"bridge": "br0"}, marks=pytest.mark.slow
        ),
        ({"mode": "bridge", "bridge": "br0"}, {"mode": "isolated"}),
        pytest.param(
            {"mode": "bridge", "bridge": "br0"},
            {"mode": "nat", "addresses": SUBNETS},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_update_rejects_name_of_host_bridge(hypervisor, tmp_path, inputs, change):
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        state = plugin.create_resource("Network", inputs)
        with pytest.raises(RequestRejectedError, match=INTERFACE_EXISTS):
            plugin.check_update(state, state["inputs"] | change)


def test_start_is_rejected_if_host_interface_has_the_bridge_name(stack, hypervisor):
    network = declare_resource("Network", mode="isolated", running=False, autostart=False)
    deploy_program(stack, {"net": network})
    add_bridge(hypervisor, "virbr0")
    expected = describe_interface(hypervisor, "virbr0")
    for change in ({"autostart": True}, {"autostart": False, "running": True}):
        set_properties(network, **change)
        stack.write_program({"net": network})
        assert INTERFACE_EXISTS in stack.run_preview(fails=True)
    set_properties(network, bridge="other")
    deploy_program(stack, {"net": network})
    stack.assert_clean()
    stack.run_destroy()
    assert describe_interface(hypervisor, "virbr0") == expected


@pytest.mark.usefixtures("host_bridge")
def test_rollback_does_not_start_persistent_definition_with_host_bridge(stack, hypervisor):
    network = declare_resource(
        "Network", name="net", mode="isolated", bridge="own", addresses=SUBNETS
    )
    deploy_program(stack, {"net": network})
    persistent_xml = hypervisor.run_virsh("net-dumpxml", "net", "--inactive")
    hypervisor.define_object("network", persistent_xml.replace("'own'", "'br0'"))
    set_properties(network, mtu=1400)
    assert INTERFACE_EXISTS in deploy_program(stack, {"net": network}, fails=True)

    # The subnet of br0 fails the start, and the rollback finds br0 in the persistent definition.
    set_properties(network, bridge="other", addresses=["10.99.0.0/24"])
    error_output = deploy_program(stack, {"net": network}, fails=True)
    assert "The rollback failed too" in error_output
    assert INTERFACE_EXISTS in error_output
    set_properties(network, addresses=SUBNETS)
    deploy_program(stack, {"net": network})
    stack.assert_clean()
    stack.run_destroy()


def test_only_replacement_may_reuse_bridge_of_another_network(stack, hypervisor):
    hypervisor.define_object(
        "network", "<network><name>theirs</name><bridge name='taken'/></network>"
    )
    network = declare_resource(
        "Network", {"deleteBeforeReplace": True}, mode="isolated", bridge="taken"
    )
    stack.write_program({"net": network})
    assert "the network `theirs`" in stack.run_preview(fails=True)
    set_properties(network, bridge="own")
    deploy_program(stack, {"net": network})
    stack.run_preview("--replace", get_resource_states(stack)["net"]["urn"])

    set_properties(network, bridge="taken")
    stack.write_program({"net": network})
    assert "the network `theirs`" in stack.run_preview(fails=True)
    set_properties(network, bridge="own", name="renamed")
    stack.write_program({"net": network})
    assert stack.get_planned_steps()["net"].op == "replace"
    stack.run_up()
    stack.assert_clean()


@pytest.mark.parametrize(
    ("drivers", "name"),
    [(["interface", "storage"], "br-01234567"), (["interface"], LONG_NAME)],
)
def test_interface_lookup_works_without_interface_driver(hypervisors, tmp_path, drivers, name):
    hypervisor = hypervisors(has_default_pool=False)
    hypervisor.remove_drivers(drivers)
    hypervisor.run_virsh("iface-list", fails=True)
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        with pytest.raises(RequestRejectedError, match="has no interface"):
            plugin.create_resource("Network", {"mode": "bridge", "bridge": name})
        plugin.delete_resource(
            plugin.create_resource("Network", {"mode": "isolated", "bridge": name})
        )

        add_bridge(hypervisor, name)
        expected = describe_interface(hypervisor, name)
        with pytest.raises(RequestRejectedError, match=INTERFACE_EXISTS):
            plugin.create_resource("Network", {"mode": "isolated", "bridge": name})
        plugin.delete_resource(
            plugin.create_resource("Network", {"mode": "bridge", "bridge": name})
        )
    assert describe_interface(hypervisor, name) == expected
    assert hypervisor.run_virsh("net-list", "--all", "--name") == ""
    if "storage" not in drivers:
        assert hypervisor.list_objects() == {}


def test_domain_starts_on_altname_of_host_interface(stack, hypervisor):
    add_bridge(hypervisor, "br0")
    hypervisor.run_command("ip", "link", "property", "add", "dev", "br0", "altname", "uplink")
    domain = declare_resource("Domain", name="vm", memory="64MiB", shutdownTimeout="0s")
    set_properties(domain, networkInterfaces=[{"bridge": "uplink"}])
    assert INTERFACE_MISSING not in deploy_program(stack, {"vm": domain})
    assert "vnet" in hypervisor.run_command("ls", "/sys/class/net/br0/brif")
    stack.assert_clean()


def test_preview_of_new_domain_rejects_vlan_on_isolated_network(stack):
    network = declare_resource("Network", name="net", mode="isolated")
    deploy_program(stack, {"net": network})
    domain = declare_stopped_domain(
        networkInterfaces=[{"networkId": "${net.id}", "vlan": {"tags": [5]}}]
    )
    stack.write_program({"net": network, "vm": domain})
    assert "networkInterfaces[0].vlan: " in stack.run_preview(fails=True)


@pytest.mark.parametrize("drivers", [[], pytest.param(["interface"], marks=pytest.mark.slow)])
def test_missing_host_interface_of_domain_is_reported(stack, hypervisor, drivers):
    hypervisor.remove_drivers(drivers)
    add_bridge(hypervisor, "br0")
    expected_error = f"the host's interface `typo` {INTERFACE_MISSING}"
    domain = declare_resource("Domain", name="vm", memory="64MiB", shutdownTimeout="0s")
    for source in ("bridge", "macvtap"):
        set_properties(domain, networkInterfaces=[{source: "typo"}])
        stack.write_program({"vm": domain})
        assert f"{FIRST_INTERFACE_PREFIX} {expected_error}" in stack.run_preview()
        assert f"{FIRST_INTERFACE_PREFIX} {expected_error}" in stack.run_up(fails=True)
        assert "domain" not in hypervisor.list_objects()

    set_properties(domain, networkInterfaces=[{"bridge": "br0"}])
    assert FIRST_INTERFACE_PREFIX not in deploy_program(
        stack, {"vm": domain}, "--skip-preview=false"
    )
    expected = (
        hypervisor.run_virsh("dumpxml", "vm"),
        hypervisor.run_virsh("dumpxml", "vm", "--inactive"),
    )
    for restarting_change in ({}, {"maxVcpu": 2}):
        mistyped_inputs = domain["properties"] | {"networkInterfaces": [{"bridge": "typo"}]}
        stack.write_program(
            {"vm": declare_resource("Domain", **mistyped_inputs | restarting_change)}
        )
        assert expected_error in stack.run_preview()
        assert expected_error in stack.run_up(fails=True)
        assert hypervisor.run_virsh("dumpxml", "vm") == expected[0]
        assert hypervisor.run_virsh("dumpxml", "vm", "--inactive") == expected[1]
    deploy_program(stack, {"vm": domain})
    stack.assert_clean()


def test_unverifiable_host_interface_causes_warning(stack, hypervisor):
    hypervisor.remove_drivers(["interface", "storage"])
    expected_warning = f"has an interface `{LONG_NAME}`; install libvirt's interface driver"
    stack.write_program(
        {"vm": declare_resource("Domain", networkInterfaces=[{"bridge": LONG_NAME}])}
    )
    assert expected_warning in stack.run_preview()
    network = declare_resource("Network", mode="bridge", bridge=LONG_NAME)
    assert expected_warning in deploy_program(stack, {"net": network})
    stack.assert_clean()
