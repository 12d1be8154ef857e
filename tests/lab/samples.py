"""Valid inputs that together set every free-text property in schema.json, and tree traversals.

Each value contains `SECRET_MARKER` if its syntax allows that.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from .disk_io import format_disk_xml
from .http_server import HttpServer
from .hypervisor import Hypervisor
from .programs import DEFAULT_POOL_PATH, define_domain
from .project import require_artifact
from .stack import Json

SECRET_MARKER = "hush"
PropertyPath = tuple[str | int, ...]

_NETWORK_UUID, _CHAP_SECRET_UUID, _PASSPHRASE_UUID, _DOMAIN_UUID = (
    f"0000000{n}-1111-4222-8333-444444444444" for n in range(4)
)
_IQN = "iqn.2021-10.test.hush:store"
_IGNITION = '{"ignition": {"version": "3.3.0"}, "note": "hush-ignition"}\n'
_RATE = {"average": "1MiB", "peak": "2MiB", "burst": "3MiB"}
_BANDWIDTH = {"inbound": _RATE, "outbound": _RATE}
_VIRTUAL_PORT = {"type": "openvswitch", "profileId": "hush-profile"}


def load_schema() -> Json:
    package: Json = json.loads(require_artifact("schema.json", "schema").read_text())
    return package


def find_free_text_paths(properties: Json) -> set[str]:
    """The paths of the string properties that are not enums, such as `disks.serial`."""
    types = load_schema()["types"]

    def iterate_paths(path: str, definition: Json) -> Iterator[str]:
        definition = (
            types[definition["$ref"].removeprefix("#/types/")]
            if "$ref" in definition
            else definition
        )
        if child := definition.get("items") or definition.get("additionalProperties"):
            yield from iterate_paths(path, child)
        for name, field in definition.get("properties", {}).items():
            yield from iterate_paths(f"{path}.{name}", field)
        if definition["type"] == "string" and "enum" not in definition:
            yield path

    return {path for name, field in properties.items() for path in iterate_paths(name, field)}


def iterate_leaves(value: Any, path: PropertyPath = ()) -> Iterator[tuple[PropertyPath, Any]]:
    """Yields the path and the value of each scalar in `value`."""
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from iterate_leaves(child, (*path, key))


def map_leaves(
    value: Any, transform: Callable[[PropertyPath, Any], Any], path: PropertyPath = ()
) -> Any:
    """A copy of `value` with `transform` applied to each scalar."""
    if isinstance(value, dict):
        return {name: map_leaves(child, transform, (*path, name)) for name, child in value.items()}
    if isinstance(value, list):
        return [map_leaves(child, transform, (*path, index)) for index, child in enumerate(value)]
    return transform(path, value)


def format_schema_path(path: PropertyPath) -> str:
    """Formats `path` as `find_free_text_paths` does, without list indexes and map keys."""
    return "headers" if path[0] == "headers" else ".".join(s for s in path if isinstance(s, str))


def create_sample_inputs(hypervisor: Hypervisor, server: HttpServer) -> dict[str, list[Json]]:
    """Creates the referenced objects, and returns the inputs by resource type. No guest runs."""
    _create_dependencies(hypervisor)
    seed = {"pool": "default"}
    extra_xml = "<domain><description>hush-extra</description></domain>"
    documents = ("userData", "metaData", "networkConfig", "vendorData")
    samples: dict[str, list[Json]] = {
        "Domain": [
            _build_standalone_domain(),
            _build_dependent_domain(),
            {"extraXml": extra_xml, "running": False},
        ],
        "DomainSnapshot": [
            {"domainId": _DOMAIN_UUID, "name": "hush-id", "description": "hush-description"}
            | {"pool": "default", "revertTrigger": "hush-trigger", "shutdownTimeout": "63s"}
        ],
        "Network": _build_networks(),
        "Pool": _build_pools(),
        "Volume": _build_volumes(server),
        "CloudInitDisk": [
            seed | {"name": "hush-id.iso"} | {name: f"# hush-{name}\n" for name in documents}
        ],
        "Ignition": [seed | {"name": "hush-id.ign", "content": _IGNITION}],
        "Combustion": [seed | {"name": "hush-id.sh", "content": "# hush-combustion\n"}],
        "Secret": [{"usage": {"type": "tls", "name": "hush-usage"}, "value": "hush-value"}],
        "DhcpReservation": [
            {"networkId": _NETWORK_UUID, "mac": "52:54:00:00:00:01", "ip": "10.77.0.11"},
            {"networkName": "theirs", "mac": "52:54:00:00:00:02", "ip": "10.77.0.12"}
            | {"hostname": "hush-reserved"},
        ],
        "DnsRecord": [
            {
                "networkId": _NETWORK_UUID,
                "ip": "10.77.0.13",
                "hostnames": ["hush-id", "hush-alias"],
            },
            {"networkName": "theirs", "service": "hush-id", "protocol": "tcp"}
            | {"domain": "hush-id.test", "target": "hush-target"},
            {"networkName": "theirs", "name": "hush-id.test", "value": "hush-text"},
        ],
    }
    return {
        kind: [inputs | {"host": hypervisor.uri} for inputs in variants]
        for kind, variants in samples.items()
    }


def _create_dependencies(hypervisor: Hypervisor) -> None:
    hypervisor.define_object(
        "network",
        f"""<network><name>theirs</name><uuid>{_NETWORK_UUID}</uuid><portgroup name='hush-group'/>
        <ip address='10.77.0.1' prefix='24'><dhcp><range start='10.77.0.100' end='10.77.0.200'/>
        </dhcp></ip></network>""",
    )
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/ign").write_text(_IGNITION)
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/sh").write_text("true\n")
    commands = [f"vol-create-as default {name} 1M" for name in ("base", "data", "iso")]
    commands += ["vol-create-as default theirs 1M --format qcow2", "pool-refresh default"]
    disk = format_disk_xml(f"{DEFAULT_POOL_PATH}/theirs", image_format="qcow2")
    define_domain(hypervisor, "theirs", disk, f"<uuid>{_DOMAIN_UUID}</uuid>")
    for uuid, usage in (
        (_CHAP_SECRET_UUID, "<usage type='iscsi'><target>a</target></usage>"),
        (_PASSPHRASE_UUID, ""),
    ):
        file = hypervisor.directory / uuid
        file.write_text(f"<secret><uuid>{uuid}</uuid>{usage}</secret>")
        commands += [f"secret-define {file}", f"secret-set-value {uuid} --base64 a2V5"]
    hypervisor.run_virsh(";".join(commands))


def _build_standalone_domain() -> Json:
    """Inputs that libvirt converts to QEMU arguments without accessing the files or devices."""
    smbios_fields = ("manufacturer", "product", "version", "serial", "sku", "family")
    throughput_limits = {"readBytesSec": "1MiB", "writeBytesSec": "2MiB"}
    return {
        "name": "hush-machine",
        "title": "hush-title",
        "description": "hush-description",
        "arch": "x86_64",
        "machine": "q35",
        "memory": "64MiB",
        "maxMemory": "128MiB",
        "kernel": "/hush-kernel",
        "initrd": "/hush-initrd",
        "cmdline": "hush-cmdline",
        "cpu": {"model": "qemu64", "features": [{"name": "aes"}]},
        "disks": [
            {
                "volumeId": f"{DEFAULT_POOL_PATH}/data",
                "target": "sda",
                "ioTune": {"totalBytesSec": "1MiB"},
            }
            | {"serial": "hush-serial", "wwn": "5000c50015ea71ac"},
            {"file": "/hush-file", "format": "raw", "ioTune": throughput_limits},
        ],
        "networkInterfaces": [{"user": True, "mac": "02:00:00:77:00:03", "model": "e1000"}],
        "consoles": [{"logFile": "/hush-log"}],
        "filesystems": [{"target": "hush-tag", "source": "/hush-share"}],
        "graphics": {"listen": "127.0.0.77", "password": "hush"},
        "smbios": {name: f"hush-{name}" for name in smbios_fields} | {"oemStrings": ["hush-oem"]},
        "running": False,
        "shutdownTimeout": "61s",
        "ipTimeout": "62s",
    }


def _build_dependent_domain() -> Json:
    iscsi = {
        "protocol": "iscsi",
        "name": f"{_IQN}/1",
        "hosts": [{"name": "hush.invalid"}],
        "auth": {"username": "hush-user", "secretId": _CHAP_SECRET_UUID},
        "initiator": f"{_IQN}2",
    }
    return {
        "name": "hush-connected",
        "cpu": {"pinning": [{"vcpu": 0, "cpus": "0-1"}]},
        "memoryBacking": {"hugePages": True, "pageSize": "2MiB"},
        "nvram": {"template": "/hush-template"},
        "tpm": {"device": "/dev/hush-tpm"},
        "disks": [{"blockDevice": "/dev/hush-disk"}, {"network": iscsi}],
        "networkInterfaces": [
            {"networkId": _NETWORK_UUID, "portGroup": "hush-group", "bandwidth": _BANDWIDTH},
            {"networkName": "theirs", "addresses": ["10.77.0.14"], "hostname": "hush-guest"},
            {"bridge": "hush0", "virtualPort": _VIRTUAL_PORT, "filter": "hush-filter"},
            {"macvtap": "hush1"},
        ],
        "hostDevices": [
            {"pci": "0000:77:10.0", "guestAddress": "0000:00:17.0"},
            {"usb": "7777:0001"},
            {"mdev": "77777777-1111-4222-8333-444444444444"},
        ],
        "cloudInitDiskId": f"{DEFAULT_POOL_PATH}/iso",
        "ignitionId": f"{DEFAULT_POOL_PATH}/ign",
        "combustionId": f"{DEFAULT_POOL_PATH}/sh",
        "running": False,
    }


def _build_networks() -> list[Json]:
    service = {"service": "hush", "protocol": "tcp", "domain": "hush.test", "target": "hush-srv"}
    served = {
        "name": "hush-served",
        "mode": "isolated",
        "bridge": "hush2",
        "addresses": ["10.77.1.0/24"],
        "domain": "hush.test",
        "dhcp": {
            "ranges": [{"start": "10.77.1.100", "end": "10.77.1.200"}],
            "hosts": [{"mac": "02:00:00:77:00:04", "ip": "10.77.1.4", "hostname": "hush-host"}],
            "leaseTime": "77m",
            "bootFile": "hush-boot",
        },
        "dns": {
            "forwarders": [{"domain": "hush-other.test", "address": "10.77.1.5"}],
            "hosts": [{"ip": "10.77.1.6", "hostnames": ["hush-name"]}],
            "srvs": [service],
            "txts": [{"name": "hush-txt.test", "value": "hush-text"}],
        },
        "routes": [{"cidr": "10.77.2.0/24", "gateway": "10.77.1.7"}],
        "dnsmasqOptions": ["dhcp-option=15,hush-option"],
    }
    routed = {
        "name": "hush-routed",
        "mode": "route",
        "forwardDevices": ["hush3"],
        "addresses": ["10.77.3.0/24"],
        "dhcp": {"tftpRoot": "/hush-tftp"},
        "bandwidth": _BANDWIDTH,
        "extraXml": "<network><metadata><a:b xmlns:a='urn:a'>hush-note</a:b></metadata></network>",
        "running": False,
    }
    group = {"name": "hush-group", "virtualPort": _VIRTUAL_PORT, "bandwidth": _BANDWIDTH}
    bridged = {"name": "hush-bridged", "mode": "bridge", "bridge": "hush4", "running": False}
    return [served, routed, bridged | {"virtualPort": _VIRTUAL_PORT, "portGroups": [group]}]


def _build_pools() -> list[Json]:
    hosts = [{"name": "hush.invalid"}]
    credentials = {
        "initiator": f"{_IQN}2",
        "auth": {"username": "hush-user", "secretId": _CHAP_SECRET_UUID},
    }
    extra_xml = "<pool><target><permissions><label>hush-label</label></permissions></target></pool>"
    share = {"hosts": hosts, "dir": "/hush-export", "format": "nfs"}
    pools: list[Json] = [
        {"path": "/hush-dir", "permissions": {"mode": "0750"}, "extraXml": extra_xml},
        {"type": "netfs", "path": "/hush-mount", "source": share},
        {"type": "iscsi", "source": {"hosts": hosts, "devices": [_IQN]} | credentials},
        {"type": "logical", "source": {"name": "hush-group"}},
        {"type": "scsi", "source": {"adapter": "host77"}},
    ]
    return [{"name": f"hush-pool{n}", "running": False} | pool for n, pool in enumerate(pools)]


def _build_volumes(server: HttpServer) -> list[Json]:
    image = {
        "source": server.add_file("hush-image", b"data" * 128),
        "checksum": server.checksum_file_url,
        "headers": {"X-Token": "hush-token"},
        "permissions": {"mode": "0640"},
    }
    extra_xml = "<volume><target><compat>1.1</compat></target><!-- hush-comment --></volume>"
    volumes: list[Json] = [
        image | {"pool": "default"},
        {"baseVolumeId": f"{DEFAULT_POOL_PATH}/base", "size": "2MiB", "extraXml": extra_xml},
        {"cloneFrom": f"{DEFAULT_POOL_PATH}/base"},
        {"size": "1MiB", "format": "raw", "encryption": {"secretId": _PASSPHRASE_UUID}},
    ]
    return [{"name": f"hush-id{n}"} | volume for n, volume in enumerate(volumes)]
