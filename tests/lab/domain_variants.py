"""Two Domain variants that differ in every input, and the XML that each input produces."""

from typing import Any

from lab.libvirt_versions import SELECTED_VERSION, SYSTEM_VERSION
from lab.programs import DEFAULT_POOL_PATH, declare_isolated_network, declare_resource

# The other watchdog model than `i6300esb` that the machine type q35 supports.
_OTHER_WATCHDOG = "ib700" if SELECTED_VERSION == SYSTEM_VERSION else "itco"


class InputChange:
    """An input's two values, and an XPath that finds the second in libvirt's definition."""

    def __init__(self, old: Any, new: Any, xpath: str | None) -> None:
        self.old, self.new, self.xpath = old, new, xpath


def select_variant(value: Any, name: str) -> Any:
    """The inputs with each change's `old` or `new` value."""
    if isinstance(value, InputChange):
        return getattr(value, name)
    if isinstance(value, list):
        return [select_variant(item, name) for item in value]
    if isinstance(value, dict):
        fields = {key: select_variant(field, name) for key, field in value.items()}
        return {key: field for key, field in fields.items() if field is not None}
    return value


def collect_changes(value: Any, path: str = "") -> dict[str, InputChange]:
    """Each change, by its property path."""
    if isinstance(value, InputChange):
        return {path: value}
    if isinstance(value, list):
        parts = {f"{path}[{index}]": item for index, item in enumerate(value)}
    elif isinstance(value, dict):
        parts = {f"{path}.{key}".lstrip("."): field for key, field in value.items()}
    else:
        parts = {}
    return {
        child_path: c
        for part_path, part in parts.items()
        for child_path, c in collect_changes(part, part_path).items()
    }


def change_text(old: Any, new: Any, element: str, xml_value: object = None) -> InputChange:
    return InputChange(old, new, f".//{element}[.='{new if xml_value is None else xml_value}']")


def change_attribute(old: Any, new: Any, xpath: str, xml_value: object = None) -> InputChange:
    element, _, name = xpath.partition("/@")
    return InputChange(
        old, new, f".//{element}[@{name}='{new if xml_value is None else xml_value}']"
    )


def _change_bandwidth(direction: str) -> dict[str, InputChange]:
    names = ("average", "peak", "burst")
    return {name: change_attribute("1MiB", "2MiB", f"{direction}/@{name}", 2048) for name in names}


def _change_io_limits(*names: str) -> dict[str, InputChange]:
    limits = {}
    for name in names:
        limits[f"{name}BytesSec"] = change_text("1MiB", "2MiB", f"{name}_bytes_sec", 2097152)
        limits[f"{name}IopsSec"] = change_text(10, 20, f"{name}_iops_sec")
    return limits


def _declare_raw_disk(name: str, **settings: Any) -> dict[str, Any]:
    return {"file": f"/srv/{name}", "format": "raw"} | settings


def _declare_nic(number: int, **settings: Any) -> dict[str, Any]:
    return {"mac": f"52:54:00:aa:00:{number:02x}"} | settings


DISKS = [
    {
        "volumeId": change_attribute(
            "${a.id}", "${b.id}", "source/@file", f"{DEFAULT_POOL_PATH}/b"
        ),
        "target": "vda",
    },
    _declare_raw_disk(
        "a",
        target="vdb",
        file=change_attribute("/srv/a", "/srv/b", "source/@file"),
        ioTune=_change_io_limits("total"),
    ),
    {"blockDevice": change_attribute("/dev/a", "/dev/b", "source/@dev"), "target": "vdc"},
    _declare_raw_disk("c", target=change_attribute("vdd", "vde", "target/@dev")),
    _declare_raw_disk("d", target="sda", device=change_attribute("disk", "cdrom", "disk/@device")),
    _declare_raw_disk(
        "e", target="sdb", bus=change_attribute("scsi", "sata", "target[@dev='sdb']/@bus")
    ),
    _declare_raw_disk(
        "f",
        target="vdf",
        format=change_attribute("raw", "qcow2", "disk[@type='file']/driver[@discard]/@type"),
        readOnly=InputChange(False, True, ".//driver[@discard]/../readonly"),
        cache=change_attribute("unsafe", "none", "driver/@cache"),
        io=change_attribute("threads", "native", "driver/@io"),
        discard=change_attribute("ignore", "unmap", "driver/@discard"),
    ),
    _declare_raw_disk(
        "g",
        target="sdc",
        shareable=InputChange(False, True, ".//shareable"),
        serial=change_text("one", "two", "serial"),
        ioTune=_change_io_limits("read", "write"),
        wwn=change_text("5000c50015ea71a1", "5000c50015ea71a2", "wwn"),
    ),
    {
        "target": "vdg",
        "network": {
            "protocol": change_attribute("rbd", "iscsi", "source/@protocol"),
            "name": change_attribute("vms/web", "iqn.2021-10.test.lab:a/1", "source/@name"),
            "hosts": [
                {
                    "name": change_attribute("127.0.0.1", "127.0.0.2", "host/@name"),
                    "port": change_attribute(1, 2, "host/@port"),
                }
            ],
            "auth": {
                "username": change_attribute("one", "two", "auth/@username"),
                "secretId": InputChange(
                    "${ceph.id}", "${chap.id}", ".//auth/secret[@type='iscsi']"
                ),
            },
            "initiator": change_attribute(None, "iqn.2021-10.test.lab:me", "iqn/@name"),
        },
    },
]

