"""The causes for which the provider may reject a run, each with the remedy from its message."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from lab import Hypervisor
from lab.stack import parse_diagnostics

from .model import POOL_DIRECTORIES, Disk, Guest, Image, Model, Volume
from .operations import delete_file, delete_snapshot_definitions, detach_device

Remedy = Callable[[], object]


@dataclass
class Refusal:
    """The errors of one resource in a failed run."""

    model: Model
    hypervisor: Hypervisor
    message: str
    guest: Guest | None
    volume: Volume | None
    needs_refresh: bool = False
    """Set by a remedy that consists of `--refresh`."""


def parse_refusals(model: Model, hypervisor: Hypervisor, output: str) -> list[Refusal]:
    volumes = model.volumes + model.removed_volumes
    return [
        Refusal(
            model,
            hypervisor,
            messages[messages.index("error: ") :],
            next((g for g in model.guests if name in (g.resource, g.previous_resource)), None),
            next((v for v in volumes if name in (v.resource, v.previous_resource)), None),
        )
        for name, messages in parse_diagnostics(output)
        if "error: " in messages
    ]


def find_remedy(refusal: Refusal) -> tuple[str, Remedy]:
    """Returns the name of the cause and its remedy. Fails if no matcher accepts `refusal`."""
    for match_cause in _MATCHERS:
        if remedy := match_cause(refusal):
            return match_cause.__name__.removeprefix("match_"), remedy
    raise AssertionError(f"no matcher accepts the error: {refusal.message}")


def match_changed_source(refusal: Refusal) -> Remedy | None:
    guest = refusal.guest
    pattern = r"set `disks\[(\d+)\]\.(file|volumeId)` to `([^`]+)`.*? `format` `(\w+)`"
    edits = re.findall(pattern, refusal.message)
    if not (guest and edits and "outside Pulumi" in refusal.message):
        return None
    attached = _map_layers(guest)
    changes = {}
    for index, field, path, image_format in edits:
        item = guest.get_declared_disks()[int(index)]
        disk, image = attached.get(path, (None, None))
        # An item that is not attached may be paired with the undeclared disk at its target.
        is_paired = disk and not item.target and _is_undeclared(guest, disk)
        if not (disk and image and (is_paired or (disk is item and disk.is_diverged()))):
            return None
        changes[disk] = item, image, {field: path, "format": image_format}

    def accept_sources() -> None:
        refusal.needs_refresh = True
        for disk, (item, image, source) in changes.items():
            if disk is not item:
                (guest.disks if disk in guest.disks else guest.removed_disks).remove(disk)
                guest.disks[guest.disks.index(item)] = disk
            inputs = {k: v for k, v in (disk.inputs or {}).items() if k not in ("file", "volumeId")}
            disk.inputs = inputs | source | {"serial": disk.serial}
            disk.volume, disk.source = None, image

    return accept_sources


def _map_layers(guest: Guest) -> dict[str, tuple[Disk, Image]]:
    """Maps each path in a backing chain to its disk and image.

    An error names a backing file if a refresh recorded it before a later snapshot.
    """
    disks = [disk for disk in guest.disks + guest.removed_disks if disk.target]
    return {image.path: (disk, image) for disk in disks for image in disk.top.get_chain()}


def _is_undeclared(guest: Guest, disk: Disk) -> bool:
    """Whether the program has never named the file that `disk` writes, and does not have `disk`."""
    return disk.inputs is None or (disk in guest.removed_disks and disk.is_diverged())


def _match_declarations(
    refusal: Refusal, pattern: str, is_candidate: Callable[[Guest, Disk], bool]
) -> Remedy | None:
    """For a message that offers to detach disks, or to declare the JSON that `pattern` finds."""
    guest = refusal.guest
    items = [json.loads(item) for item in re.findall(pattern, refusal.message)]
    if not (guest and items):
        return None
    items_by_path = {item.get("file") or item["volumeId"]: item for item in items}
    layers = [layer for path, layer in _map_layers(guest).items() if path in items_by_path]
    disks = {disk: image for disk, image in layers if is_candidate(guest, disk)}

    def declare_or_detach_disks() -> None:
        refusal.needs_refresh = True
        for disk, image in disks.items():
            if disk in guest.disks:
                guest.disks.remove(disk)
                if refusal.model.draw_boolean(0.7):
                    disk.inputs = items_by_path[image.path] | {"serial": disk.serial}
                    disk.source = image
                    guest.disks.append(disk)
                    continue
            detach_device(refusal.hypervisor, guest, disk)

    return declare_or_detach_disks if len(disks) == len(items_by_path) else None


def match_undeclared_disk(refusal: Refusal) -> Remedy | None:
    return _match_declarations(refusal, r"outside Pulumi.*? add `(\{.*?\})`", _is_undeclared)


def match_live_only_disk(refusal: Refusal) -> Remedy | None:
    pattern = r"only the running guest.*? as `(\{.*?\})`"
    return _match_declarations(refusal, pattern, lambda _, d: d.is_live_only and d.inputs is None)


def match_writable_base(refusal: Refusal) -> Remedy | None:
    guest, model = refusal.guest, refusal.model
    disks = [
        disk
        for disk in (guest.disks if guest else [])
        if not disk.target and model.get_overlays(disk.top)
        if f"`{disk.top.path}` is the backing file of" in refusal.message
    ]
    if not (guest and disks):
        return None

    def remove_disks() -> None:
        for disk in disks:
            model.remove_disk(guest, disk)

    return remove_disks


def match_outdated_volume(refusal: Refusal) -> Remedy | None:
    model = refusal.model
    paths = re.search(r"`([^`]+)` is outdated.* (?:wrote|writes) to `([^`]+)`", refusal.message)
    images = {image.path: image for image in model.images}
    outdated, successor = (images.get(path) for path in (paths.groups() if paths else ("", "")))
    if not (outdated and successor and (successor in outdated.successors or outdated.was_detached)):
        return None

    def delete_successor() -> None:
        if successor in model.images:
            delete_file(model, refusal.hypervisor, successor)

    can_delete = model.is_unused(successor) and not model.find_volume(successor)
    return delete_successor if can_delete else lambda: _remove_rejected_use(refusal, outdated)


def match_overlay_of_snapshot_base(refusal: Refusal) -> Remedy | None:
    source = refusal.volume and refusal.volume.image.backing
    if not (
        source
        and any(f"external snapshot `{s.path}`" in refusal.message for s in source.successors)
    ):
        return None
    # The message advises a block commit, which libvirt offers only for a running guest.
    return lambda: _remove_rejected_use(refusal, source)


def _remove_rejected_use(refusal: Refusal, image: Image) -> None:
    """Removes the new disk, clone or overlay of `image` that was refused."""
    model, volume = refusal.model, refusal.volume
    for guest, disk in model.get_users(volume.image if volume else image):
        if not disk.target and (volume or guest is refusal.guest):
            model.remove_disk(guest, disk)
    if volume:
        model.volumes.remove(volume)


def match_rename_without_alias(refusal: Refusal) -> Remedy | None:
    volume = refusal.volume
    if not (volume and volume.previous_resource and not volume.has_alias):
        return None

    def undo_rename() -> None:
        volume.resource, volume.previous_resource = str(volume.previous_resource), None

    return undo_rename if "`aliases" in refusal.message else None


def match_removal_beside_new_volume(refusal: Refusal) -> Remedy | None:
    """The provider cannot distinguish this from a rename."""
    model, volume = refusal.model, refusal.volume
    name = re.search(r"the Volume `(\w+)` was added by a run", refusal.message)
    if not (name and volume and volume in model.removed_volumes):
        return None
    # Resource names have a counter, and a rename takes a new one.
    added = [v for v in model.volumes + model.removed_volumes if v.resource >= name[1]]
    if all(other.stack != volume.stack for other in added):
        return None
    return lambda: delete_file(model, refusal.hypervisor, volume.image)


def match_record_of_deleted_overlay(refusal: Refusal) -> Remedy | None:
    pattern = r"\(by a record.*? `virsh [^`]*(secret-undefine [^`]+)`"
    found = re.search(pattern, refusal.message)
    return (
        (lambda: refusal.hypervisor.run_virsh(found[1]))
        if found and not refusal.model.outage
        else None
    )


def match_volume_in_use(refusal: Refusal) -> Remedy | None:
    volume = refusal.volume
    is_removed = volume in refusal.model.removed_volumes
    if not (volume and is_removed and "it is in use by" in refusal.message):
        return None
    return _find_remedy_for_users(refusal, volume)


def match_user_deleted_in_same_run(refusal: Refusal) -> Remedy | None:
    """A detached volume does not depend on its Domain, so Pulumi deletes both concurrently."""
    model = refusal.model
    user = re.search(r"it is in use by the snapshots? `(\w+)/", refusal.message)
    is_deleted = user and all(guest.name != user[1] for guest in model.guests)
    return (lambda: None) if is_deleted and refusal.volume in model.removed_volumes else None


def _find_remedy_for_users(refusal: Refusal, volume: Volume) -> Remedy | None:
    """Keeps a removed volume that a program still needs. Otherwise deletes what uses it."""
    model, hypervisor, image = refusal.model, refusal.hypervisor, volume.image
    overlays = model.get_overlays(image)
    guests = [g for g in model.guests if any(image in images for images in g.snapshots.values())]

    def keep_volume() -> None:
        for removed in [v for v in model.removed_volumes if v.image in image.get_chain()]:
            model.removed_volumes.remove(removed)
            model.volumes.append(removed)

    def delete_users() -> None:
        for guest in guests:
            delete_snapshot_definitions(hypervisor, guest)
        for overlay in reversed(model.get_overlays(image)):
            if not model.find_volume(overlay):
                delete_file(model, hypervisor, overlay)

    if model.get_users(image) or any(v.image in overlays for v in model.volumes):
        return keep_volume
    return delete_users if overlays or guests else None


def match_resized_volume(refusal: Refusal) -> Remedy | None:
    volume = refusal.volume
    size = re.search(r"cannot shrink.* has (\d+MiB)", refusal.message)
    if not (volume and size):
        return None
    images = [volume.image, *refusal.model.get_overlays(volume.image)]
    if max(image.size for image in images) <= volume.get_declared_size():
        return None
    return lambda: volume.inputs.update(size=size[1])


def match_name_conflict(refusal: Refusal) -> Remedy | None:
    volume = refusal.volume
    if not (volume and volume.is_missing and "Choose another `name`" in refusal.message):
        return None
    return lambda: volume.inputs.update(name=refusal.model.generate_name("name"))


def match_changed_format(refusal: Refusal) -> Remedy | None:
    volume = refusal.volume
    if not (volume and volume.is_replaced and '`ignoreChanges: ["format"]`' in refusal.message):
        return None
    return lambda: setattr(volume, "ignores_format", True)


def match_replaced_volume(refusal: Refusal) -> Remedy | None:
    volume, model = refusal.volume, refusal.model
    if not (volume and volume.is_replaced and "was replaced outside Pulumi" in refusal.message):
        return None
    if model.is_unused(volume.image):
        return lambda: delete_file(model, refusal.hypervisor, volume.image)
    return _find_remedy_for_users(refusal, volume)


def match_missing_volume(refusal: Refusal) -> Remedy | None:
    volumes = [disk.volume for disk in refusal.guest.disks] if refusal.guest else [refusal.volume]
    if not (any(v and v.is_missing for v in volumes) and "`pulumi refresh`" in refusal.message):
        return None
    return lambda: setattr(refusal, "needs_refresh", True)


def match_outage(refusal: Refusal) -> Remedy | None:
    outage = refusal.model.outage
    names = [f"`{outage.pool}`", POOL_DIRECTORIES[outage.pool]] if outage else []
    # The runner ends every outage after one command.
    return (lambda: None) if any(name in refusal.message for name in names) else None


def match_unrecorded_header(refusal: Refusal) -> Remedy | None:
    path = re.search(r"the header of `([^`]+)` refers to another file", refusal.message)
    image = next((i for i in refusal.model.images if path and i.path == path[1]), None)
    volume = image and refusal.model.find_volume(image)
    if not (image and image.has_header and volume and volume.is_replaced):
        return None

    def declare_raw() -> None:
        for guest, disk in refusal.model.get_users(image):
            if guest is refusal.guest:
                disk.inputs = (disk.inputs or {}) | {"format": "raw"}

    if refusal.volume is volume:
        # Its resize was rejected.
        return lambda: volume.inputs.pop("size")
    return declare_raw if refusal.guest else lambda: _remove_rejected_use(refusal, image)


def match_equal_timestamps(refusal: Refusal) -> Remedy | None:
    """QEMU can flush two files of equal size within one clock tick. The model has no links."""
    link = re.search(r"as `([^`]+)`, which has the same timestamps", refusal.message)
    return (lambda: refusal.hypervisor.get_path(link[1]).touch()) if link else None


_MATCHERS = (
    match_equal_timestamps,
    match_record_of_deleted_overlay,
    match_unrecorded_header,
    match_changed_source,
    match_undeclared_disk,
    match_live_only_disk,
    match_writable_base,
    match_outdated_volume,
    match_overlay_of_snapshot_base,
    match_rename_without_alias,
    match_removal_beside_new_volume,
    match_volume_in_use,
    match_user_deleted_in_same_run,
    match_resized_volume,
    match_name_conflict,
    match_changed_format,
    match_replaced_volume,
    match_missing_volume,
    match_outage,
)
