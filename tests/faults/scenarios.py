"""The resources to create, update and delete, and readers of their state on the hypervisor."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from lab import Hypervisor
from lab.disk_io import format_disk_xml
from lab.programs import DEFAULT_POOL_PATH, define_domain
from lab.snapshots import list_internal_snapshots
from lab.stack import Json, Stack
from lab.volumes import generate_random_bytes

_DISK_DIRECTORY = "/var/lib/libvirt/disks"
_IGNITION = '{"ignition": {"version": "3.3.0"}, "note": "%s"}'
_SHARED_NETWORK = """
    <network><name>shared</name>
      <ip address='172.16.0.1' prefix='12'>
        <dhcp><range start='172.16.0.2' end='172.16.0.9'/></dhcp>
      </ip>
    </network>
"""
# The values that differ between two objects with equal inputs.
_GENERATED_VALUES = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(\w\w:){5}\w\w|(virbr|vnet|/pts/|domain-|channel/)\d+"
    r"| (id|index|connections)='\d+'|<(capacity|allocation|available) .*|(?<=x)-[0-9a-f]{7}"
    r"|<backingStore/>|<alias .*|<pulumi:startOwed.*|</?metadata/?>"
    r"|(?:(?<=-undo-)|(?<=snapshot-))[0-9a-f]{8}"
)


@dataclass(frozen=True)
class Instance:
    """One of the resources of a scenario, with a unique name and unique addresses."""

    number: int

    @property
    def name(self) -> str:
        return f"s{self.number}x"

    @property
    def octets(self) -> str:
        """The second and third octets of its IP addresses."""
        return f".{16 + self.number // 250}.{self.number % 250}."

    @property
    def mac(self) -> str:
        return f"52:54:00:aa:{self.number // 256:02x}:{self.number % 256:02x}"

    def declare_disk(self, letter: str) -> Json:
        return {"file": f"{_DISK_DIRECTORY}/{self.name}{letter}", "format": "raw"}


HostReader = Callable[[Hypervisor, Instance], str]


@dataclass(frozen=True)
class Scenario:
    kind: str
    build_inputs: Callable[[Instance], Json]
    build_changes: Callable[[Instance], Json]
    """The inputs that its update changes."""
    read_host: HostReader
    is_live: bool = False
    """Whether the update must not restart the guest."""
    create_dependencies: Callable[[Hypervisor, Instance], None] = lambda *_: None
    """Creates what only this scenario's instances refer to."""

    def capture_snapshot(self, hypervisor: Hypervisor, instance: Instance) -> list[str]:
        """The host's state, normalized to be equal for all instances after the same operation."""
        text = self.read_host(hypervisor, instance)
        text = (
            _GENERATED_VALUES.sub("", text)
            .replace(instance.name, "NAME")
            .replace(instance.octets, ".N.")
        )
        return sorted(filter(None, map(str.strip, text.splitlines())))


def create_dependencies(hypervisor: Hypervisor, stack: Stack) -> None:
    """Creates the network, directory and images that the scenarios refer to."""
    hypervisor.define_object("network", _SHARED_NETWORK)
    hypervisor.run_virsh("net-start", "shared")
    hypervisor.get_path(_DISK_DIRECTORY).mkdir()
    (stack.project / "image.raw").write_bytes(generate_random_bytes(1 << 20))
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/base").write_bytes(
        generate_random_bytes(1 << 20, seed=1)
    )
    hypervisor.run_virsh("pool-refresh", "default")


def create_disk_files(hypervisor: Hypervisor, instance: Instance) -> None:
    for seed, letter in enumerate("ab"):
        hypervisor.get_path(instance.declare_disk(letter)["file"]).write_bytes(
            generate_random_bytes(1 << 16, seed)
        )


def _build_virsh_reader(*commands: str) -> HostReader:
    """A reader that runs `commands` with `NAME` replaced by the instance's, and ignores errors."""
    batch = "; ".join([*commands, "echo"])
    return lambda hypervisor, instance: hypervisor.run_virsh(batch.replace("NAME", instance.name))


def _combine_readers(*readers: HostReader) -> HostReader:
    return lambda hypervisor, instance: "\n".join(
        reader(hypervisor, instance) for reader in readers
    )


def _filter_by_instance(reader: HostReader) -> HostReader:
    def read_matching_lines(hypervisor: Hypervisor, instance: Instance) -> str:
        all_lines = reader(hypervisor, instance).splitlines()
        return "\n".join(
            line for line in all_lines if instance.name in line or instance.octets in line
        )

    return read_matching_lines


