"""Out-of-band operations. Each changes the host and the model, and returns a description."""

from collections.abc import Callable
from string import ascii_lowercase

from lab import Hypervisor
from lab.programs import MIB

from ..model import NotApplicableError
from .host import HEADER_PATH, HEADER_SIZE, run_device_commands, run_file_commands
from .model import (
    FIRST_STACK,
    FORMATS,
    OUTSIDE_DIRECTORY,
    POOL_DIRECTORIES,
    SECOND_STACK,
    Disk,
    Guest,
    Image,
    Model,
    Outage,
    Volume,
)

Operation = Callable[[Model, Hypervisor], str]


def _choose_disk(
    model: Model, predicate: Callable[[Guest, Disk], object] = lambda guest, disk: True
) -> tuple[Guest, Disk]:
    return model.choose_item(
        (guest, disk)
        for guest in model.get_guests(FIRST_STACK)
        for disk in guest.disks
        if disk.target and not disk.is_live_only and predicate(guest, disk)
    )


def _generate_path(model: Model, prefix: str, is_in_pool: bool) -> str:
    directory = model.choose_item(POOL_DIRECTORIES.values()) if is_in_pool else OUTSIDE_DIRECTORY
    return f"{directory}/{model.generate_name(prefix)}"


def _create_snapshot(model: Model, hypervisor: Hypervisor, is_in_pool: bool) -> str:
    guest, disk = _choose_disk(model, lambda _, disk: not model.get_overlays(disk.top))
    attached = [other for other in guest.disks if other.target]
    overlay = Image("qcow2", _generate_path(model, "snapshot", is_in_pool), backing=disk.top)
    overlay.copy_content(disk.top)
    name, flags = model.generate_name("snapshot"), ["--disk-only"]
    for other in attached:
        flags += ["--diskspec", f"{other.target},snapshot=no"]
        if other is disk:
            flags[-1] = f"{disk.target},file={overlay.path}"
    # libvirt cannot rename a domain that has snapshot definitions.
    has_metadata = model.draw_boolean(0.3) and not guest.is_renamed()
    flags += [] if has_metadata else ["--no-metadata"]
    hypervisor.run_virsh("snapshot-create-as", guest.name, name, *flags)
    model.images.append(overlay)
    disk.set_top(overlay)
    if has_metadata:
        guest.snapshots[name] = [image for other in attached for image in other.top.get_chain()]
    return f"{disk.serial} to {overlay.path}, metadata={has_metadata}"


def create_snapshot_in_pool(model: Model, hypervisor: Hypervisor) -> str:
    return _create_snapshot(model, hypervisor, is_in_pool=True)


def create_snapshot_outside_pool(model: Model, hypervisor: Hypervisor) -> str:
    return _create_snapshot(model, hypervisor, is_in_pool=False)


def delete_snapshot_definitions(hypervisor: Hypervisor, guest: Guest) -> None:
    while guest.snapshots:
        hypervisor.run_virsh(
            "snapshot-delete", guest.name, guest.snapshots.popitem()[0], "--metadata"
        )


def commit_disk(model: Model, hypervisor: Hypervisor) -> str:
    def can_commit(guest: Guest, disk: Disk) -> bool:
        base = disk.top.backing
        return bool(guest.qemu_id and base and model.get_overlays(base) == [disk.top])

    try:
        guest, disk = _choose_disk(model, can_commit)
    except NotApplicableError:
        # A backup tool takes its own snapshot first.
        create_snapshot_outside_pool(model, hypervisor)
        guest, disk = _choose_disk(model, can_commit)
    overlay, base = disk.top, disk.top.get_chain()[1]
    delete_snapshot_definitions(hypervisor, guest)
    hypervisor.run_virsh(f"blockcommit {guest.name} {disk.target} --active --shallow --pivot")
    base.copy_content(overlay)
    disk.set_top(base)
    overlay.is_invalid = True
    if overlay is not disk.source and not model.find_volume(overlay):
        hypervisor.get_path(overlay.path).unlink()
        model.images.remove(overlay)
    return f"{disk.serial} into {base.path}"


def copy_disk(model: Model, hypervisor: Hypervisor) -> str:
    guest, disk = _choose_disk(model, lambda guest, _: guest.qemu_id)
    copy = Image(model.choose_item(FORMATS), _generate_path(model, "copy", model.draw_boolean()))
    copy.copy_content(disk.top)
    flags = f"--format {copy.format} --pivot --transient-job"
    hypervisor.run_virsh(f"blockcopy {guest.name} {disk.target} {copy.path} {flags}")
    model.images.append(copy)
    disk.set_top(copy)
    return f"{disk.serial} to {copy.path} as {copy.format}"


def _get_scope(disk: Disk) -> str:
    return "--live" if disk.is_live_only else "--persistent"


