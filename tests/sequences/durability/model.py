"""The expected state: two programs, their guests' disks, and the content of every image file."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from lab.programs import DEFAULT_POOL_PATH, MIB
from lab.stack import Json

from ..model import NotApplicableError

T = TypeVar("T")

POOL_DIRECTORIES = {"default": DEFAULT_POOL_PATH, "extra": "/var/lib/libvirt/extra"}
"""The pools, which belong to neither stack."""
OUTSIDE_DIRECTORY = "/var/lib/libvirt/outside"
"""A directory that is in no pool."""
FORMATS = ("raw", "qcow2")
FIRST_STACK, SECOND_STACK = "first", "second"


@dataclass(eq=False)
class Image:
    """An image file."""

    format: str
    path: str = ""
    """Empty until the provider has created the file."""
    size: int = MIB
    """A lower bound of the virtual size."""
    backing: "Image | None" = None
    blocks: dict[int, int] = field(default_factory=dict)
    """The fill byte of each written block by offset, including those of the backing chain."""
    has_header: bool = False
    """Whether the guest-visible content starts with the qcow2 header that names the canary."""
    is_invalid: bool = False
    """Whether an out-of-band operation has changed its backing file."""
    was_detached: bool = False
    """Whether it was detached out of band, so that another file may have its target."""
    successors: list["Image"] = field(default_factory=list)
    """The files that a guest has written instead of this one, while its program named this one."""

    def get_chain(self) -> list["Image"]:
        return [self, *(self.backing.get_chain() if self.backing else [])]

    def copy_content(self, source: "Image") -> None:
        self.blocks, self.has_header = dict(source.blocks), source.has_header
        self.size = max(self.size, source.size)

    def is_in_pool(self) -> bool:
        return not self.path.startswith(OUTSIDE_DIRECTORY)


@dataclass(eq=False)
class Volume:
    """A Volume resource."""

    resource: str
    stack: str
    inputs: Json
    image: Image
    clone_source: Image | None = None
    is_missing: bool = False
    """Whether its file was deleted or moved out of band, and has not been created again."""
    is_replaced: bool = False
    """Whether `image` was created out of band with another format, and so must not be deleted."""
    ignores_format: bool = False
    is_resizing: bool = False
    previous_resource: str | None = None
    """Its resource name before a rename in this run."""
    has_alias: bool = False

    def get_declared_size(self) -> int:
        return int(self.inputs.get("size", "0").removesuffix("MiB")) * MIB


@dataclass(eq=False)
class Disk:
    """A guest device, which is identified by its serial."""

    serial: str
    top: Image
    """The file that the guest writes."""
    source: Image
    """The file that the program names."""
    inputs: Json | None
    """Its item of `disks`, or None if it was attached out of band."""
    volume: Volume | None = None
    """The resource that `volumeId` refers to, unless `inputs` has a literal path."""
    target: str | None = None
    """None while it is not attached."""
    is_live_only: bool = False
    is_detached_out_of_band: bool = False
    is_swapped: bool = False
    """Whether a rename without an alias may have given it another volume during this run."""

    def set_top(self, image: Image) -> None:
        self.top = image
        self.source.successors.append(image)

    def is_diverged(self) -> bool:
        return self.source not in self.top.get_chain()


@dataclass(eq=False)
class Guest:
    """A Domain resource. `name` and `qemu_id` are as last observed on the host."""

    resource: str
    stack: str
    inputs: Json
    disks: list[Disk] = field(default_factory=list)
    removed_disks: list[Disk] = field(default_factory=list)
    """The disks that the program no longer declares, and that are still attached."""
    uuid: str | None = None
    name: str = ""
    qemu_id: str | None = None
    """libvirt's domain id, which is new for each QEMU process, or None if it is stopped."""
    snapshots: dict[str, list[Image]] = field(default_factory=dict)
    """The images that each snapshot definition refers to."""
    predecessors: list["Guest"] = field(default_factory=list)
    """The guests that must release a disk before this one is updated."""
    previous_resource: str | None = None
    may_restart: bool = False
    """Whether an edit of this run may need a restart."""
    has_removed_disk: bool = False
    """Whether an edit of this run removed an item of `disks`."""
    is_removed: bool = False

    def get_declared_disks(self) -> list[Disk]:
        return [disk for disk in self.disks if disk.inputs is not None]

    def is_renamed(self) -> bool:
        return self.name not in ("", self.inputs["name"])

    def may_run(self) -> bool:
        return bool(self.qemu_id or self.inputs["running"])


