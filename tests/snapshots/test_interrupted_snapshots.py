"""A fault at each modifying call of a create, a revert and a delete, while the guest writes.

The sweep injects a seeded sample of faults by default, and all of them with FAULTS=all.
"""

from contextlib import suppress
from itertools import count, zip_longest

import pytest

from lab import CommandError, wait_until
from lab.disk_io import is_running, read_marker, write_marker
from lab.fault_proxy import FaultProxy
from lab.interruptions import (
    FAULT_KINDS,
    create_fault_generator,
    list_fault_points,
    run_with_fault,
    sample_faults,
)
from lab.programs import run_suggested_import, set_properties
from lab.snapshots import (
    assert_no_snapshot_remains,
    declare_snapshot,
    deploy_idle_guest,
    get_undo_name,
    list_snapshots,
    read_snapshot_marker,
)

SAMPLE_SIZE = 3
OPERATIONS = ("create", "revert", "delete")


class Cycle:
    """Creates, reverts to and deletes a snapshot, with a fault in each operation."""

    def __init__(self, stack, hypervisor, proxy, image_format, includes_memory):
        self.stack, self.hypervisor, self.proxy = stack, hypervisor, proxy
        self.includes_memory, self.numbers, self.calls = includes_memory, count(), {}
        self.program = deploy_idle_guest(stack, hypervisor, image_format)
        self.generator, self.injected_count = create_fault_generator(), 0

    def write_marker(self):
        marker = f"marker {next(self.numbers)}"
        write_marker(self.hypervisor, "vm", marker)
        return marker

    def interrupt_operation(self, operation, calls):
        self.stack.write_program(self.program)
        if calls:
            kind = self.generator.choice(FAULT_KINDS)
            self.injected_count += run_with_fault(self.stack, self.proxy, calls, kind)
        else:
            self.proxy.calls.clear()
            self.stack.run_up()
            self.calls.setdefault(operation, list(self.proxy.calls))

    def finish_operation(self):
        try:
            return self.stack.run_up()
        except CommandError as error:
            run_suggested_import(self.stack, error.output)
            return self.stack.run_up()

    def run_cycle(self, create_calls=None, revert_calls=None, delete_calls=None):
        host, saved_marker = self.hypervisor, self.write_marker()
        self.program["snapshot"] = declare_snapshot(
            "before", host=self.proxy.uri, includeMemory=self.includes_memory
        )
        self.interrupt_operation("create", create_calls)
        wait_until("the watchdog", lambda: is_running(host, "vm"))
        self.finish_operation()
        assert (list_snapshots(host), read_marker(host, "vm")) == (["before"], saved_marker)

        left_marker = self.write_marker()
        set_properties(self.program["snapshot"], revertTrigger="1")
        self.interrupt_operation("revert", revert_calls)
        # An operator may start the guest in between. What it writes after the revert must stay.
        expected_marker = saved_marker
        if self.generator.random() < 0.5:
            with suppress(CommandError):
                host.run_virsh("start", "vm")
        if is_running(host, "vm") and read_marker(host, "vm") == saved_marker:
            expected_marker = self.write_marker()
        self.finish_operation()
        assert read_marker(host, "vm") == expected_marker
        assert read_snapshot_marker(host, get_undo_name(self.stack)) == left_marker

        last_marker = self.write_marker()
        del self.program["snapshot"]
        self.interrupt_operation("delete", delete_calls)
        assert read_marker(host, "vm") == last_marker
        last_marker = self.write_marker()
        self.finish_operation()
        assert read_marker(host, "vm") == last_marker
        assert_no_snapshot_remains(host, "data")


@pytest.mark.slow
@pytest.mark.parametrize("includes_memory", [False, True], ids=["disks", "memory"])
@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
def test_snapshot_converges_after_a_fault_at_any_step(
    image_format, includes_memory, stack, hypervisor
):
    with FaultProxy(hypervisor, hypervisor.directory / "proxy") as proxy:
        cycle = Cycle(stack, hypervisor, proxy, image_format, includes_memory)
        cycle.run_cycle()
        points = [
            sample_faults(list_fault_points(cycle.calls[operation]), cycle.generator, SAMPLE_SIZE)
            for operation in OPERATIONS
        ]
        for faults in zip_longest(*points):
            cycle.run_cycle(*faults)
        print(f"{cycle.injected_count} of {sum(map(len, points))} faults injected")
        assert cycle.injected_count > sum(map(len, points)) / 2
        stack.assert_clean()
