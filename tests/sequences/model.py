"""A randomly edited program, and the host state that the documentation specifies for it."""

import random
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from lab.programs import DEFAULT_POOL_PATH, MIB, declare_resource
from lab.stack import Json

T = TypeVar("T")

POOL_ROOT = "/var/lib/libvirt/pools"
MARKER_BYTES = 64 * 1024
"""The length of a marker block. The first block of a disk is reserved for the guest."""
MANAGEMENT_NETWORK = "net"
"""The network over which every booted guest serves its report."""


class NotApplicableError(Exception):
    """The program has nothing that this edit could change."""


def format_reference(name: str) -> str:
    return f"${{{name}.id}}"


def parse_reference(reference: str) -> str:
    return reference[2:].partition(".")[0]


def filter_by_kind(resources: Json, kind: str) -> dict[str, Json]:
    return {n: r["properties"] for n, r in resources.items() if r["type"] == f"libvirt:{kind}"}


def get_volume_names(domain: Json) -> list[str]:
    return [parse_reference(disk["volumeId"]) for disk in domain.get("disks", [])]


def get_network_name(inputs: Json) -> str:
    """The network of an interface or an entry."""
    return parse_reference(inputs.get("networkId") or inputs["networkName"])


class Model:
    """Every object except a domain has the name of its resource."""

    def __init__(self, seed: int, directory: Path) -> None:
        self.random = random.Random(seed)
        self.directory = directory
        self.resources: Json = {}
        self.previous_resources: Json = {}
        """The program of the last run."""
        self.last_inputs: dict[str, Json] = {}
        """The last value of each input. Some inputs keep it when they are unset."""
        self.markers: dict[str, dict[int, int]] = {}
        """For each volume, the fill byte of the marker block at each offset."""
        self._last_number = 0

    def record_applied(self) -> None:
        """Records the current program as applied."""
        self.last_inputs = {
            name: self.last_inputs.get(name, {}) | deepcopy(resource["properties"])
            for name, resource in self.resources.items()
        }
        self.previous_resources = deepcopy(self.resources)

    def generate_number(self) -> int:
        """Returns a unique number."""
        self._last_number += 1
        return self._last_number

    def choose_item(self, choices: Iterable[T]) -> T:
        candidates = list(choices)
        if not candidates:
            raise NotApplicableError
        return self.random.choice(candidates)

    def choose_or_none(self, value: T, probability: float = 0.5) -> T | None:
        return value if self.random.random() < probability else None

    def get_resources(self, kind: str) -> dict[str, Json]:
        return filter_by_kind(self.resources, kind)

    def add_resource(self, kind: str, max_count: int, /, **properties: Any) -> str:
        if len(self.get_resources(kind)) >= max_count:
            raise NotApplicableError
        name = f"{kind.lower()}{self.generate_number()}"
        is_named = kind not in ("Secret", "DhcpReservation", "DnsRecord")
        self.resources[name] = declare_resource(
            kind, **({"name": name} if is_named else {}) | properties
        )
        return name

    def get_inputs(self, name: str) -> Json:
        properties: Json = self.resources[name]["properties"]
        return properties

    def get_effective_input(self, name: str, field: str, default: Any = None) -> Any:
        """The value of an input that keeps its last value when it is unset."""
        return self.get_inputs(name).get(field, self.last_inputs.get(name, {}).get(field, default))

    def get_volume_path(self, volume: str) -> str:
        pool = self.get_inputs(volume).get("pool")
        return (
            f"{POOL_ROOT}/{parse_reference(pool)}/{volume}"
            if pool
            else f"{DEFAULT_POOL_PATH}/{volume}"
        )

    def get_volume_size(self, volume: str) -> int:
        if size := self.get_effective_input(volume, "size"):
            return int(size.removesuffix("MiB")) * MIB
        base = self.get_inputs(volume).get("baseVolumeId")
        return self.get_volume_size(parse_reference(base)) if base else MIB

    def get_volume_format(self, volume: str) -> str:
        return str(
            self.get_effective_input(
                volume, "format", "raw" if self.get_effective_input(volume, "source") else "qcow2"
            )
        )

    def get_backing_volumes(self) -> set[str]:
        """The volumes that have an overlay at any time in the run."""
        all_volumes = [
            *filter_by_kind(self.previous_resources, "Volume").values(),
            *self.get_resources("Volume").values(),
        ]
        return {
            parse_reference(volume["baseVolumeId"])
            for volume in all_volumes
            if "baseVolumeId" in volume
        }

    def get_attachments(self, resources: Json) -> dict[str, str]:
        """The domain of each attached volume."""
        domains = filter_by_kind(resources, "Domain")
        return {
            volume: name for name, domain in domains.items() for volume in get_volume_names(domain)
        }

    def is_running(self, domain: str) -> bool:
        return bool(self.get_effective_input(domain, "running", True))

    def was_running(self, domain: str) -> bool:
        return domain in self.last_inputs and self.last_inputs[domain].get("running", True)

    def generate_address(self, network: str) -> str:
        """Returns an unused IP address in `network`."""
        subnet, number = self.get_inputs(network)["addresses"][0], self.generate_number()
        return f"{subnet.removesuffix('.0.0/16')}.{1 + number // 250}.{1 + number % 250}"

    def generate_mac(self) -> str:
        return "52:54:00:aa:{:02x}:{:02x}".format(*divmod(self.generate_number(), 256))

    def choose_network_reference(self, network: str) -> Json:
        """Refers to `network` by id or by name, at random."""
        return self.choose_item(
            [{"networkId": format_reference(network)}, {"networkName": f"${{{network}.name}}"}]
        )
