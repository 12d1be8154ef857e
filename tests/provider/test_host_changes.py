"""Stacks whose URI changes, to an equivalent URI or to that of another hypervisor."""

import re
import shlex

import pytest

from lab import Stack
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    import_resources,
    set_properties,
)


def build_program():
    return {
        "pool": declare_resource("Pool", name="pool", path="/var/lib/libvirt/pool"),
        "data": declare_resource("Volume", name="data", size="1MiB", format="raw"),
        "seed": declare_resource("CloudInitDisk", name="seed", userData="#cloud-config\n"),
        "net": declare_isolated_network(),
        "vm": declare_stopped_domain(name="vm", disks=[{"volumeId": "${data.id}"}]),
    }


def get_resource_ids(stack):
    return {name: state["id"] for name, state in get_resource_states(stack).items()}


def get_planned_operations(stack):
    return {name: step.op for name, step in stack.get_planned_steps().items()}


def run_suggested_command(stack, output, command):
    """Runs the first `pulumi <command> …` that `output` suggests."""
    command_match = re.search(rf"`pulumi ({command} [^`]+)`", output)
    assert command_match, output
    stack.run_pulumi(*shlex.split(command_match[1]), "--yes")


@pytest.fixture
def other_host(hypervisors):
    return hypervisors()


@pytest.fixture
def conflicting_host(other_host, tmp_path):
    """A second hypervisor, with another stack's objects under the same names and paths."""
    deploy_program(Stack(tmp_path / "lookalike", other_host.uri), build_program())
    return other_host


def test_equivalent_uri_is_an_update_even_if_old_uri_is_unreachable(client, hypervisor):
    stack, proxy = client.stack, client.set_up_ssh(hypervisor, "kvm")
    resources = build_program()
    stack.set_config("libvirt:uri", "kvm")
    deploy_program(stack, resources)
    expected_ids = get_resource_ids(stack)
    stack.set_config("libvirt:uri", "qemu+ssh://kvm/system")
    assert get_planned_operations(stack) == {}

    proxy.is_dropping_traffic, proxy.connection_count = True, 0
    stack.set_config("libvirt:uri", hypervisor.uri)
    assert get_planned_operations(stack) == dict.fromkeys(resources, "update")
    stack.run_up()
    stack.run_refresh()
    assert proxy.connection_count == 0

    client.link_local_socket(hypervisor)
    for resource in resources.values():
        set_properties(resource, host="qemu:///system")
    stack.write_program(resources)
    assert get_planned_operations(stack) == dict.fromkeys(resources, "update")
    stack.run_up()
    assert get_resource_ids(stack) == expected_ids
    stack.assert_clean()


@pytest.mark.parametrize("setting", ["uri", pytest.param("variable", marks=pytest.mark.slow)])
def test_changed_default_host_is_rejected_and_not_modified(
    setting, client, hypervisor, conflicting_host
):
    stack, initial_objects = client.stack, hypervisor.list_objects()

    def set_default_host(target):
        if setting == "uri":
            stack.set_config("libvirt:uri", target.uri)
        else:
            stack.env["LIBVIRT_DEFAULT_URI"] = target.uri

    set_default_host(hypervisor)
    deploy_program(stack, build_program())
    expected_ids, objects = get_resource_ids(stack), hypervisor.list_objects()
    set_default_host(conflicting_host)
    for output in stack.run_preview(fails=True), stack.run_up("--continue-on-error", fails=True):
        assert f"was last seen on {hypervisor.uri}, and is not on {conflicting_host.uri}" in output
    stack.run_refresh()
    assert get_resource_ids(stack) == expected_ids
    assert hypervisor.list_objects() == objects

    stack.run_destroy()
    assert hypervisor.list_objects() == initial_objects
    assert conflicting_host.list_objects() == objects
    deploy_program(stack, {})
    stack.assert_clean()


