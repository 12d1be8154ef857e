"""Moves and backups of a running guest. The floor is `virsh` without Pulumi."""

import os

from lab import Hypervisor, Process, Stack
from lab.disk_io import (
    MARKER_BYTES,
    declare_idle_domain,
    get_disk_sources,
    read_marker,
    write_marker,
)
from lab.migration import get_link_address, link_hypervisors, set_host
from lab.programs import DEFAULT_POOL_PATH, MIB, set_properties
from lab.stack import Json
from lab.volumes import declare_volume

from .checks import require_true
from .contenders import OURS
from .measurement import measure_command
from .report import Row
from .trial import Trial

LARGE_BYTES = 4000 * MIB


def measure_up_or_virsh(row: Row, trial: Trial, stack: Stack, *virsh_arguments: str) -> None:
    virsh_command = ("virsh", "--connect", trial.hypervisor.uri, *virsh_arguments)
    start = stack.start_up if trial.contender.name == OURS else lambda: Process(*virsh_command)
    # Otherwise the writeback of the uploaded image would run during the measurement.
    os.sync()
    trial.record_sample(row, measure_command(start, trial.contender.plugin))


def measure_migration(length: int, has_base: bool, trial: Trial) -> None:
    source, destination = trial.hypervisor, trial.enter_context(Hypervisor())
    destination.run_virsh("capabilities; domcapabilities --virttype qemu")
    link_hypervisors(source, destination)
    image, stack = trial.images.get_dense_image(length=length).source, trial.create_real_stack()
    hosts = {"here": source, "there": destination} if has_base else {}
    bases = {
        name: declare_volume(name, host=host.uri, source=image) for name, host in hosts.items()
    }
    root = declare_volume("root")
    set_properties(root, **{"baseVolumeId": "${here.id}"} if has_base else {"source": image})
    moving = {"root": root, "vm": declare_idle_domain("vm", "${root.id}", memory="256MiB")}
    set_host(moving, source)
    stack.write_program(bases | moving)
    stack.run_up()
    write_marker(source, "vm", "written")

    set_host(moving, destination)
    set_properties(root, baseVolumeId="${there.id}" if has_base else None)
    stack.write_program(bases | moving)
    row = Row(
        f"Migrate a running guest with a disk of {length // MIB:,} MiB", percent_over_floor=15
    )
    if has_base:
        row = Row(
            f"The same {length // MIB:,} MiB as an overlay of an image that the destination has"
        )
    flags = ("--live", "--copy-storage-all", "--persistent", "--undefinesource")
    route = (destination.uri, f"tcp://{get_link_address(destination)}")
    measure_up_or_virsh(row, trial, stack, "migrate", *flags, "vm", *route)
    require_true(read_marker(destination, "vm") == "written", "the guest has its data")


def deploy_guest(length: int, trial: Trial) -> tuple[Stack, Json]:
    """Starts the guest `vm` on the Volume `root`, and returns the stack and its program."""
    host, stack = trial.hypervisor, trial.create_real_stack()
    root = declare_volume("root", source=trial.images.get_dense_image(length=length).source)
    program = {"root": root, "vm": declare_idle_domain("vm", "${root.id}", memory="256MiB")}
    stack.set_config("libvirt:uri", host.uri)
    stack.write_program(program)
    stack.run_up()
    write_marker(host, "vm", "written")
    return stack, program


def measure_storage_move(length: int, trial: Trial) -> None:
    host, path = trial.hypervisor, f"{DEFAULT_POOL_PATH}/moved"
    stack, program = deploy_guest(length, trial)
    set_properties(program["root"], name="moved")
    stack.write_program(program)
    row = Row(f"Move a disk of {length // MIB:,} MiB under a running guest")
    measure_up_or_virsh(
        row, trial, stack, "blockcopy", "vm", "vda", path, "--transient-job", "--pivot"
    )
    result = get_disk_sources(host, "vm"), read_marker(host, "vm")
    require_true(result == ({"vda": path}, "written"), "the guest has its data on the new volume")


def measure_backup(length: int, trial: Trial) -> None:
    host, path = trial.hypervisor, f"{DEFAULT_POOL_PATH}/backup"
    stack, program = deploy_guest(length, trial)
    backup = declare_volume("backup", cloneFrom="${root.id}", format="qcow2")
    stack.write_program(program | {"backup": backup})
    definition = stack.project / "backup.xml"
    definition.write_text(
        f"<domainbackup><disks><disk name='vda' type='file'><target file='{path}'/>"
        "<driver type='qcow2'/></disk></disks></domainbackup>"
    )
    row = Row(f"Back up a disk of {length // MIB:,} MiB under a running guest")
    # `backup-begin` returns at once, and `blockjob` waits until libvirt has closed the file.
    command = f"backup-begin vm {definition}; event vm job-completed --timeout 600; blockjob vm vda"
    measure_up_or_virsh(row, trial, stack, command)
    host.run_command("qemu-img", "dd", "-fqcow2", "count=1", f"if={path}", "of=/run/sector")
    marker = host.get_path("/run/sector").read_bytes()[:MARKER_BYTES].rstrip(b"\0")
    require_true(marker == b"written", "the backup has the guest's data")
