"""Snapshots of a running guest. The floor is `virsh` without Pulumi."""

from lab.disk_io import read_marker, write_marker
from lab.programs import MIB, set_properties
from lab.snapshots import declare_snapshot, list_snapshots

from .checks import require_true
from .migration import deploy_guest, measure_up_or_virsh
from .report import Row
from .trial import Trial


def measure_snapshot(length: int, trial: Trial) -> None:
    host, size = trial.hypervisor, f"{length // MIB:,} MiB"
    stack, program = deploy_guest(length, trial)

    def measure_step(label: str, virsh_command: str) -> None:
        stack.write_program(program)
        measure_up_or_virsh(Row(f"{label}, with a disk of {size}"), trial, stack, virsh_command)

    program["snapshot"] = declare_snapshot("first", includeMemory=True)
    measure_step("Snapshot a guest and its memory", "snapshot-create-as vm first")
    write_marker(host, "vm", "later")
    set_properties(program["snapshot"], revertTrigger="1")
    measure_step("Revert to that snapshot", "snapshot-revert vm first")
    require_true(read_marker(host, "vm") == "written", "the guest has its earlier data")
    del program["snapshot"]
    measure_step("Delete that snapshot", "snapshot-delete vm first")
    program["second"] = declare_snapshot("second")
    measure_step("Snapshot only the disk", "snapshot-create-as vm second --disk-only")
    require_true(list_snapshots(host) == ["second"], "the guest has only its last snapshot")