@dataclass
class Outage:
    """Storage that is unavailable for one Pulumi command."""

    pool: str
    restore: Callable[[], object]


class Model:
    def __init__(self) -> None:
        self.random = random.Random()
        self.guests: list[Guest] = []
        self.volumes: list[Volume] = []
        self.removed_volumes: list[Volume] = []
        """The volumes that the program no longer declares, until a run succeeds."""
        self.images: list[Image] = []
        """The files that must exist."""
        self.outage: Outage | None = None
        self._name_count = 0

    def generate_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count:03}"

    def choose_item(self, items: Iterable[T]) -> T:
        candidates = list(items)
        if not candidates:
            raise NotApplicableError
        return self.random.choice(candidates)

    def draw_boolean(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def get_guests(self, stack: str) -> list[Guest]:
        return [guest for guest in self.guests if guest.stack == stack and not guest.is_removed]

    def get_volumes(self, stack: str) -> list[Volume]:
        return [volume for volume in self.volumes if volume.stack == stack]

    def iterate_disks(self) -> Iterator[tuple[Guest, Disk]]:
        """Every disk that is attached or declared."""
        return (
            (guest, disk) for guest in self.guests for disk in guest.disks + guest.removed_disks
        )

    def get_users(self, image: Image) -> list[tuple[Guest, Disk]]:
        """The disks that have `image` in their backing chain or as their declared source."""
        return [
            (guest, disk)
            for guest, disk in self.iterate_disks()
            if image is disk.source or image in disk.top.get_chain()
        ]

    def get_overlays(self, image: Image) -> list[Image]:
        """The images above `image` in any backing chain, including those not yet created."""
        declared = [volume.image for volume in self.volumes if not volume.image.path]
        return [other for other in self.images + declared if image in other.get_chain()[1:]]

    def get_current_layer(self, image: Image) -> Image:
        """The top of the external snapshots of `image`, or else `image` itself."""
        disks = [disk for _, disk in self.get_users(image) if disk.target]
        return next((d.top for d in disks if d.source is image and not d.is_diverged()), image)

    def find_volume(self, image: Image) -> Volume | None:
        return next((v for v in self.volumes + self.removed_volumes if v.image is image), None)

    def is_being_cloned(self, image: Image) -> bool:
        return any(v.clone_source is image and not v.image.path for v in self.volumes)

    def is_unused(self, image: Image) -> bool:
        return not (
            self.get_users(image) or self.get_overlays(image) or self.is_being_cloned(image)
        )

    def add_volume(self, stack: str, image: Image, **inputs: object) -> Volume:
        """Chooses the pool, and whether it has a `name`, unless `inputs` has them."""
        resource = self.generate_name("volume")
        defaults = {"pool": self.choose_item(POOL_DIRECTORIES), "format": image.format}
        if self.draw_boolean(0.6):
            defaults["name"] = resource
        self.volumes.append(Volume(resource, stack, defaults | inputs, image))
        return self.volumes[-1]

    def attach_volume(self, guest: Guest, volume: Volume) -> Disk:
        serial = self.generate_name("disk")
        inputs = {"serial": serial} | ({"bus": "scsi"} if self.draw_boolean(0.2) else {})
        disk = Disk(serial, volume.image, volume.image, inputs, volume)
        guest.disks.insert(self.random.randint(0, len(guest.disks)), disk)
        return disk

    def remove_disk(self, guest: Guest, disk: Disk) -> None:
        guest.disks.remove(disk)
        guest.has_removed_disk = True
        if disk.target:
            guest.removed_disks.append(disk)

    def remove_volume(self, volume: Volume) -> None:
        self.volumes.remove(volume)
        self.removed_volumes.append(volume)

    def complete_run(self, stack: str) -> None:
        """Records the effects of a run of `stack` that succeeded."""
        for volume in self.get_volumes(stack):
            if volume.is_resizing and not volume.is_missing:
                image = volume.image
                tops = [d.top for _, d in self.get_users(image) if image in d.top.get_chain()]
                for resized in tops or ([] if self.get_overlays(image) else [image]):
                    resized.size = max(resized.size, volume.get_declared_size())
            volume.is_resizing, volume.previous_resource, volume.has_alias = False, None, False
        for guest in self.get_guests(stack):
            guest.predecessors, guest.previous_resource = [], None
            guest.may_restart = guest.has_removed_disk = False
