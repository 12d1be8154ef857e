"""Program edits. Each returns a description, or raises `NotPossibleError` and changes nothing."""

from collections.abc import Callable

from lab.programs import MIB
from lab.stack import Json

from ..model import NotApplicableError
from .kernel import KERNEL_PATH
from .model import FIRST_STACK, FORMATS, SECOND_STACK, Disk, Guest, Image, Model, Volume

Edit = Callable[[Model], str]


def add_guest(model: Model, stack: str, is_running: bool) -> Guest:
    name = model.generate_name("guest")
    inputs = {"name": name, "memory": "16MiB", "machine": "pc", "kernel": KERNEL_PATH}
    model.guests.append(Guest(name, stack, inputs | {"running": is_running}))
    return model.guests[-1]


def add_empty_volume(model: Model, image_format: str) -> Volume:
    return model.add_volume(FIRST_STACK, Image(image_format), size="1MiB")


def _choose_guest(model: Model, stack: str = FIRST_STACK) -> Guest:
    return model.choose_item(model.get_guests(stack))


def _choose_disk(model: Model) -> tuple[Guest, Disk]:
    guests = model.get_guests(FIRST_STACK)
    return model.choose_item((g, disk) for g in guests for disk in g.get_declared_disks())


def _choose_volume(model: Model, predicate: Callable[[Volume], object]) -> Volume:
    """Prefers a volume whose content starts with an image header."""
    volumes = [v for v in model.get_volumes(FIRST_STACK) if not v.image.is_invalid and predicate(v)]
    return model.choose_item(v for v in volumes for _ in range(4 if v.image.has_header else 1))


def _attach_to_guest(model: Model, volume: Volume, stack: str = FIRST_STACK) -> str:
    guest = _choose_guest(model, stack)
    return f"{volume.resource} as {model.attach_volume(guest, volume).serial} of {guest.resource}"


def add_disk(model: Model) -> str:
    return _attach_to_guest(model, add_empty_volume(model, model.choose_item(FORMATS)))


def attach_volume(model: Model) -> str:
    return _attach_to_guest(model, _choose_volume(model, lambda v: model.is_unused(v.image)))


def attach_backing_file(model: Model) -> str:
    """The provider must refuse this, since a write would corrupt the overlay."""

    def is_base(volume: Volume) -> bool:
        overlays = [o for o in model.get_overlays(volume.image) if o.path and not o.is_invalid]
        is_named = any(disk.source is volume.image for _, disk in model.iterate_disks())
        return not is_named and any(overlay.is_in_pool() for overlay in overlays)

    return _attach_to_guest(model, _choose_volume(model, is_base))


def add_overlay(model: Model, stack: str = FIRST_STACK) -> str:
    written = [image for _, disk in model.iterate_disks() for image in (disk.top, disk.source)]
    base = _choose_volume(model, lambda v: v.image.path and v.image not in written)
    overlay = model.add_volume(stack, Image("qcow2", backing=base.image))
    return f"of {base.resource}: {_attach_to_guest(model, overlay, stack)}"


def add_clone(model: Model, stack: str = FIRST_STACK) -> str:
    # A run could stop or restart a guest of its own stack during the copy.
    written = [
        image
        for guest, disk in model.iterate_disks()
        if guest.may_run() and (guest.stack == stack or not disk.target)
        for image in (disk.top, disk.source)
    ]
    source = _choose_volume(
        model, lambda v: v.image.path and v.image not in written and not v.is_resizing
    )
    image = Image(model.choose_item(FORMATS))
    clone = model.add_volume(stack, image, cloneFrom=source.image.path)
    clone.clone_source = source.image
    return f"of {source.resource}: {_attach_to_guest(model, clone, stack)}"


def remove_disk(model: Model) -> str:
    guest, disk = _choose_disk(model)
    model.remove_disk(guest, disk)
    return disk.serial


def move_disk(model: Model) -> str:
    guest, disk = _choose_disk(model)
    guests = model.get_guests(FIRST_STACK)
    # A running guest must release the disk first, and `dependsOn` can have no cycle.
    candidates = guests[guests.index(guest) + 1 :] if guest.qemu_id else guests
    receiver = model.choose_item(other for other in candidates if other is not guest)
    is_shared = model.get_overlays(disk.top) or len(model.get_users(disk.top)) > 1
    if (
        not disk.volume
        or disk.top is not disk.source
        or is_shared
        or model.is_being_cloned(disk.top)
    ):
        raise NotApplicableError
    if guest.qemu_id and guest not in receiver.predecessors:
        receiver.predecessors.append(guest)
    model.remove_disk(guest, disk)
    moved = model.attach_volume(receiver, disk.volume)
    return f"{disk.serial} to {receiver.resource} as {moved.serial}"


def reorder_disks(model: Model) -> str:
    guest = model.choose_item(g for g in model.get_guests(FIRST_STACK) if len(g.disks) > 1)
    guest.disks.insert(0, guest.disks.pop(model.random.randrange(1, len(guest.disks))))
    return guest.resource


