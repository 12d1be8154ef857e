"""Compares the host with the model, through virsh and QEMU and never through the provider."""

import random
from collections.abc import Collection
from xml.etree.ElementTree import Element

from lab import Hypervisor

from ..checker import assert_equal, assert_same_items, get_xml_value
from .host import (
    CANARY_CONTENT,
    CANARY_PATH,
    HEADER_SIZE,
    dump_domains,
    run_device_commands,
    run_file_commands,
)
from .kernel import wait_until_booted
from .model import OUTSIDE_DIRECTORY, POOL_DIRECTORIES, Disk, Guest, Image, Model

BLOCK_SIZE = 4096
UNWRITTEN_OFFSET = HEADER_SIZE
"""A block that no guest writes. It is zero, unless the canary is a backing file."""


def build_read_commands(image: Image) -> list[str]:
    """The qemu-io commands that verify the content and the minimum size of `image`."""
    blocks = {UNWRITTEN_OFFSET: 0, image.size - BLOCK_SIZE: 0} | image.blocks
    first_byte = ord("Q") if image.has_header else 0
    reads = [f"read -P {byte} {offset} {BLOCK_SIZE}" for offset, byte in blocks.items()]
    return [f"read -P {first_byte} 0 1", *reads]


class ModelChecker:
    def __init__(self, model: Model, hypervisor: Hypervisor, seed: int) -> None:
        self.model, self.hypervisor = model, hypervisor
        self._random = random.Random(seed)
        self._paths: set[str] = set()

    def check_invariant(self, stack: str, announced_restarts: Collection[str] = ()) -> None:
        """Must pass after any command of `stack`. Each guest then writes a block to each disk."""
        model, hypervisor = self.model, self.hypervisor
        pools, _, uuids = hypervisor.run_virsh(
            "pool-list --name; echo /; list --all --uuid"
        ).partition("/")
        assert_same_items("the active pools", pools.split(), POOL_DIRECTORIES)
        assert hypervisor.get_path(CANARY_PATH).read_bytes() == CANARY_CONTENT, "the canary changed"
        self._check_files(stack)

        devices: dict[Guest, dict[str, Image]] = {}
        for current, persistent in dump_domains(hypervisor, uuids.split()):
            uuid, name = get_xml_value(current, "uuid"), get_xml_value(current, "name")
            (guest,) = (g for g in model.guests if (g.uuid or g.inputs["name"]) in (uuid, name))
            guest.uuid, guest.name = uuid, str(name)
            self._check_process(guest, current.get("id"), guest.resource in announced_restarts)
            devices[guest] = self._check_disks(guest, current, persistent)
        for guest in [guest for guest in model.guests if guest.uuid and guest not in devices]:
            assert guest.is_removed, f"the domain of {guest.resource} is missing"
            model.guests.remove(guest)
        self._check_content(devices)

    def check_applied(self, stack: str, is_refreshed: bool) -> None:
        """Must pass after a successful run of `stack`. Call `check_invariant` first."""
        model = self.model
        for guest in [guest for guest in model.guests if guest.stack == stack]:
            assert guest.uuid, f"{guest.resource} was not created"
            assert not guest.is_removed, f"{guest.resource} was not deleted"
            assert_equal(f"{guest.resource}.running", bool(guest.qemu_id), guest.inputs["running"])
            for disk in guest.disks:
                is_exempt = disk.is_detached_out_of_band and not is_refreshed
                assert disk.target or is_exempt, f"{disk.serial} was not attached"
            for disk in guest.removed_disks:
                assert disk.is_diverged(), f"{disk.serial} was not detached"
                # The program never named its file, so it is equivalent to an out-of-band disk.
                disk.inputs, disk.volume, disk.source = None, None, disk.top
                guest.disks.append(disk)
            guest.removed_disks = []
        for volume in model.get_volumes(stack):
            is_exempt = volume.is_missing and not is_refreshed
            assert volume.image.path or is_exempt, f"{volume.resource} was not created"
        for volume in model.removed_volumes:
            assert volume.image not in model.images, f"{volume.resource} was not deleted"
        model.removed_volumes = []
        assert_same_items("the image files", self._paths, (image.path for image in model.images))

    def _check_files(self, stack: str) -> None:
        """Records the files that the provider has created and deleted."""
        model = self.model
        self._paths = {
            f"{directory}/{file.name}"
            for directory in (*POOL_DIRECTORIES.values(), OUTSIDE_DIRECTORY)
            for file in self.hypervisor.get_path(directory).iterdir()
        }
        removed = [volume.image for volume in model.removed_volumes if not volume.is_replaced]
        deleted = [image for image in model.images if image.path not in self._paths]
        for image in deleted:
            assert image in removed, f"{image.path} was deleted"
            model.images.remove(image)
        for overlay in [o for image in deleted for o in model.get_overlays(image)]:
            # The provider cannot find an overlay that is in no pool and that no guest uses.
            is_visible = overlay.is_in_pool() or model.get_users(overlay)
            assert not is_visible, f"a backing file of {overlay.path} was deleted"
            self.hypervisor.get_path(overlay.path).unlink()
            self._paths.remove(overlay.path)
            model.images.remove(overlay)

        new_paths = self._paths - {image.path for image in model.images}
        for volume in [volume for volume in model.get_volumes(stack) if not volume.image.path]:
            image, directory = volume.image, POOL_DIRECTORIES[volume.inputs["pool"]]
            prefix = f"{directory}/{volume.inputs.get('name', volume.resource)}"
            image.path = next((path for path in new_paths if path.startswith(prefix)), "")
            if image.path:
                image.size, volume.is_missing = max(image.size, volume.get_declared_size()), False
                if volume.clone_source:
                    image.copy_content(model.get_current_layer(volume.clone_source))
                elif image.backing:
                    image.copy_content(image.backing)
                model.images.append(image)

    def _check_process(self, guest: Guest, qemu_id: str | None, is_announced: bool) -> None:
        if guest.qemu_id and guest.inputs["running"] and not guest.is_removed:
            assert qemu_id, f"{guest.resource} was stopped"
            assert qemu_id == guest.qemu_id or is_announced, (
                f"{guest.resource} restarted unannounced"
            )
        if qemu_id and qemu_id != guest.qemu_id:
            wait_until_booted(self.hypervisor, guest.name)
        guest.qemu_id = qemu_id

    def _check_disks(self, guest: Guest, current: Element, persistent: Element) -> dict[str, Image]:
        """Returns the image of each device of a running guest, by the device's alias."""
        current_disks, persistent_disks = (
            {
                get_xml_value(element, "serial"): element
                for element in definition.findall("devices/disk")
            }
            for definition in (current, persistent)
        )
        guest.removed_disks = [disk for disk in guest.removed_disks if disk.serial in current_disks]
        disks = guest.disks + guest.removed_disks
        unexpected = current_disks.keys() - {disk.serial for disk in disks}
        assert not unexpected, f"{guest.resource} has the unexpected disks {unexpected}"
        devices = {}
        for disk in [disk for disk in disks if not disk.is_swapped]:
            element = current_disks.get(disk.serial)
            if element is None:
                assert not disk.target, (
                    f"{disk.serial} is no longer {disk.target} of {guest.resource}"
                )
                continue
            self._check_device(disk, element)
            disk.is_live_only &= disk.serial not in persistent_disks
            if disk in guest.disks and not disk.is_live_only:
                assert disk.serial in persistent_disks, f"{disk.serial} is not persistent"
                self._check_device(disk, persistent_disks[disk.serial])
            if guest.qemu_id:
                devices[str(get_xml_value(element, "alias/@name"))] = disk.top
        return devices

    def _check_device(self, disk: Disk, element: Element) -> None:
        if not disk.target:
            overlays = self.model.get_overlays(disk.top)
            paths = [o.path for o in overlays if o.is_in_pool() and not o.is_invalid]
            assert not paths, f"{disk.serial} writes to the base of {paths}"
            disk.target, disk.is_detached_out_of_band = get_xml_value(element, "target/@dev"), False
        assert_equal(
            f"the target, source and format of {disk.serial}",
            tuple(
                get_xml_value(element, path)
                for path in ("target/@dev", "source/@file", "driver/@type")
            ),
            (disk.target, disk.top.path, disk.top.format),
        )

    def _check_content(self, devices: dict[Guest, dict[str, Image]]) -> None:
        """`_check_device` has verified that a stopped guest would open the same files."""
        model = self.model
        for guest, images in devices.items():
            commands = {alias: self._build_commands(image) for alias, image in images.items()}
            run_device_commands(self.hypervisor, guest.name, commands)
        open_images = [d.top for guest, d in model.iterate_disks() if guest.qemu_id and d.target]
        closed = [i for i in model.images if i not in open_images and not i.is_invalid]
        run_file_commands(self.hypervisor, {image: self._build_commands(image) for image in closed})

    def _build_commands(self, image: Image) -> list[str]:
        commands = build_read_commands(image)
        if not self.model.get_overlays(image):
            offset = self._random.randrange(UNWRITTEN_OFFSET + BLOCK_SIZE, image.size, BLOCK_SIZE)
            image.blocks[offset] = self._random.randrange(1, CANARY_CONTENT[0])
            commands.append(f"write -P {image.blocks[offset]} {offset} {BLOCK_SIZE}")
        return commands
