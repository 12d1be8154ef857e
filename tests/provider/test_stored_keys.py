"""Each private key and marker in `stored/keys-*.json` still has its effect.

A misread key is treated as absent, without an error, so each assertion has another result
without the key that its comment names. `stored/key_scenarios.py` describes the fixtures.
"""

import json

import pytest

from lab.disk_io import read_marker_after_restart
from lab.plugin import Plugin, RequestRejectedError
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    define_domain,
    deploy_program,
    format_file_disk_xml,
)
from lab.storage import create_loop_device
from stored.key_scenarios import OTHER_URI_PLACEHOLDER, SHARED_POOL_PATH, mount_shared_directory
from stored.snapshot import FIXTURE_DIRECTORY, restore_objects, restore_snapshot


def parametrize_fixtures(scenario):
    """Runs a test with each version's fixture of `scenario`."""
    files = sorted(FIXTURE_DIRECTORY.glob(f"keys-*-{scenario}.json"))
    assert files, f"the scenario {scenario} has no fixture: run `make stored`"
    fixtures = [pytest.param(json.loads(file.read_text()), id=file.stem) for file in files]
    return pytest.mark.parametrize("fixture", fixtures)


def restore_states(fixture, hypervisor, other_uri=""):
    """Restores the objects, and returns each resource's state by name, as the engine sends it."""

    def convert_secret(value):
        return Plugin.wrap_secret(json.loads(value["plaintext"])) if "plaintext" in value else value

    text = restore_objects(fixture, hypervisor).replace(OTHER_URI_PLACEHOLDER, other_uri)
    resources = json.loads(text, object_hook=convert_secret)["deployment"]["resources"]
    return {state["urn"].rpartition("::")[2]: state for state in resources}


def get_inputs(fixture, name, /, **overrides):
    return fixture["program"][name]["properties"] | overrides


class UpdatingPlugin(Plugin):
    def update_resource(self, state, inputs):
        """Calls Check and Update."""
        stored = {"old_inputs": state["inputs"], "olds": state["outputs"]}
        checked = self.check_update(state, inputs)
        self._call_rpc("Update", urn=state["urn"], id=state["id"], news=checked, **stored)

    def get_replacing_paths(self, state, inputs):
        """Calls Check and Diff, and returns the paths that require a replacement."""
        diffs = self.call_diff(state, self.check_update(state, inputs)).detailedDiff
        return [path for path, diff in diffs.items() if "REPLACE" in diff.Kind.Name(diff.kind)]


@pytest.fixture
def hypervisor(hypervisors):
    """The fixtures have their own pool at the path of the pool `default`."""
    return hypervisors(has_default_pool=False)


@pytest.fixture
def plugin(hypervisor, tmp_path):
    with UpdatingPlugin(tmp_path, hypervisor.uri) as plugin:
        yield plugin


@parametrize_fixtures("interrupted-creates")
def test_interrupted_creates_are_completed_or_replaced(fixture, hypervisor, plugin):
    states = restore_states(fixture, hypervisor)

    # __unseen
    inputs = get_inputs(fixture, "undefined")
    assert plugin.get_replacing_paths(states["undefined"], inputs) == ["id"]
    # __startOwed, __autostartOwed
    plugin.update_resource(states["defined"], get_inputs(fixture, "defined"))
    assert hypervisor.run_virsh("net-list", "--name", "--autostart") == "defined"
    # The `unfinished` marker. An import reads it only for a volume that this run has not checked.
    partial = states["partial"]
    with pytest.raises(RequestRejectedError, match="is partially written"):
        plugin.read_resource(partial | {"inputs": {}, "outputs": {}})
    # __incomplete
    assert plugin.get_replacing_paths(partial, get_inputs(fixture, "partial")) == ["source"]


@parametrize_fixtures("external-changes")
def test_imports_takeover_and_drift_are_recognized(fixture, hypervisor, plugin):
    states = restore_states(fixture, hypervisor)

    # __imported
    imported, inputs = states["imported"], get_inputs(fixture, "imported")
    assert "name" not in inputs
    assert plugin.check_update(imported, inputs)["name"] == "plain"
    # __adopted
    assert plugin.get_replacing_paths(imported, inputs | {"source": "image.raw"}) == []
    # __locked
    encryption = {"secretId": "c223f9a0-c523-433e-b6b8-ae08d114f102"}
    inputs = get_inputs(fixture, "locked", encryption=encryption)
    assert plugin.get_replacing_paths(states["locked"], inputs) == []
    # __takenOver
    with pytest.raises(RequestRejectedError, match=r"disks: lacks .* would remove"):
        plugin.check_update(states["legacy"], get_inputs(fixture, "legacy", disks=[]))
    # __drift
    with pytest.raises(RequestRejectedError, match=f"disks: .*{DEFAULT_POOL_PATH}/data"):
        plugin.check_update(states["drifted"], get_inputs(fixture, "drifted"))