def _attach_file(model: Model, hypervisor: Hypervisor, guest: Guest, is_live_only: bool) -> str:
    image = Image(model.choose_item(FORMATS), _generate_path(model, "file", model.draw_boolean()))
    hypervisor.run_command("qemu-img", "create", "-f", image.format, image.path, str(image.size))
    used_targets = {disk.target for disk in guest.disks}
    target = next(f"vd{c}" for c in ascii_lowercase if f"vd{c}" not in used_targets)
    disk = Disk(model.generate_name("disk"), image, image, None, None, target, is_live_only)
    flags = f"--driver qemu --subdriver {image.format} --serial {disk.serial} {_get_scope(disk)}"
    hypervisor.run_virsh(f"attach-disk {guest.name} {image.path} {target} {flags}")
    model.images.append(image)
    guest.disks.append(disk)
    return f"{image.path} as {disk.serial} at {target} of {guest.resource}"


def attach_file(model: Model, hypervisor: Hypervisor) -> str:
    guest = model.choose_item(model.get_guests(FIRST_STACK))
    return _attach_file(model, hypervisor, guest, is_live_only=False)


def attach_file_live_only(model: Model, hypervisor: Hypervisor) -> str:
    guest = model.choose_item(guest for guest in model.get_guests(FIRST_STACK) if guest.qemu_id)
    return _attach_file(model, hypervisor, guest, is_live_only=True)


def detach_device(hypervisor: Hypervisor, guest: Guest, disk: Disk) -> None:
    hypervisor.run_virsh(f"detach-disk {guest.name} {disk.target} {_get_scope(disk)}")
    disk.target = None


def detach_disk(model: Model, hypervisor: Hypervisor) -> str:
    guest, disk = _choose_disk(
        model, lambda _, d: d.volume and d.top is d.source and not model.get_overlays(d.top)
    )
    detach_device(hypervisor, guest, disk)
    disk.is_detached_out_of_band = disk.top.was_detached = True
    return disk.serial


def resize_disk(model: Model, hypervisor: Hypervisor) -> str:
    guest, disk = _choose_disk(model)
    image = disk.top
    block_info = hypervisor.run_virsh(f"domblkinfo {guest.name} {disk.target}")
    image.size = int(block_info.split()[1]) + 2 * MIB
    if guest.qemu_id:
        hypervisor.run_virsh(f"blockresize {guest.name} {disk.target} {image.size}B")
    else:
        hypervisor.run_command(
            "qemu-img", "resize", "-f", image.format, image.path, str(image.size)
        )
    size = f"{image.size // MIB}MiB"
    # Usually the program is updated too, which avoids a command that would be rejected.
    if disk.volume and not disk.is_diverged() and model.draw_boolean(0.7):
        disk.volume.inputs["size"] = size
        return f"{disk.serial} and {disk.volume.resource} to {size}"
    return f"{disk.serial} to {size}"


def rename_domain(model: Model, hypervisor: Hypervisor) -> str:
    guests = model.get_guests(FIRST_STACK)
    guest = model.choose_item(guest for guest in guests if not (guest.qemu_id or guest.snapshots))
    name = model.generate_name("renamed")
    hypervisor.run_virsh("domrename", guest.name, name)
    guest.name = name
    return f"{guest.resource} to {name}"


def _is_recreatable(model: Model, volume: Volume | None) -> bool:
    """Whether the provider would create it again as an empty volume that nothing depends on."""
    return bool(
        volume
        and volume.image.path
        and not volume.is_replaced
        and not (volume.clone_source or volume.image.backing or model.get_overlays(volume.image))
    )


def _mark_missing(volume: Volume) -> None:
    volume.image, volume.is_missing = Image(volume.image.format), True


def rename_file(model: Model, hypervisor: Hypervisor) -> str:
    """Moves a stopped guest's volume, and updates the guest's definition."""
    guest, disk = _choose_disk(
        model,
        lambda guest, disk: (
            not (guest.qemu_id or guest.snapshots)
            and not any(disk.top in images for g in model.guests for images in g.snapshots.values())
            and disk.top is disk.source
            and _is_recreatable(model, disk.volume)
        ),
    )
    assert disk.volume
    old_path, path = disk.top.path, _generate_path(model, "moved", model.draw_boolean())
    hypervisor.run_command("mv", old_path, path)
    definition = hypervisor.run_virsh("dumpxml", guest.name)
    hypervisor.define_object("domain", definition.replace(f"file='{old_path}'", f"file='{path}'"))
    disk.top.path = path
    _mark_missing(disk.volume)
    disk.source = disk.volume.image
    # The guest's metadata names the old path until its next update.
    disk.source.was_detached = True
    return f"{old_path} of {disk.serial} to {path}"


def delete_file(model: Model, hypervisor: Hypervisor, image: Image) -> None:
    pool = get_pool(image)
    if pool:
        hypervisor.run_virsh(f"pool-refresh {pool}; vol-delete {image.path}")
    else:
        hypervisor.get_path(image.path).unlink()
    model.images.remove(image)


def get_pool(image: Image) -> str | None:
    directory = image.path.rpartition("/")[0]
    return next((pool for pool, path in POOL_DIRECTORIES.items() if path == directory), None)


