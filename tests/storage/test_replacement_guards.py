"""Replacement guards hold under a CLI that sends no outputs to `Check`, and in `Diff` alone."""

import re

import pytest

from lab.plugin import UNKNOWN, Plugin
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_resource,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    format_file_disk_xml,
    get_resource_states,
    set_properties,
)
from lab.project import PROJECT_ROOT

NETWORK_INTERFACE = "<interface type='network'><source network='net'/></interface>"
REPLACE_ON_ANY_CHANGE = {"replaceOnChanges": ["*"]}


@pytest.fixture
def plugin(hypervisor, tmp_path):
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        yield plugin


def get_resource_ids(stack):
    return {name: state["id"] for name, state in get_resource_states(stack).items()}


@pytest.mark.slow
def test_docs_state_oldest_tested_cli_version(stack):
    stack.use_oldest_cli()
    version = re.search(r"\d+\.\d+", stack.run_pulumi("version"))[0]
    assert f"Pulumi {version} or later" in (PROJECT_ROOT / "docs/install.md").read_text()


@pytest.mark.slow
def test_destructive_replacements_are_rejected_with_oldest_cli(stack, hypervisor):
    stack.use_oldest_cli()
    encryption = {"secretId": "${key.id}"}
    program = {
        "pool": declare_resource("Pool", name="pool", path="/var/lib/libvirt/pool"),
        "key": declare_resource("Secret", value="hush"),
        "data": declare_resource("Volume", REPLACE_ON_ANY_CHANGE, pool="${pool.id}", size="2MiB"),
        "locked": declare_resource("Volume", size="1MiB", format="raw", encryption=encryption),
        "scratch": declare_resource(
            "Volume", name="scratch", size="1MiB", format="raw", disposable=True
        ),
        "seed": declare_resource("CloudInitDisk", userData="#cloud-config\n"),
        "net": declare_resource("Network", name="net", mode="isolated"),
        "vm": declare_stopped_domain(
            disks=[{"volumeId": "${scratch.id}"}],
            cloudInitDiskId="${seed.id}",
            networkInterfaces=[{"networkId": "${net.id}"}],
        ),
    }
    deploy_program(stack, program)
    ids, objects = get_resource_ids(stack), hypervisor.list_objects()

    for name, change, expected in [
        ("pool", {"path": "/var/lib/libvirt/other"}, "would replace the pool, which contains"),
        ("key", {"usage": {"type": "iscsi", "name": "other"}}, "would lock"),
        ("data", {"size": "1MiB"}, "shrink"),
        ("scratch", {"format": "qcow2"}, "will read it as raw"),
        ("net", {"name": "other"}, "would replace the network, which is in use"),
    ]:
        changed_resource = dict(program[name])
        set_properties(changed_resource, **change)
        assert expected in deploy_program(stack, program | {name: changed_resource}, fails=True)
    assert "would replace the network" in stack.run_preview(fails=True)
    assert (get_resource_ids(stack), hypervisor.list_objects()) == (ids, objects)

    set_properties(program["seed"], name="other.iso")
    set_properties(program["scratch"], name="other", format="qcow2")
    deploy_program(stack, program)
    assert {
        name for name, resource_id in get_resource_ids(stack).items() if resource_id != ids[name]
    } == {"seed", "scratch"}
    stack.assert_clean()
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


def test_diff_requests_replacement_only_if_guard_passes(plugin, hypervisor):
    pool = plugin.create_resource("Pool", {"name": "pool", "path": "/var/lib/libvirt/pool"})
    key = plugin.create_resource("Secret", {"value": "hush"})
    volume_inputs = {"pool": "pool", "size": "1MiB", "format": "raw"}
    encrypted_volume = plugin.create_resource(
        "Volume", volume_inputs | {"encryption": {"secretId": key["id"]}}
    )
    disposable_volume = plugin.create_resource(
        "Volume", volume_inputs | {"name": "scratch", "disposable": True}
    )
    network = plugin.create_resource("Network", {"name": "net", "mode": "isolated"})
    define_domain(
        hypervisor, "vm", format_file_disk_xml(disposable_volume["id"]) + NETWORK_INTERFACE
    )
    guarded_changes = [
        (pool, {"path": "/var/lib/libvirt/other"}),
        (pool, {"path": UNKNOWN}),
        (key, {"usage": {"type": "iscsi", "name": "other"}}),
        (key, {"usage": UNKNOWN}),
        (network, {"name": "other"}),
        (network, {"name": UNKNOWN}),
        (disposable_volume, {"format": "qcow2"}),
        (disposable_volume, {"format": UNKNOWN}),
    ]

    def get_replacing_inputs(state, change):
        return list(plugin.call_diff(state, state["inputs"] | change).replaces)

    for state, change in [
        *guarded_changes,
        (encrypted_volume, {"name": "other"}),
        (encrypted_volume, {"pool": UNKNOWN}),
    ]:
        assert get_replacing_inputs(state, change) == [], change
    # If `host` changes, the same cascade deletes the network's domains first.
    assert get_replacing_inputs(network, {"host": UNKNOWN}) == ["host"]

    hypervisor.run_virsh("undefine", "vm")
    for state in (encrypted_volume, disposable_volume):
        plugin.delete_resource(state)
    for state, change in guarded_changes:
        assert get_replacing_inputs(state, change) == list(change)


@pytest.mark.parametrize("uses_oldest_cli", [pytest.param(True, marks=pytest.mark.slow), False])
def test_refresh_records_drift_that_cannot_be_reverted(stack, hypervisor, uses_oldest_cli):
    if uses_oldest_cli:
        stack.use_oldest_cli()
    program = {"disk": declare_resource("Volume", name="disk", size="1MiB")}
    deploy_program(stack, program)
    hypervisor.run_virsh("vol-resize", f"{DEFAULT_POOL_PATH}/disk", "2M")
    stack.run_refresh("--run-program")
    assert stack.get_resource_state("disk")["inputs"]["size"] == "2MiB"
    assert "shrink" in stack.run_up("--refresh", fails=True)
    set_properties(program["disk"], size="2MiB")
    deploy_program(stack, program)
    stack.assert_clean()


@pytest.mark.parametrize("uses_oldest_cli", [pytest.param(True, marks=pytest.mark.slow), False])
def test_delete_before_replace_cascade_deletes_only_disposable_volumes(
    stack, hypervisor, uses_oldest_cli
):
    if uses_oldest_cli:
        stack.use_oldest_cli()
    program = {
        "base": declare_resource("Volume", name="base", size="2MiB", disposable=True),
        "root": declare_resource("Volume", name="root", baseVolumeId="${base.id}", disposable=True),
        "data": declare_resource("Volume", REPLACE_ON_ANY_CHANGE, cloneFrom="${base.id}"),
        "vm": declare_stopped_domain(REPLACE_ON_ANY_CHANGE, disks=[{"volumeId": "${root.id}"}]),
    }
    deploy_program(stack, program)
    ids = get_resource_ids(stack)
    set_properties(program["base"], size="1MiB")
    stack.write_program(program)
    assert "would recreate the volume" in stack.run_preview(fails=True)
    stack.run_up()
    assert {
        name for name, resource_id in get_resource_ids(stack).items() if resource_id != ids[name]
    } == {"vm"}
    assert hypervisor.get_xml("volume", ids["root"]).findtext("capacity") == str(2**20)
    stack.assert_clean()