@parametrize_fixtures("interrupted-updates")
def test_interrupted_domain_updates_are_resumed(fixture, hypervisor, plugin):
    states = restore_states(fixture, hypervisor)

    # @restart
    with pytest.raises(RequestRejectedError, match="`restartPolicy`"):
        plugin.check_update(
            states["deferred"], get_inputs(fixture, "deferred", restartPolicy="fail")
        )
    # detached: it lists the disk `removed`, so only `manual` prevents the restart.
    hypervisor.run_virsh("attach-disk", "deferred", f"{DEFAULT_POOL_PATH}/manual", "vdb", "--live")
    with pytest.raises(RequestRejectedError, match=f"guest has `{DEFAULT_POOL_PATH}/manual`"):
        plugin.check_update(
            states["deferred"], get_inputs(fixture, "deferred", restartPolicy="restart")
        )
    hypervisor.run_virsh("destroy", "deferred")

    # before, @inputs, @plugs, @moves. With `fail`, the update cannot apply them by a restart.
    plugin.update_resource(states["live"], get_inputs(fixture, "live", restartPolicy="fail"))
    live = hypervisor.get_xml("domain", "live", inactive=False)
    assert live.findtext("title") == "resumed"
    assert [source.get("file") for source in live.findall("devices/disk/source")] == [
        f"{DEFAULT_POOL_PATH}/added"
    ]
    assert live.find("devices/interface/source").get("network") == "b"

    # startOwed
    assert hypervisor.run_virsh("domstate", "stopped") == "shut off"
    plugin.update_resource(states["stopped"], get_inputs(fixture, "stopped"))
    assert hypervisor.run_virsh("domstate", "stopped") == "running"


@parametrize_fixtures("volume-history")
def test_volume_renames_are_distinguished_from_removals(fixture, hypervisor, tmp_path):
    states = restore_states(fixture, hypervisor)

    def delete_volume(name, declared_name):
        """Deletes `name` in a new run whose program has only the Volume `declared_name`."""
        with Plugin(tmp_path, hypervisor.uri) as plugin:
            plugin.check_update(states[declared_name], get_inputs(fixture, declared_name))
            plugin.delete_resource(states[name])

    # successor
    with pytest.raises(RequestRejectedError, match="the Volume `new` was added"):
        delete_volume("old", declared_name="redeclared")
    # managedSince
    with pytest.raises(RequestRejectedError, match="the Volume `latest` was added"):
        delete_volume("undeclared", declared_name="latest")
    # __initialMtime
    delete_volume("unmodified", declared_name="latest")
    # __managedSince
    delete_volume("latest", declared_name="redeclared")
    # declaredAt
    delete_volume("redeclared", declared_name="undeclared")
    remaining = ["images/new", "images/old", "images/undeclared"]
    assert hypervisor.list_objects()["volume"] == remaining


@parametrize_fixtures("extended-partition")
def test_stale_data_in_extended_partition_is_not_exposed(fixture, hypervisor, plugin):
    create_loop_device(hypervisor)
    state = restore_states(fixture, hypervisor)["data"]
    with hypervisor.get_path(state["id"]).open("r+b") as partition:
        partition.seek(20 * MIB)
        partition.write(b"stale")

    # __exposedBytes
    with pytest.raises(RequestRejectedError, match="the added range contains data"):
        plugin.update_resource(state, get_inputs(fixture, "data", size="22MiB"))


@parametrize_fixtures("shared-volume")
def test_domain_on_sharing_host_blocks_delete(fixture, hypervisor, hypervisors, plugin, tmp_path):
    other = hypervisors(has_default_pool=False)
    mount_shared_directory(tmp_path / "shared", hypervisor, other)
    state = restore_states(fixture, hypervisor, other.uri)["data"]
    other.run_virsh("pool-create-as", "shared", "dir", "--target", SHARED_POOL_PATH)
    define_domain(other, "foreign", format_file_disk_xml(state["id"]))

    # __sharingHosts
    with pytest.raises(RequestRejectedError, match=r"in use by .*`foreign`"):
        plugin.delete_resource(state)


@parametrize_fixtures("unfinished-move")
@pytest.mark.parametrize("name", ["moved", "data"])
def test_unfinished_move_is_finished_or_reverted(fixture, hypervisor, stack, name):
    restore_snapshot(fixture, stack, hypervisor)
    data = declare_resource("Volume", **get_inputs(fixture, "data", name=name))
    deploy_program(stack, fixture["program"] | {"data": data})
    assert hypervisor.list_objects()["volume"] == [f"images/{name}"]
    assert read_marker_after_restart(hypervisor, "vm") == "stored"
    hypervisor.run_virsh("destroy", "vm")
    stack.assert_clean()