INTERFACES = [
    _declare_nic(
        1,
        networkId=change_attribute("${net.id}", "${other.id}", "source/@network", "other"),
        model=change_attribute("virtio", "e1000e", "model/@type"),
        mtu=change_attribute(1400, 1300, "mtu/@size"),
        bandwidth={
            direction: _change_bandwidth(direction) for direction in ("inbound", "outbound")
        },
        filter=change_attribute("one", "two", "filterref/@filter"),
        linkUp=change_attribute(True, False, "link/@state", "down"),
        ipFamily=InputChange("ipv4", "any", None),
    ),
    _declare_nic(
        2,
        networkName=InputChange(
            "other", "net", ".//mac[@address='52:54:00:aa:00:02']/../source[@network='net']"
        ),
        portGroup=change_attribute("one", "two", "source/@portgroup"),
        addresses=InputChange(["10.18.0.9"], ["10.17.0.9"], None),
        hostname=InputChange("one", "two", None),
        waitForIp=InputChange(True, False, None),
    ),
    _declare_nic(
        3,
        bridge=change_attribute("br0", "br1", "source/@bridge"),
        vlan={
            "tags": change_attribute([1], [2], "tag/@id", 2),
            "trunk": change_attribute(False, True, "vlan/@trunk", "yes"),
        },
        virtualPort={
            "type": "openvswitch",
            "profileId": change_attribute("one", "two", "parameters/@profileid"),
        },
    ),
    _declare_nic(
        4,
        macvtap=change_attribute("eth0", "eth1", "source/@dev"),
        virtualPort={
            "type": "802.1Qbg",
            "managerId": change_attribute(1, 2, "parameters/@managerid"),
            "typeId": change_attribute(1, 2, "parameters/@typeid"),
            "typeIdVersion": change_attribute(1, 2, "parameters/@typeidversion"),
        },
    ),
    _declare_nic(
        5,
        macvtap="eth2",
        virtualPort={
            "type": change_attribute("openvswitch", "802.1Qbh", "virtualport/@type"),
            "profileId": "x",
        },
    ),
    _declare_nic(
        6,
        bridge=InputChange("br2", None, None),
        user=InputChange(None, True, ".//interface[@type='user']"),
    ),
    {
        "mac": change_attribute("52:54:00:aa:00:07", "52:54:00:aa:00:08", "mac/@address"),
        "bridge": "br3",
    },
]

