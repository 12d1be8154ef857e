"""An undo snapshot is kept while it may have the only copy of the guest's data."""

import pytest

from lab.disk_io import read_marker
from lab.fault_proxy import FaultProxy
from lab.interruptions import run_with_fault
from lab.programs import deploy_program, format_urn, set_properties
from lab.snapshots import (
    declare_snapshot,
    deploy_snapshot,
    get_undo_name,
    list_files,
    list_snapshots,
    read_snapshot_marker,
    revert_snapshot,
)

pytestmark = pytest.mark.slow

DEFINE_SNAPSHOT, START_DOMAIN = 185, 9


@pytest.fixture
def proxy(hypervisor):
    with FaultProxy(hypervisor, hypervisor.directory / "proxy") as fault_proxy:
        yield fault_proxy


def interrupt_revert(stack, program, proxy, calls):
    """Kills the plugin after `calls`, and then removes `revertTrigger` again."""
    set_properties(program["snapshot"], revertTrigger="1")
    stack.write_program(program)
    assert run_with_fault(stack, proxy, calls, "killed")
    set_properties(program["snapshot"], revertTrigger=None)
    stack.write_program(program)


@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
def test_undo_of_an_unfinished_revert_outlives_its_snapshot(image_format, stack, hypervisor, proxy):
    program = deploy_snapshot(stack, hypervisor, image_format, host=proxy.uri)
    interrupt_revert(stack, program, proxy, [START_DOMAIN])
    assert "an unfinished run may have reverted" in stack.run_refresh()
    del program["snapshot"]
    assert "That is kept" in deploy_program(stack, program)
    assert [read_snapshot_marker(hypervisor, name) for name in list_snapshots(hypervisor)] == [
        "new"
    ]
    stack.assert_clean()
    stack.run_destroy()
    assert list_files(hypervisor) == []


def test_undo_of_a_revert_that_switched_no_disk_is_discarded(stack, hypervisor, proxy):
    program = deploy_snapshot(stack, hypervisor, "raw", host=proxy.uri)
    interrupt_revert(stack, program, proxy, [DEFINE_SNAPSHOT] * 3)
    assert len(list_snapshots(hypervisor)) == 2
    hypervisor.run_virsh("start", "vm")
    program["second"] = declare_snapshot("second")
    deploy_program(stack, program)
    assert list_snapshots(hypervisor) == ["before", "second"]
    assert read_marker(hypervisor, "vm") == "new"
    stack.assert_clean()


def test_imported_undo_survives_a_targeted_revert(stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor)
    assert "an unfinished run" not in revert_snapshot(stack, program, "1")
    undo_name = get_undo_name(stack)
    options = {"import": f"vm/{undo_name}", "dependsOn": ["${snapshot}"]}
    program["undo"] = declare_snapshot(undo_name, options)
    stack.write_program(program)
    assert "marks it as kept" in stack.run_preview()
    stack.run_up()
    set_properties(program["snapshot"], revertTrigger="2")
    deploy_program(stack, program, "--target", format_urn("DomainSnapshot", "snapshot"))
    assert read_snapshot_marker(hypervisor, undo_name) == "new"
    stack.assert_clean()


def test_reverted_snapshot_is_imported_with_its_undo(stack, hypervisor):
    program = deploy_snapshot(stack, hypervisor, options={"retainOnDelete": True})
    revert_snapshot(stack, program, "1")
    del program["snapshot"]
    deploy_program(stack, program)
    program["snapshot"] = declare_snapshot("before", {"import": "vm/before"}, revertTrigger="1")
    stack.write_program(program)
    assert "reverts nothing" in stack.run_preview()
    assert "an unfinished run" not in stack.run_up()
    del program["snapshot"]
    deploy_program(stack, program)
    assert list_snapshots(hypervisor) == []
    stack.assert_clean()
