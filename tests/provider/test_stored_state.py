"""State written by earlier versions remains compatible. The fixtures are in `stored/`."""

import json

import pytest

from lab import Stack
from lab.programs import get_resource_states, set_properties
from lab.project import PROJECT_ROOT
from stored.snapshot import FIXTURE_DIRECTORY, restore_snapshot

pytestmark = pytest.mark.version_dependent

FIXTURES = {
    file.stem: json.loads(file.read_text())
    for file in sorted(FIXTURE_DIRECTORY.glob("[0-9]*.json"))
}


@pytest.fixture
def stack(hypervisor, tmp_path):
    """The fixtures' states use the passphrase secrets provider."""
    return Stack(tmp_path / "stack", hypervisor.uri, is_tuned=False)


def get_resource_ids(stack):
    return {name: state["id"] for name, state in get_resource_states(stack).items()}


def get_planned_operations(stack):
    return {name: step.op for name, step in stack.get_planned_steps().items()}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("unfinished" in name)) for name in FIXTURES],
)
def test_stored_stack_is_previewed_refreshed_updated_and_destroyed(stack, hypervisor, name):
    fixture = FIXTURES[name]
    restore_snapshot(fixture, stack, hypervisor)
    expected_ids, pending_operations = (
        get_resource_ids(stack),
        dict.fromkeys(fixture["owes"], "update"),
    )

    def find_expected_texts():
        outputs = {command: hypervisor.run_virsh(command) for command in fixture["show"]}
        return {
            text: text in outputs[command]
            for command, texts in fixture["show"].items()
            for text in texts
        }

    assert get_planned_operations(stack) == pending_operations
    stack.run_refresh(*[] if pending_operations else ["--expect-no-changes", "--diff"])
    assert get_planned_operations(stack) == pending_operations
    assert not any(find_expected_texts().values())

    # A booting guest ignores the shutdown request, so wait until it has an IP address.
    for domain in hypervisor.run_virsh("list", "--name").split():
        if hypervisor.get_xml("domain", domain).find("os/kernel") is not None:
            hypervisor.wait_for_address(domain)
    for resource, inputs in fixture["update"].items():
        set_properties(fixture["program"][resource], **inputs)
    stack.write_program(fixture["program"])
    assert "stored-" not in stack.run_up("--diff") + json.dumps(stack.export_state()), (
        "secrets stay secret"
    )
    assert get_resource_ids(stack) == expected_ids
    assert [text for text, is_present in find_expected_texts().items() if not is_present] == []
    stack.assert_clean()

    stack.run_destroy()
    assert (hypervisor.list_objects(), hypervisor.run_virsh("secret-list")) == (
        {"pool": ["default"]},
        "",
    )


def test_current_version_fixtures_cover_every_type_pending_restart_and_partial_failure():
    schema = json.loads((PROJECT_ROOT / "schema.json").read_text())
    resources = [
        resource
        for name, fixture in FIXTURES.items()
        if name.startswith(f"{schema['version']}-")
        for resource in fixture["state"]["deployment"]["resources"]
    ]
    assert schema["resources"].keys() <= {resource["type"] for resource in resources}, (
        "run `make stored`"
    )
    pending_restart_types = [
        resource["type"]
        for resource in resources
        if resource.get("outputs", {}).get("restartPending") is True
    ]
    assert {token.rpartition(":")[2] for token in pending_restart_types} == {"Domain", "Network"}
    assert sum("initErrors" in resource for resource in resources) == 2