DOMAIN_INPUTS = {
    "name": change_text("web", "renamed", "name"),
    "title": change_text("one", "two", "title"),
    "description": change_text("one", "two", "description"),
    "guestOs": InputChange("linux", "windows", ".//hyperv"),
    "machine": change_attribute("q35", "pc-q35-7.1", "type/@machine"),
    "vcpu": change_attribute(1, 2, "vcpu/@current"),
    "maxVcpu": change_text(4, 24, "vcpu"),
    "memory": change_text("64MiB", "96MiB", "currentMemory", 98304),
    "maxMemory": change_text("128MiB", "256MiB", "memory", 262144),
    "cpu": {
        "mode": change_attribute("maximum", "custom", "cpu/@mode"),
        "model": change_text(None, "Nehalem", "model"),
        "topology": {
            "sockets": change_attribute(4, 3, "topology/@sockets"),
            "cores": change_attribute(1, 4, "topology/@cores"),
            "threads": change_attribute(1, 2, "topology/@threads"),
        },
        "features": [
            {
                "name": change_attribute("pae", "nx", "feature/@name"),
                "policy": change_attribute("require", "disable", "feature/@policy"),
            }
        ],
        "pinning": [
            {
                "vcpu": change_attribute(0, 1, "vcpupin/@vcpu"),
                "cpus": change_attribute("0", "0,1", "vcpupin/@cpuset", "0-1"),
            }
        ],
    },
    "memoryBacking": {
        "hugePages": InputChange(False, True, ".//hugepages"),
        "pageSize": change_attribute(None, "2MiB", "page/@size", 2048),
        "locked": InputChange(False, True, ".//locked"),
        "shared": change_attribute(False, True, "access/@mode", "shared"),
    },
    "firmware": change_attribute("bios", "efi", "loader/@type", "pflash"),
    "secureBoot": change_attribute(False, True, "loader/@secure", "yes"),
    "nvram": {"template": change_attribute(None, "/srv/vars.fd", "nvram/@template")},
    "tpm": {
        "model": change_attribute("tpm-crb", "tpm-tis", "tpm/@model"),
        "version": InputChange("2.0", None, None),
        "device": change_attribute(None, "/dev/tpm0", "backend/device/@path"),
    },
    "bootOrder": InputChange(["hd"], ["network", "hd"], ".//boot[1][@dev='network']"),
    "kernel": change_text("/srv/a", "/srv/b", "kernel"),
    "initrd": change_text("/srv/a", "/srv/b", "initrd"),
    "cmdline": change_text("one", "two", "cmdline"),
    "disks": DISKS,
    "networkInterfaces": INTERFACES,
    "consoles": [
        {
            "type": change_attribute("serial", "virtio", "console/target/@type"),
            "logFile": change_attribute("/srv/a", "/srv/b", "log/@file"),
        }
    ],
    "filesystems": [
        {
            "target": "a",
            "source": change_attribute("/srv/a", "/srv/b", "source/@dir"),
            "driver": change_attribute("9p", "virtiofs", "driver/@type"),
        },
        {
            "target": change_attribute("b", "c", "target/@dir"),
            "source": "/srv/c",
            "accessMode": change_attribute("mapped", "squash", "filesystem/@accessmode"),
            "readOnly": InputChange(False, True, ".//filesystem/readonly"),
        },
    ],
    "graphics": {
        "type": change_attribute("vnc", "spice", "graphics/@type"),
        "listen": change_attribute("127.0.0.1", "127.0.0.2", "listen/@address"),
        "port": change_attribute(None, 5999, "graphics/@port"),
        "password": change_attribute("first", "second", "graphics/@passwd"),
    },
    "video": {
        "model": change_attribute("vga", "virtio", "video/model/@type"),
        "heads": change_attribute(1, 2, "model/@heads"),
    },
    "hostDevices": [
        {
            "pci": change_attribute("0000:03:00.0", "0000:0a:00.0", "source/address/@bus", "0x0a"),
            "rom": change_attribute(True, False, "rom/@bar", "off"),
            "guestAddress": change_attribute(
                "0000:00:10.0", "0000:00:11.0", "hostdev/address/@slot", "0x11"
            ),
        },
        {"usb": change_attribute("046d:c52b", "046d:c52c", "product/@id", "0xc52c")},
        {
            "mdev": change_attribute(
                "c2177883-f1bb-47f0-914d-32a22e3a8801",
                "c2177883-f1bb-47f0-914d-32a22e3a8802",
                "address/@uuid",
            )
        },
    ],
    "watchdog": {
        "model": change_attribute("i6300esb", _OTHER_WATCHDOG, "watchdog/@model"),
        "action": change_attribute("reset", "pause", "watchdog/@action"),
    },
    "smbios": {
        name: change_text("one", "two", f"system/entry[@name='{name}']")
        for name in ("manufacturer", "product", "version", "serial", "sku", "family")
    }
    | {"oemStrings": change_text(["one"], ["two"], "oemStrings/entry", "two")},
    "cloudInitDiskId": change_attribute(
        "${seed.id}", "${seed2.id}", "source/@file", f"{DEFAULT_POOL_PATH}/seed2"
    ),
    "ignitionId": change_attribute(
        None, "${ignition.id}", "entry/@file", f"{DEFAULT_POOL_PATH}/ignition"
    ),
    "combustionId": change_attribute(
        None, "${combustion.id}", "entry/@file", f"{DEFAULT_POOL_PATH}/combustion"
    ),
    "extraXml": InputChange(
        "<domain><on_crash>restart</on_crash></domain>",
        "<domain><devices><sound model='ich9'/></devices></domain>",
        ".//sound",
    ),
    "autostart": InputChange(False, True, None),
    "shutdownTimeout": InputChange("0s", "1ms", None),
    "ipTimeout": InputChange("1s", "2s", None),
    "migration": {
        "live": InputChange(True, False, None),
        "transport": InputChange("tls", "tcp", None),
        "address": InputChange("first", "second", None),
        "bandwidth": InputChange("1MiB", "2MiB", None),
        "maxDowntime": InputChange("1s", "2s", None),
        "timeout": InputChange("1m", "2m", None),
    },
}


def declare_dependencies() -> dict[str, Any]:
    """The resources that both variants refer to."""
    groups = [{"name": "one"}, {"name": "two"}]
    resources = {
        "net": declare_resource(
            "Network", **declare_isolated_network()["properties"], portGroups=groups
        ),
        "other": declare_resource(
            "Network", name="other", addresses=["10.18.0.0/24"], portGroups=groups
        ),
        "ceph": declare_resource("Secret", usage={"type": "ceph", "name": "ceph"}, value="AQID"),
        "chap": declare_resource("Secret", usage={"type": "iscsi", "name": "chap"}, value="chap"),
        "ignition": declare_resource(
            "Ignition", name="ignition", content='{"ignition": {"version": "3.4.0"}}'
        ),
        "combustion": declare_resource("Combustion", name="combustion", content="#!/bin/sh"),
    }
    resources |= {name: declare_resource("Volume", name=name, size="1MiB") for name in ("a", "b")}
    resources |= {name: declare_resource("CloudInitDisk", name=name) for name in ("seed", "seed2")}
    return resources