def test_resource_is_pinned_or_replaced_after_default_host_change(stack, hypervisor, other_host):
    resources = {"data": build_program()["data"], "net": declare_isolated_network()}
    deploy_program(stack, resources)
    stack.set_config("libvirt:uri", other_host.uri)
    set_properties(resources["data"], host=hypervisor.uri)
    run_suggested_command(stack, deploy_program(stack, resources, fails=True), "up --replace")
    assert hypervisor.list_objects() == {"pool": ["default"], "volume": ["default/data"]}
    assert other_host.list_objects() == {"pool": ["default"], "network": ["net"]}
    stack.assert_clean()


def test_host_change_migrates_the_domain_and_replaces_what_it_uses(stack, hypervisor, other_host):
    resources = build_program()
    deploy_program(stack, resources)
    objects, uuid = hypervisor.list_objects(), hypervisor.run_virsh("domuuid", "vm")
    for resource in resources.values():
        set_properties(resource, host=other_host.uri)
    stack.write_program(resources)
    assert get_planned_operations(stack) == dict.fromkeys(resources, "replace") | {"vm": "update"}
    stack.run_up()
    assert (other_host.list_objects(), other_host.run_virsh("domuuid", "vm")) == (objects, uuid)
    assert hypervisor.list_objects() == {"pool": ["default"]}

    # `--replace` gives new objects on the host instead.
    for resource in resources.values():
        set_properties(resource, host=hypervisor.uri)
    urns = [get_resource_states(stack)[name]["urn"] for name in ("vm", "data")]
    deploy_program(stack, resources, *(f"--replace={urn}" for urn in urns))
    assert hypervisor.list_objects() == objects
    assert hypervisor.run_virsh("domuuid", "vm") != uuid
    assert other_host.list_objects() == {"pool": ["default"]}
    stack.assert_clean()


def test_name_conflict_on_new_host_fails_before_delete(stack, hypervisor, conflicting_host):
    network = declare_isolated_network()
    deploy_program(stack, {"net": network})
    set_properties(network, host=conflicting_host.uri)
    assert "has another network named `net`" in deploy_program(stack, {"net": network}, fails=True)
    assert hypervisor.list_objects()["network"] == ["net"]

    set_properties(network, name="net2", addresses=["10.18.0.0/24"])
    deploy_program(stack, {"net": network})
    assert "network" not in hypervisor.list_objects()
    assert conflicting_host.list_objects()["network"] == ["net", "net2"]
    stack.assert_clean()


def test_uri_that_resolves_to_another_host_modifies_nothing(client, hypervisor, conflicting_host):
    stack, resources = client.stack, build_program()
    client.link_local_socket(hypervisor)
    stack.set_config("libvirt:uri", "qemu:///system")
    deploy_program(stack, resources)
    expected_ids, objects = get_resource_ids(stack), conflicting_host.list_objects()

    client.link_local_socket(conflicting_host)
    set_properties(resources["data"], size="2MiB")
    error_output = f"now resolves to the machine `{conflicting_host.run_virsh('hostname')}`"
    assert error_output in deploy_program(stack, resources, fails=True)
    assert error_output in stack.run_refresh(fails=True)
    assert error_output in stack.run_destroy("--continue-on-error", fails=True)
    assert get_resource_ids(stack) == expected_ids
    assert conflicting_host.list_objects() == objects
    assert conflicting_host.get_path(f"{DEFAULT_POOL_PATH}/data").stat().st_size == 2**20

    # `seed` is removed from the state, and the others get the original hypervisor as `host`.
    del resources["seed"]
    for resource in resources.values():
        set_properties(resource, host=hypervisor.uri)
    run_suggested_command(stack, deploy_program(stack, resources, fails=True), "state delete")
    stack.run_up()
    assert get_resource_ids(stack) == {name: expected_ids[name] for name in resources}
    assert conflicting_host.list_objects() == objects
    stack.assert_clean()


