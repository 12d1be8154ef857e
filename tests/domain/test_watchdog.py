"""A Domain's `watchdog`, beside the `itco` that libvirt 9.1 and later add to each q35 machine."""

import json

import pytest

from lab import Stack
from lab.libvirt_versions import DEBIAN_13_VERSION, SYSTEM_VERSION
from lab.programs import (
    declare_stopped_domain,
    define_domain,
    deploy_program,
    import_resources,
    set_properties,
)


def list_watchdogs(hypervisor, name="vm"):
    watchdogs = hypervisor.get_xml("domain", name).findall("devices/watchdog")
    return sorted((watchdog.get("model"), watchdog.get("action")) for watchdog in watchdogs)


def build_fragment(model, action):
    return f"<domain><devices><watchdog model='{model}' action='{action}'/></devices></domain>"


@pytest.fixture
def hypervisor(hypervisors):
    return hypervisors(libvirt_version=DEBIAN_13_VERSION)


@pytest.mark.slow
def test_watchdog_is_added_changed_and_removed(stack, hypervisor):
    domain = declare_stopped_domain(name="vm")
    for watchdog, expected in [
        (None, [("itco", "reset")]),
        ({}, [("i6300esb", "reset"), ("itco", "reset")]),
        ({"action": "pause"}, [("i6300esb", "pause"), ("itco", "pause")]),
        ({"model": "itco", "action": "none"}, [("itco", "none")]),
        ({"model": "itco"}, [("itco", "reset")]),
        ({"model": "i6300esb", "action": "dump"}, [("i6300esb", "dump"), ("itco", "dump")]),
        (None, [("itco", "reset")]),
        ({"model": "itco"}, [("itco", "reset")]),
        (None, [("itco", "reset")]),
        ({}, [("i6300esb", "reset"), ("itco", "reset")]),
    ]:
        set_properties(domain, watchdog=watchdog)
        deploy_program(stack, {"vm": domain})
        assert list_watchdogs(hypervisor) == expected, watchdog
        stack.run_preview("--refresh", "--expect-no-changes", "--diff")

    stack.assert_clean()


def test_watchdog_is_added_to_released_state_with_implicit_watchdog(stack, hypervisor):
    deploy_program(stack, {"vm": declare_stopped_domain(name="vm")})
    export = json.loads(stack.run_pulumi("stack", "export"))
    outputs = export["deployment"]["resources"][-1]["outputs"]
    outputs["watchdog"] = {"model": "itco", "action": "reset"}
    (stack.project / "released.json").write_text(json.dumps(export))
    stack.run_pulumi("stack", "import", "--file", "released.json")
    stack.run_preview("--expect-no-changes")
    deploy_program(stack, {"vm": declare_stopped_domain(name="vm", watchdog={})})
    assert list_watchdogs(hypervisor) == [("i6300esb", "reset"), ("itco", "reset")]
    stack.assert_clean()


def test_watchdog_in_extra_xml_is_added_changed_and_removed(stack, hypervisor):
    domain = declare_stopped_domain(name="vm")
    deploy_program(stack, {"vm": domain})
    for fragment, expected in [
        (build_fragment("i6300esb", "pause"), [("i6300esb", "pause"), ("itco", "pause")]),
        (build_fragment("i6300esb", "dump"), [("i6300esb", "dump"), ("itco", "dump")]),
        (None, [("itco", "reset")]),
        (build_fragment("itco", "none"), [("itco", "none")]),
        (None, [("itco", "reset")]),
    ]:
        set_properties(domain, extraXml=fragment)
        deploy_program(stack, {"vm": domain})
        assert list_watchdogs(hypervisor) == expected, fragment
        stack.run_preview("--refresh", "--expect-no-changes", "--diff")
    stack.assert_clean()


def test_import_omits_implicit_watchdog(stack, hypervisor):
    define_domain(hypervisor, "implicit")
    define_domain(hypervisor, "disabled", "<watchdog model='itco' action='none'/>")
    define_domain(hypervisor, "card", "<watchdog model='itco'/><watchdog model='i6300esb'/>")
    names = ["implicit", "disabled", "card"]
    program = import_resources(stack, "Domain", {name: name for name in names})
    imported = [program[name]["properties"].get("watchdog") for name in names]
    assert imported == [None, {"model": "itco", "action": "none"}, {}]

    expected = [list_watchdogs(hypervisor, name) for name in names]
    for domain in program.values():
        set_properties(domain, title="edited")
    deploy_program(stack, program)
    assert [list_watchdogs(hypervisor, name) for name in names] == expected
    stack.assert_clean()


@pytest.mark.parametrize(
    ("version", "inputs", "cause"),
    [
        (DEBIAN_13_VERSION, {"watchdog": {"model": "ib700"}}, "needs the `machine` `pc`"),
        (DEBIAN_13_VERSION, {"watchdog": {"model": "itco"}, "machine": "pc"}, "`q35`, not `pc`"),
        (SYSTEM_VERSION, {"watchdog": {"model": "itco"}}, "needs libvirt 9.1.0"),
    ],
)
def test_preview_rejects_unsupported_model(hypervisors, tmp_path, version, inputs, cause):
    hypervisor = hypervisors(libvirt_version=version)
    stack, domain = Stack(tmp_path, hypervisor.uri), declare_stopped_domain(name="vm", **inputs)
    stack.write_program({"vm": domain})
    assert cause in stack.run_preview(fails=True)
    deploy_program(stack, {"vm": declare_stopped_domain(name="vm")})
    stack.write_program({"vm": domain})
    error_output = stack.run_preview(fails=True)
    assert cause in error_output
    assert "set `watchdog.model` to `i6300esb`" in error_output

    set_properties(domain, watchdog={"model": "i6300esb"})
    deploy_program(stack, {"vm": domain})
    assert ("i6300esb", "reset") in list_watchdogs(hypervisor)
    stack.assert_clean()