def _read_secret_files(hypervisor: Hypervisor, instance: Instance) -> list[tuple[str, str]]:
    """The XML and the value of each secret that names `instance`, except volume records."""
    files = hypervisor.get_path("/etc/libvirt/secrets").glob("*.xml")
    secrets = [(file.read_text(), file.with_suffix(".base64")) for file in files]
    secrets = [
        (xml, value)
        for xml, value in secrets
        if instance.name in xml and not _is_record(hypervisor, xml)
    ]
    return [(xml, value.read_text() if value.exists() else "") for xml, value in secrets]


def _is_record(hypervisor: Hypervisor, secret_xml: str) -> bool:
    """Whether `secret_xml` is the record of an existing volume. Any other record is a leak."""
    path = re.search("<volume>(.*)/pulumi-record<", secret_xml)
    return bool(path and hypervisor.get_path(path[1]).exists())


def _read_secrets(hypervisor: Hypervisor, instance: Instance) -> str:
    return "\n".join(map("\n".join, _read_secret_files(hypervisor, instance)))


def _read_volumes(hypervisor: Hypervisor, instance: Instance) -> str:
    """The SHA-256 of each volume's guest-visible content, or `unfinished` for a marked volume."""
    markers = _read_secrets(hypervisor, instance)
    lines = ["unfinished" for _ in _read_secret_files(hypervisor, instance)]
    for file in hypervisor.get_path(DEFAULT_POOL_PATH).glob(f"{instance.name}*"):
        if f"/{file.name}<" in markers:
            continue
        content = file.read_bytes()
        if content.startswith(b"QFI"):
            hypervisor.run_command(
                "qemu-img", "convert", f"{DEFAULT_POOL_PATH}/{file.name}", "/run/content"
            )
            content = hypervisor.get_path("/run/content").read_bytes()
        content = content.replace(instance.name.encode(), b"")
        lines.append(f"{file.name} {hashlib.sha256(content).hexdigest()}")
    return "\n".join(lines)


def _hash_disk_files(hypervisor: Hypervisor, instance: Instance) -> str:
    files = [hypervisor.get_path(instance.declare_disk(letter)["file"]) for letter in "ab"]
    return "\n".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)


def _read_start_marker(hypervisor: Hypervisor, instance: Instance) -> str:
    """Only the persistent marker counts. The live XML keeps the copy that it started with."""
    persistent_xml = _build_virsh_reader("dumpxml NAME --inactive")(hypervisor, instance)
    return "start pending" if "<pulumi:startOwed" in persistent_xml else ""


def _build_object_reader(prefix: str, list_command: str) -> HostReader:
    definitions = _build_virsh_reader(f"{prefix}dumpxml NAME", f"{prefix}dumpxml NAME --inactive")
    list_commands = [f"{list_command} --name", f"{list_command} --name --all --autostart"]
    return _combine_readers(definitions, _filter_by_instance(_build_virsh_reader(*list_commands)))


_read_entries = _filter_by_instance(
    _build_virsh_reader("net-dumpxml shared", "net-dumpxml shared --inactive")
)
_read_network = _build_object_reader("net-", "net-list")
_read_domain = _combine_readers(
    _build_object_reader("", "list"), _read_entries, _hash_disk_files, _read_start_marker
)


def _build_named_inputs(**inputs: object) -> Callable[[Instance], Json]:
    return lambda instance: {"name": instance.name} | inputs


def _build_size_change(_: Instance) -> Json:
    return {"size": "2MiB"}


def _build_network_inputs(instance: Instance) -> Json:
    return {"name": instance.name, "mode": "isolated", "addresses": [f"10{instance.octets}0/24"]}


def _declare_reserved_nics(instance: Instance, *last_octets: int) -> list[Json]:
    return [
        {"networkName": "shared", "addresses": [f"172{instance.octets}{n}"]} for n in last_octets
    ]


def _build_domain_inputs(instance: Instance) -> Json:
    return {
        "name": instance.name,
        "memory": "32MiB",
        "maxVcpu": 2,
        "vcpu": 1,
        "disks": [instance.declare_disk("a")],
        "shutdownTimeout": "30s",
    }