def test_resource_on_unreachable_host_stays_in_state_until_state_delete(
    stack, hypervisor, other_host
):
    deploy_program(stack, {"net": declare_isolated_network()})
    expected_ids = get_resource_ids(stack)
    hypervisor.stop_daemon()
    assert "could not connect" in stack.run_refresh(fails=True)
    stack.set_config("libvirt:uri", other_host.uri)
    output = stack.run_up(fails=True)
    assert get_resource_ids(stack) == expected_ids

    run_suggested_command(stack, output, "state delete")
    stack.run_up()
    assert other_host.list_objects()["network"] == ["net"]
    stack.assert_clean()


def test_hostname_change_keeps_host_identity(stack, hypervisor):
    deploy_program(stack, {"net": declare_isolated_network()})
    hypervisor.run_command("hostname", "renamed")
    hypervisor.run_virsh("net-destroy", "net")
    hypervisor.run_virsh("net-undefine", "net")
    stack.run_refresh()
    assert get_resource_ids(stack) == {}
    stack.run_up()
    assert hypervisor.list_objects()["network"] == ["net"]
    stack.assert_clean()


def test_volume_on_cloned_host_is_not_treated_as_the_original(stack, hypervisor, hypervisors):
    cloned_host = hypervisors(has_default_pool=False)
    cloned_host.define_object("pool", hypervisor.run_virsh("pool-dumpxml", "default"))
    cloned_host.run_virsh("pool-start", "default")
    cloned_host.run_virsh("vol-create-as", "default", "data", "1M")
    data_volume = build_program()["data"]
    deploy_program(stack, {"data": data_volume})
    set_properties(data_volume, host=cloned_host.uri)
    assert "has another volume named" in deploy_program(stack, {"data": data_volume}, fails=True)

    deploy_program(stack, {})
    assert "volume" not in hypervisor.list_objects()
    assert cloned_host.list_objects()["volume"] == ["default/data"]
    stack.assert_clean()


def test_host_change_after_domain_migration_is_an_update(stack, hypervisor, other_host):
    domain = declare_stopped_domain(name="vm")
    deploy_program(stack, {"vm": domain})
    expected_ids = get_resource_ids(stack)
    other_host.define_object("domain", hypervisor.run_virsh("dumpxml", "vm"))
    hypervisor.run_virsh("undefine", "vm")
    set_properties(domain, host=other_host.uri)
    stack.write_program({"vm": domain})
    assert get_planned_operations(stack) == {"vm": "update"}
    stack.run_up()
    assert get_resource_ids(stack) == expected_ids
    stack.assert_clean()


def test_import_id_accepts_host_prefix(stack, hypervisor, conflicting_host):
    objects = conflicting_host.list_objects()
    resources = {}
    import_ids = {"Pool": "pool", "Volume": "default/data", "Network": "net", "Domain": "vm"}
    for kind, import_id in import_ids.items():
        resources |= import_resources(
            stack, kind, {kind.lower(): f"{conflicting_host.uri}#{import_id}"}
        )
    assert {resource["properties"]["host"] for resource in resources.values()} == {
        conflicting_host.uri
    }
    deploy_program(stack, resources)
    assert conflicting_host.list_objects() == objects
    assert hypervisor.list_objects() == {"pool": ["default"]}
    stack.assert_clean()


def test_import_from_wrong_default_host_never_deletes_the_object(
    stack, hypervisor, conflicting_host
):
    hypervisor.define_object("network", "<network><name>net</name></network>")
    network = declare_resource(
        "Network", {"import": "net"}, host=conflicting_host.uri, name="net", mode="isolated"
    )
    output = deploy_program(stack, {"net": network}, fails=True)
    assert f"was imported from {hypervisor.uri}" in output

    run_suggested_command(stack, output, "state delete")
    network["options"] = {"import": f"{conflicting_host.uri}#net"}
    deploy_program(stack, {"net": network})
    assert hypervisor.list_objects()["network"] == ["net"]
    assert get_resource_ids(stack) == {"net": conflicting_host.run_virsh("net-uuid", "net")}
    stack.assert_clean()
