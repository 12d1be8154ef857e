"""Every Domain input reaches libvirt with the change impact in the schema, or is rejected."""

import json
import re
from xml.etree import ElementTree

from lab.domain_variants import DOMAIN_INPUTS, collect_changes, declare_dependencies, select_variant
from lab.networks import get_network_entries
from lab.programs import declare_resource, deploy_program, import_resources, set_properties
from lab.project import PROJECT_ROOT

PREVIEW_LABELS = {"none": "no interruption", "live": "live", "a restart": "needs a restart"}


def get_schema_impacts():
    """Maps the path of each leaf input, without indices, to its change impact in the schema."""
    schema = json.loads((PROJECT_ROOT / "schema.json").read_text())

    def walk_properties(properties, path, parent_impact):
        for name, property in properties.items():
            impact = re.search(r"Cost of [^:]*: ([^.]*)\.", property["description"])[1]
            impact = parent_impact if impact.startswith("that of") else impact
            reference = property.get("items", property).get("$ref", "").removeprefix("#/types/")
            if nested_properties := schema["types"].get(reference, {}).get("properties"):
                yield from walk_properties(nested_properties, f"{path}{name}.", impact)
            else:
                yield path + name, impact

    return dict(
        walk_properties(
            schema["resources"]["libvirt:index/domain:Domain"]["inputProperties"], "", None
        )
    )


def test_each_input_change_has_impact_declared_in_schema(stack, hypervisor):
    resources = declare_dependencies()
    initial_inputs = {
        "name": "web",
        "memory": "64MiB",
        "maxMemory": "128MiB",
        "maxVcpu": 4,
        "graphics": {"password": "first"},
        "cloudInitDiskId": "${seed.id}",
    }
    deploy_program(stack, resources | {"web": declare_resource("Domain", **initial_inputs)})
    # The restart is deferred, so the persistent definition can use features that this host lacks.
    old = declare_resource(
        "Domain", **select_variant(DOMAIN_INPUTS, "old"), restartPolicy="defer", running=True
    )
    deploy_program(stack, resources | {"web": old})
    stack.assert_clean()

    new = declare_resource(
        "Domain", **select_variant(DOMAIN_INPUTS, "new"), restartPolicy="restart"
    )
    stack.write_program(resources | {"web": new})
    previewed = dict(
        re.findall(r"([\w.\[\]]+): (no interruption|live|needs a restart)", stack.run_preview())
    )
    impacts, input_changes = get_schema_impacts(), collect_changes(DOMAIN_INPUTS)
    schema_paths = {path: re.sub(r"\[\d+\]", "", path) for path in input_changes}
    # Unsetting one of several mutually exclusive inputs is not reported as a separate change.
    assigned_paths = [path for path, change in input_changes.items() if change.new is not None]
    # These interfaces are not in the live definition yet, so their source cannot change live.
    source_inputs = enumerate(["networkId", "networkName", "bridge"])
    restart_overrides = {
        f"networkInterfaces[{index}].{name}": "needs a restart" for index, name in source_inputs
    }
    expected = {path: PREVIEW_LABELS[impacts[schema_paths[path]]] for path in assigned_paths}
    assert {path: previewed.get(path) for path in assigned_paths} == expected | restart_overrides
    assert previewed["restartPolicy"] == PREVIEW_LABELS[impacts["restartPolicy"]]

    set_properties(new, running=False)
    stack.write_program(resources | {"web": new})
    assert f"running: {PREVIEW_LABELS[impacts['running']]}" in stack.run_preview()
    stack.run_up()
    persistent_xml = ElementTree.fromstring(
        hypervisor.run_virsh("dumpxml", "renamed", "--security-info")
    )
    assert [
        path
        for path, change in input_changes.items()
        if change.xpath and persistent_xml.find(change.xpath) is None
    ] == []
    assert get_network_entries(hypervisor, "net", "ip/dhcp/host") == [
        {"mac": "52:54:00:aa:00:02", "name": "two", "ip": "10.17.0.9"}
    ]
    assert hypervisor.run_virsh("list", "--all", "--autostart", "--name") == "renamed"
    assert persistent_xml.findtext("on_crash") == "destroy"
    stack.assert_clean()

    for path, value in {
        "arch": "i686",
        "host": "qemu+unix:///system?socket=/nowhere",
        "type": "kvm",
    }.items():
        changed = declare_resource("Domain", **new["properties"] | {path: value})
        if path == "arch":
            # Debian 13's `ovmf` has no firmware for i686, so the preview would fail.
            set_properties(changed, firmware="bios", secureBoot=False, nvram=None)
        stack.write_program(resources | {"web": changed})
        if path == "arch":
            step = stack.get_planned_steps()["web"]
            assert (step.op, step.diff["arch"]) == ("replace", "add-replace")
        else:
            assert {"host": "/nowhere", "type": "kvm"}[path] in stack.run_up(fails=True)
    assert set(impacts) == {
        *schema_paths.values(),
        "restartPolicy",
        "running",
        "arch",
        "host",
        "type",
    }

    stack.run_pulumi("state", "delete", "--all", "--yes")
    import_resources(stack, "Domain", {"web": "renamed"})
    stack.assert_clean()


def test_invalid_reference_error_names_expected_value(stack, hypervisor):
    hypervisor.run_virsh("vol-create-as", "default", "root", "1M", "--format=qcow2")
    root = "/var/lib/libvirt/images/root"
    inputs_by_error = {
        "pass the `id` or the name of a Network": {"networkInterfaces": [{"networkId": root}]},
        "Pass a Network's `id` as `networkId`": {"networkInterfaces": [{"networkName": "absent"}]},
        "pass the `id` of a CloudInitDisk": {"cloudInitDiskId": root},
    }
    for message, inputs in inputs_by_error.items():
        assert message in deploy_program(
            stack, {"web": declare_resource("Domain", **inputs)}, fails=True
        )