def _delete_unused_volume(model: Model, hypervisor: Hypervisor) -> tuple[Volume, str]:
    """Returns the resource, and the name that its volume had."""
    volumes = model.get_volumes(FIRST_STACK)
    volume = model.choose_item(
        v for v in volumes if _is_recreatable(model, v) and model.is_unused(v.image)
    )
    for guest in model.guests:
        if any(volume.image in images for images in guest.snapshots.values()):
            delete_snapshot_definitions(hypervisor, guest)
    delete_file(model, hypervisor, volume.image)
    return volume, volume.image.path.rpartition("/")[2]


def _recreate_volume(model: Model, hypervisor: Hypervisor, has_same_format: bool) -> str:
    volume, name = _delete_unused_volume(model, hypervisor)
    (image_format,) = (f for f in FORMATS if (f == volume.image.format) == has_same_format)
    image = Image(image_format, volume.image.path, volume.get_declared_size())
    pool = volume.inputs["pool"]
    hypervisor.run_virsh(f"vol-create-as {pool} {name} {image.size} --format {image_format}")
    model.images.append(image)
    # With the same format nothing distinguishes it from the original, so the resource owns it.
    volume.image, volume.is_replaced = image, not has_same_format
    return volume.resource


def recreate_with_same_format(model: Model, hypervisor: Hypervisor) -> str:
    return _recreate_volume(model, hypervisor, has_same_format=True)


def recreate_with_other_format(model: Model, hypervisor: Hypervisor) -> str:
    return _recreate_volume(model, hypervisor, has_same_format=False)


def recreate_in_second_stack(model: Model, hypervisor: Hypervisor) -> str:
    volume, name = _delete_unused_volume(model, hypervisor)
    _mark_missing(volume)
    image, pool = Image(volume.image.format), volume.inputs["pool"]
    successor = model.add_volume(SECOND_STACK, image, name=name, pool=pool, size="1MiB")
    return f"{volume.resource} as {successor.resource}"


def write_header(model: Model, hypervisor: Hypervisor) -> str:
    """Writes a qcow2 header as a guest would, through QEMU or into a closed image."""
    image = model.choose_item(
        image
        for image in model.images
        if image.format == "raw" and not image.has_header and not model.get_overlays(image)
    )
    commands = [f"write -s {HEADER_PATH} 0 {HEADER_SIZE}"]
    writers = [
        (g, d) for g, d in model.get_users(image) if g.qemu_id and d.target and d.top is image
    ]
    for guest, disk in writers:
        definition = hypervisor.get_xml("domain", guest.name, inactive=False)
        (alias,) = definition.findall(f"devices/disk[serial='{disk.serial}']/alias")
        run_device_commands(hypervisor, guest.name, {alias.attrib["name"]: commands})
    if not writers:
        run_file_commands(hypervisor, {image: commands})
    image.has_header = True
    hypervisor.run_virsh("; ".join(f"pool-refresh {pool}" for pool in POOL_DIRECTORIES))
    return image.path


def stop_pool(model: Model, hypervisor: Hypervisor) -> str:
    pool = model.choose_item(POOL_DIRECTORIES)
    hypervisor.run_virsh("pool-destroy", pool)
    model.outage = Outage(pool, lambda: hypervisor.run_virsh("pool-start", pool))
    return pool


def _run_and_refresh(hypervisor: Hypervisor, pool: str, *command: str) -> None:
    hypervisor.run_command(*command)
    hypervisor.run_virsh("pool-refresh", pool)


def _choose_pool_image(model: Model) -> tuple[str, Image]:
    # The provider would create a missing volume again, in the unavailable storage.
    if any(volume.is_missing for volume in model.volumes):
        raise NotApplicableError
    image = _choose_disk(model, lambda _, disk: disk.top.is_in_pool())[1].top
    return str(get_pool(image)), image


def unmount_pool(model: Model, hypervisor: Hypervisor) -> str:
    """Mounts an empty file system over a pool's directory, to simulate a missing mount."""
    pool, _ = _choose_pool_image(model)
    directory = POOL_DIRECTORIES[pool]
    _run_and_refresh(hypervisor, pool, "mount", "-t", "tmpfs", "tmpfs", directory)
    model.outage = Outage(pool, lambda: _run_and_refresh(hypervisor, pool, "umount", directory))
    return pool


def move_file_temporarily(model: Model, hypervisor: Hypervisor) -> str:
    """Moves a file that a guest still names."""
    pool, image = _choose_pool_image(model)
    path = _generate_path(model, "moved", is_in_pool=False)
    _run_and_refresh(hypervisor, pool, "mv", image.path, path)
    model.outage = Outage(pool, lambda: _run_and_refresh(hypervisor, pool, "mv", path, image.path))
    return image.path


OPERATIONS: dict[Operation, int] = {
    create_snapshot_in_pool: 3,
    create_snapshot_outside_pool: 3,
    commit_disk: 6,
    copy_disk: 3,
    attach_file: 2,
    attach_file_live_only: 1,
    detach_disk: 2,
    resize_disk: 2,
    rename_domain: 1,
    rename_file: 2,
    recreate_with_same_format: 1,
    recreate_with_other_format: 1,
    write_header: 5,
}
"""The operations with a lasting effect that involve only the first stack, with their weights."""