def resize_volume(model: Model) -> str:
    def can_resize(volume: Volume) -> bool:
        users = [disk for _, disk in model.get_users(volume.image) if disk.target]
        chains = [image for disk in users for image in disk.top.get_chain()]
        overlays = model.get_overlays(volume.image)
        has_only_snapshots = all(o in chains and not model.find_volume(o) for o in overlays)
        return has_only_snapshots and not model.is_being_cloned(volume.image)

    volume = _choose_volume(model, lambda v: (v.image.path or v.is_missing) and can_resize(v))
    size = (volume.get_declared_size() or volume.image.size) // MIB + 1
    volume.inputs["size"], volume.is_resizing = f"{size}MiB", True
    return f"{volume.resource} to {size}MiB"


def remove_volume(model: Model) -> str:
    """Other users than the first stack's disks remain, and the provider must then refuse."""
    volumes = model.get_volumes(FIRST_STACK)
    bases = [volume.image.backing for volume in volumes]
    volume = model.choose_item(
        v
        for v in volumes
        if v.image not in bases and (v.image.path or v.is_missing) and not v.previous_resource
    )
    for guest, disk in model.get_users(volume.image):
        if guest.stack == FIRST_STACK and disk in guest.get_declared_disks():
            model.remove_disk(guest, disk)
    model.remove_volume(volume)
    return volume.resource


def change_title(model: Model) -> str:
    guest = _choose_guest(model)
    guest.inputs["title"] = model.generate_name("title")
    return guest.resource


def _update_disk(disk: Disk, inputs: Json) -> str:
    disk.inputs = (disk.inputs or {}) | inputs
    return disk.serial


def change_disk_limit(model: Model) -> str:
    limit = {"totalIopsSec": model.random.randint(10_000, 20_000)}
    return _update_disk(_choose_disk(model)[1], {"ioTune": limit})


def change_disk_cache(model: Model) -> str:
    guest, disk = _choose_disk(model)
    guest.may_restart = True
    return _update_disk(disk, {"cache": model.choose_item(["writethrough", "unsafe"])})


def change_cmdline(model: Model) -> str:
    guest = _choose_guest(model)
    guest.inputs["cmdline"], guest.may_restart = model.generate_name("argument"), True
    return guest.resource


def toggle_running(model: Model) -> str:
    guest = _choose_guest(model)
    if any(model.is_being_cloned(i) for disk in guest.disks for i in (disk.top, disk.source)):
        raise NotApplicableError
    guest.inputs["running"] = not guest.inputs["running"]
    return f"{guest.resource} to {guest.inputs['running']}"


def rename_guest_resource(model: Model) -> str:
    guest = model.choose_item(g for g in model.get_guests(FIRST_STACK) if not g.previous_resource)
    guest.previous_resource, guest.resource = guest.resource, model.generate_name("guest")
    return f"{guest.previous_resource} to {guest.resource}"


def _rename_volume(model: Model, volume: Volume) -> str:
    volume.previous_resource, volume.resource = volume.resource, model.generate_name("volume")
    return f"{volume.previous_resource} to {volume.resource}"


def rename_volume_resource(model: Model) -> str:
    volume = _choose_volume(model, lambda v: v.image.path and not v.previous_resource)
    volume.has_alias = True
    return _rename_volume(model, volume)


def rename_volume_without_alias(model: Model) -> str:
    """Must be the last edit of its run. The provider must refuse to delete the old volume."""
    guest, disk, volume = model.choose_item(
        (guest, disk, volume)
        for guest in model.get_guests(FIRST_STACK)
        for disk in guest.disks
        if disk.target
        if (volume := disk.volume) and volume.image is disk.top and not disk.top.backing
        if not (volume.previous_resource or volume.is_resizing or model.get_overlays(disk.top))
        if not {"name", "cloneFrom"} & volume.inputs.keys()
    )
    guest.may_restart = disk.is_swapped = True
    return _rename_volume(model, volume)


def attach_in_second_stack(model: Model) -> str:
    volume = _choose_volume(model, lambda v: v.image.path and model.is_unused(v.image))
    return _attach_to_guest(model, volume, SECOND_STACK)


def add_clone_in_second_stack(model: Model) -> str:
    return add_clone(model, SECOND_STACK)


def add_overlay_in_second_stack(model: Model) -> str:
    return add_overlay(model, SECOND_STACK)


EDITS: dict[Edit, int] = {
    add_disk: 3,
    attach_volume: 4,
    attach_backing_file: 1,
    add_overlay: 3,
    add_clone: 3,
    remove_disk: 3,
    move_disk: 3,
    reorder_disks: 3,
    resize_volume: 4,
    remove_volume: 3,
    change_title: 2,
    change_disk_limit: 2,
    change_disk_cache: 1,
    change_cmdline: 1,
    toggle_running: 2,
    rename_guest_resource: 1,
    rename_volume_resource: 1,
}
"""The edits of the first stack, with their weights."""
SECOND_STACK_EDITS: dict[Edit, int] = {
    attach_in_second_stack: 1,
    add_clone_in_second_stack: 1,
    add_overlay_in_second_stack: 1,
}