def _build_snapshot_scenario(image_format: str) -> Scenario:
    """A snapshot of a running domain, whose update is a revert."""

    def start_domain(hypervisor: Hypervisor, instance: Instance) -> None:
        path = instance.declare_disk("c")["file"]
        hypervisor.run_command("qemu-img", "create", "-f", image_format, path, "1M")
        define_domain(hypervisor, instance.name, format_disk_xml(path, "vda", image_format))
        hypervisor.run_virsh("start", instance.name)

    def list_files(hypervisor: Hypervisor, instance: Instance) -> str:
        files = hypervisor.get_path(_DISK_DIRECTORY).glob(f"{instance.name}c*")
        tags = list_internal_snapshots(hypervisor, instance.declare_disk("c")["file"])
        return "\n".join([*(file.name for file in files), *(f"internal {tag}" for tag in tags)])

    commands = ("snapshot-list NAME --name", "domstate NAME", "domblklist NAME --inactive")
    return Scenario(
        "DomainSnapshot",
        lambda s: {"name": s.name, "domainId": s.name, "shutdownTimeout": "0s"},
        lambda _: {"revertTrigger": "1"},
        _combine_readers(_build_virsh_reader(*commands), list_files, _read_start_marker),
        create_dependencies=start_domain,
    )


SCENARIOS = {
    "pool": Scenario(
        "Pool",
        lambda s: {"name": s.name, "path": f"/var/lib/libvirt/{s.name}"},
        lambda _: {"permissions": {"mode": "0750"}, "autostart": False},
        _build_object_reader("pool-", "pool-list"),
    ),
    "empty volume": Scenario(
        "Volume", _build_named_inputs(size="1MiB"), _build_size_change, _read_volumes
    ),
    "image": Scenario(
        "Volume", _build_named_inputs(source="image.raw"), _build_size_change, _read_volumes
    ),
    "unnamed image": Scenario(
        "Volume", lambda _: {"source": "image.raw"}, _build_size_change, _read_volumes
    ),
    "overlay": Scenario(
        "Volume",
        lambda _: {"baseVolumeId": f"{DEFAULT_POOL_PATH}/base"},
        _build_size_change,
        _read_volumes,
    ),
    "clone": Scenario(
        "Volume", _build_named_inputs(cloneFrom="default/base"), _build_size_change, _read_volumes
    ),
    "cloud-init": Scenario(
        "CloudInitDisk",
        _build_named_inputs(userData="#cloud-config\nhostname: one\n"),
        lambda _: {"userData": "#cloud-config\nhostname: two\n"},
        _read_volumes,
    ),
    "ignition": Scenario(
        "Ignition",
        lambda _: {"content": _IGNITION % "one"},
        lambda _: {"content": _IGNITION % "longer"},
        _read_volumes,
    ),
    "combustion": Scenario(
        "Combustion",
        _build_named_inputs(content="#!/bin/sh\necho one\n"),
        lambda _: {"content": "#!/bin/sh\necho longer\n"},
        _read_volumes,
    ),
    "secret": Scenario(
        "Secret",
        lambda s: {"usage": {"type": "iscsi", "name": s.name}, "value": "one"},
        lambda _: {"value": "two"},
        _read_secrets,
    ),
    "network, live": Scenario(
        "Network",
        lambda s: (
            _build_network_inputs(s) | {"dhcp": {"hosts": [{"mac": s.mac, "ip": f"10{s.octets}5"}]}}
        ),
        lambda s: {
            "dhcp": {"hosts": [{"mac": s.mac, "ip": f"10{s.octets}6"}]},
            "dns": {"txts": [{"name": "note", "value": "text"}]},
        },
        _read_network,
    ),
    "network, restart": Scenario(
        "Network", _build_network_inputs, lambda _: {"domain": "lab.test"}, _read_network
    ),
    "reservation": Scenario(
        "DhcpReservation",
        lambda s: {"networkName": "shared", "mac": s.mac, "ip": f"172{s.octets}5"},
        lambda s: {"ip": f"172{s.octets}6"},
        _read_entries,
    ),
    "record": Scenario(
        "DnsRecord",
        lambda s: {"networkName": "shared", "name": s.name, "value": "one"},
        lambda _: {"value": "two"},
        _read_entries,
    ),
    "stopped domain": Scenario(
        "Domain",
        lambda s: (
            _build_domain_inputs(s)
            | {"running": False, "networkInterfaces": _declare_reserved_nics(s, 5)}
        ),
        lambda s: {
            "disks": [s.declare_disk("b")],
            "networkInterfaces": _declare_reserved_nics(s, 6, 7),
        },
        _read_domain,
    ),
    "domain, live": Scenario(
        "Domain",
        _build_domain_inputs,
        lambda s: {
            "title": "changed",
            "vcpu": 2,
            "disks": [s.declare_disk("a"), s.declare_disk("b")],
            "networkInterfaces": _declare_reserved_nics(s, 5),
        },
        _read_domain,
        is_live=True,
    ),
    "domain, restart": Scenario(
        "Domain", _build_domain_inputs, lambda _: {"maxVcpu": 3, "autostart": True}, _read_domain
    ),
    "internal snapshot": _build_snapshot_scenario("qcow2"),
    "external snapshot": _build_snapshot_scenario("raw"),
}
