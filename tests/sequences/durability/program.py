"""Renders one stack of the model as the resources of a YAML program."""

from copy import deepcopy

from lab.programs import declare_resource, format_urn
from lab.stack import Json

from ..model import format_reference
from .model import Disk, Guest, Model, Volume


def render_program(model: Model, stack: str) -> Json:
    volumes = {v.resource: _render_volume(model, v) for v in model.get_volumes(stack)}
    guests = {g.resource: _render_guest(model, g) for g in model.get_guests(stack)}
    return deepcopy(volumes | guests)


def _render_reference(volume: Volume, stack: str) -> str:
    return format_reference(volume.resource) if volume.stack == stack else volume.image.path


def _render_volume(model: Model, volume: Volume) -> Json:
    base = volume.image.backing and model.find_volume(volume.image.backing)
    previous = volume.has_alias and volume.previous_resource
    options = {"aliases": [format_urn("Volume", previous)]} if previous else {}
    options |= {"ignoreChanges": ["format"]} if volume.ignores_format else {}
    base_id = _render_reference(base, volume.stack) if base else None
    return declare_resource("Volume", options, baseVolumeId=base_id, **volume.inputs)


def _render_disk(disk: Disk, stack: str) -> Json:
    source = {"volumeId": _render_reference(disk.volume, stack)} if disk.volume else {}
    return source | (disk.inputs or {})


def _render_guest(model: Model, guest: Guest) -> Json:
    disks = guest.get_declared_disks()
    # A literal path gives the engine no dependency, and so no order of deletion.
    images = [image for disk in disks if not disk.volume for image in disk.top.get_chain()]
    dependencies = [v.resource for v in model.get_volumes(guest.stack) if v.image in images]
    dependencies += [predecessor.resource for predecessor in guest.predecessors]
    options = {"dependsOn": [f"${{{name}}}" for name in dependencies]}
    if guest.previous_resource:
        options["aliases"] = [format_urn("Domain", guest.previous_resource)]
    items = [_render_disk(disk, guest.stack) for disk in disks]
    return declare_resource("Domain", options, disks=items, **guest.inputs)
