"""Compares the host with the model through virsh, QEMU and the guests, never the provider."""

import base64
import json
import shlex
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from lab import Hypervisor, wait_until
from lab.stack import Json

from .edits import FRAGMENTS
from .model import (
    MARKER_BYTES,
    POOL_ROOT,
    Model,
    get_network_name,
    get_volume_names,
    parse_reference,
)

AUTOSTART_DEFAULTS = {"Domain": False, "Network": True, "Pool": True}
"""The `autostart` of each resource type, if the program has never set it."""
LIST_COMMANDS = {"Domain": "list", "Network": "net-list", "Pool": "pool-list"}


def assert_equal(description: str, actual: object, expected: object) -> None:
    assert actual == expected, f"{description}: actual {actual}, expected {expected}"


def assert_same_items(
    description: str, actual: Iterable[object], expected: Iterable[object]
) -> None:
    assert_equal(description, sorted(map(str, actual)), sorted(map(str, expected)))


def get_xml_value(element: Element, xpath: str) -> str | None:
    """The text at an XPath, which may end in `/@attribute`."""
    path, _, attribute = xpath.partition("/@")
    actual = element.find(path)
    return None if actual is None else actual.get(attribute) if attribute else actual.text


def to_kibibytes(size: str) -> str:
    return str(int(size.removesuffix("MiB")) * 1024)


class ModelChecker:
    def __init__(self, model: Model, hypervisor: Hypervisor) -> None:
        self.model, self.hypervisor = model, hypervisor
        self.generated_values: dict[str, object] = {}
        """The generated values, such as UUIDs, which must not change while their object exists."""
        self.boot_ids: dict[str, str] = {}
        self._observed_values: dict[str, object] = {}

    def check_host(self, restarted: set[str]) -> None:
        """`restarted` has the domains for which the preview announced a restart."""
        model = self.model
        self._observed_values = {}
        self._check_lists()
        reservations = [
            item for name in model.get_resources("Domain") for item in self._check_domain(name)
        ]
        for name in model.get_resources("Network"):
            self._check_network(name, [entry for item, entry in reservations if item == name])
        self._check_storage()
        self._check_guests(restarted)
        self.generated_values = self._observed_values

    def _assert_unchanged(self, description: str, value: object) -> None:
        assert_equal(
            f"{description}, which must not change",
            value,
            self.generated_values.get(description, value),
        )
        self._observed_values[description] = value

    def _check_lists(self) -> None:
        model = self.model
        for kind, command in LIST_COMMANDS.items():
            names = {item: inputs["name"] for item, inputs in model.get_resources(kind).items()}
            lists = {
                "--all": list(names),
                "--name": [item for item in names if kind != "Domain" or model.is_running(item)],
                "--all --autostart": [
                    item
                    for item in names
                    if model.get_effective_input(item, "autostart", AUTOSTART_DEFAULTS[kind])
                ],
            }
            for flags, expected in lists.items():
                line = f"{command} {flags.removesuffix('--name')} --name"
                actual = set(self.hypervisor.run_virsh(line).split()) - {"default"}
                assert_same_items(line, actual, (names[item] for item in expected))

    def _check_domain(self, name: str) -> list[tuple[str, Json]]:
        """Returns the DHCP reservations that the domain needs, each with its network."""
        model, inputs = self.model, self.model.get_inputs(name)
        persistent = self.hypervisor.get_xml("domain", inputs["name"])
        self._assert_unchanged(f"the UUID of {name}", get_xml_value(persistent, "uuid"))
        assert_equal(
            f"{name}.memory",
            get_xml_value(persistent, "currentMemory"),
            to_kibibytes(model.get_effective_input(name, "memory")),
        )
        if "maxMemory" in inputs:
            assert_equal(
                f"{name}.maxMemory",
                get_xml_value(persistent, "memory"),
                to_kibibytes(inputs["maxMemory"]),
            )
        if "maxVcpu" in inputs:
            assert_equal(
                f"{name}.maxVcpu", get_xml_value(persistent, "vcpu"), str(inputs["maxVcpu"])
            )
        machine = model.get_effective_input(name, "machine", "q35")
        assert_equal(
            f"{name}.machine is q35",
            "q35" in str(get_xml_value(persistent, "os/type/@machine")),
            machine == "q35",
        )
        reservations = self._check_domain_xml(name, persistent)
        for disk in persistent.findall("devices/disk[@device='disk']"):
            bus = get_xml_value(disk, "target/@bus")
            description = (
                f"the address of {get_xml_value(disk, 'serial')} in {name} on {machine}'s {bus}"
            )
            self._assert_unchanged(
                description,
                (get_xml_value(disk, "target/@dev"), [a.attrib for a in disk.iter("address")]),
            )

        if model.is_running(name):
            live = self.hypervisor.get_xml("domain", inputs["name"], inactive=False)
            self._check_bridge_ports(name, live)
            if inputs.get("restartPolicy") != "defer":
                self._check_domain_xml(name, live)
                assert_equal(
                    f"the devices of {name}",
                    _get_device_addresses(live),
                    _get_device_addresses(persistent),
                )
        return reservations

    def _check_domain_xml(self, name: str, xml: Element) -> list[tuple[str, Json]]:
        model, inputs = self.model, self.model.get_inputs(name)
        for text in ("title", "description"):
            assert_equal(f"{name}.{text}", get_xml_value(xml, text), inputs.get(text))
        vcpus = get_xml_value(xml, "vcpu/@current") or get_xml_value(xml, "vcpu")
        assert_equal(f"{name}.vcpu", vcpus, str(model.get_effective_input(name, "vcpu")))
        present = [fragment for fragment, path in FRAGMENTS.items() if xml.find(path) is not None]
        assert_equal(
            f"{name}.extraXml", present, [inputs["extraXml"]] if "extraXml" in inputs else []
        )
        seed = inputs.get("cloudInitDiskId")
        medium = get_xml_value(xml, "devices/disk[@device='cdrom']/source/@file")
        assert_equal(
            f"{name}.cloudInitDiskId", medium, seed and model.get_volume_path(parse_reference(seed))
        )

        disks = xml.findall("devices/disk[@device='disk']")
        assert_same_items(
            f"{name}.disks",
            (get_xml_value(disk, "serial") for disk in disks),
            get_volume_names(inputs),
        )
        for volume, declared in zip(get_volume_names(inputs), inputs.get("disks", []), strict=True):
            disk = next(disk for disk in disks if get_xml_value(disk, "serial") == volume)
            expected = {
                "source/@file": model.get_volume_path(volume),
                "driver/@type": model.get_volume_format(volume),
                "driver/@cache": declared.get("cache"),
                "iotune/total_iops_sec": _format_optional(
                    declared.get("ioTune", {}).get("totalIopsSec")
                ),
            } | ({"target/@bus": declared["bus"]} if "bus" in declared else {})
            assert_equal(
                f"{volume} in {name}",
                {xpath: get_xml_value(disk, xpath) for xpath in expected},
                expected,
            )
        return self._check_nics(name, xml.findall("devices/interface"))

    def _check_nics(self, name: str, actual: list[Element]) -> list[tuple[str, Json]]:
        nics = self.model.get_inputs(name).get("networkInterfaces", [])
        xpaths = ("source/@network", "link/@state", "bandwidth/inbound/@average")

        def describe_actual(nic: Element) -> tuple[object, ...]:
            network, link, limit = (get_xml_value(nic, xpath) for xpath in xpaths)
            return (
                network,
                link != "down",
                limit is not None,
                get_xml_value(nic, "mtu/@size") == "1300",
            )

        def describe_declared(nic: Json) -> tuple[object, ...]:
            return get_network_name(nic), nic.get("linkUp", True), "bandwidth" in nic, "mtu" in nic

        assert_same_items(
            f"{name}.networkInterfaces", map(describe_actual, actual), map(describe_declared, nics)
        )
        reservations = []
        for nic in nics:
            macs = [
                get_xml_value(item, "mac/@address")
                for item in actual
                if describe_actual(item) == describe_declared(nic)
            ]
            if "mac" in nic:
                assert nic["mac"] in macs, f"{name} lacks {nic}"
                macs = [nic["mac"]]
            elif [get_network_name(item) for item in nics].count(get_network_name(nic)) == 1:
                self._assert_unchanged(f"the MAC of {name} in {get_network_name(nic)}", macs)
            for ip in nic.get("addresses", []):
                entry = {"ip": ip, "macs": macs, "hostname": nic.get("hostname"), "nic": nic}
                reservations.append((get_network_name(nic), entry))
        return reservations

    def _check_bridge_ports(self, name: str, live: Element) -> None:
        for nic in live.findall("devices/interface"):
            network = self.hypervisor.get_xml(
                "network", str(get_xml_value(nic, "source/@network")), False
            )
            tap = f"/sys/class/net/{get_xml_value(nic, 'target/@dev')}"
            master = self.hypervisor.get_path(f"{tap}/master")
            bridge = master.readlink().name if master.is_symlink() else None
            assert_equal(
                f"the bridge of {name}'s {tap}", bridge, get_xml_value(network, "bridge/@name")
            )

    def _check_network(self, name: str, domain_reservations: list[Json]) -> None:
        model, inputs = self.model, self.model.get_inputs(name)
        members = model.get_resources("DhcpReservation") | model.get_resources("DnsRecord")
        dhcp, dns = inputs.get("dhcp", {}), inputs.get("dns", {})
        entries = [item for item in members.values() if get_network_name(item) == name]
        entries += dhcp.get("hosts", []) + dns.get("hosts", []) + dns.get("txts", [])
        leases = domain_reservations + [
            item | {"macs": [item["mac"]]} for item in entries if "mac" in item
        ]
        for inactive in (True, False):
            xml = self.hypervisor.get_xml("network", name, inactive)
            description = f"the {'persistent' if inactive else 'live'} {name}"
            self._assert_unchanged(
                f"the UUID and bridge of {name}",
                (get_xml_value(xml, "uuid"), get_xml_value(xml, "bridge/@name")),
            )
            assert_equal(
                f"{description}.domain", get_xml_value(xml, "domain/@name"), inputs.get("domain")
            )
            assert_equal(
                f"{description}.mtu",
                get_xml_value(xml, "mtu/@size"),
                _format_optional(inputs.get("mtu")),
            )
            assert_same_items(
                f"{description}.addresses",
                (ip.get("address", "")[:-1] for ip in xml.findall("ip")),
                (subnet.partition("/")[0].removesuffix("0") for subnet in inputs["addresses"]),
            )
            hosts = xml.findall("ip/dhcp/host")
            assert_same_items(
                f"the reservations of {description}",
                ((host.get("ip"), host.get("name")) for host in hosts),
                ((item["ip"], item.get("hostname")) for item in leases),
            )
            macs = {host.get("ip"): host.get("mac") for host in hosts}
            mismatches = [item for item in leases if macs[str(item["ip"])] not in item["macs"]]
            assert_equal(f"reservations for another MAC in {description}", mismatches, [])
            for item in domain_reservations:
                self._assert_unchanged(f"the MAC of {item['nic']}", macs[str(item["ip"])])
            assert_same_items(
                f"the DNS hosts of {description}",
                ((host.get("ip"), [n.text for n in host]) for host in xml.findall("dns/host")),
                ((item["ip"], item["hostnames"]) for item in entries if "hostnames" in item),
            )
            assert_same_items(
                f"the TXT records of {description}",
                ((txt.get("name"), txt.get("value")) for txt in xml.findall("dns/txt")),
                ((item["name"], f'"{item["value"]}"') for item in entries if "value" in item),
            )

    def _check_storage(self) -> None:
        model, hypervisor = self.model, self.hypervisor
        directories = [
            hypervisor.get_path("/var/lib/libvirt/images"),
            *hypervisor.get_path(POOL_ROOT).glob("*"),
        ]
        assert_same_items(
            "the files in pools",
            (file for directory in directories for file in directory.iterdir()),
            (
                hypervisor.get_path(model.get_volume_path(n))
                for n in model.get_resources("Volume") | model.get_resources("CloudInitDisk")
            ),
        )
        for name, inputs in model.get_resources("Pool").items():
            xml = hypervisor.get_xml("pool", name)
            self._assert_unchanged(f"the UUID of {name}", get_xml_value(xml, "uuid"))
            if "permissions" in inputs:
                assert_equal(
                    f"{name}.mode",
                    get_xml_value(xml, "target/permissions/mode"),
                    inputs["permissions"]["mode"],
                )
        for name in model.get_resources("Volume"):
            self._check_volume(name)
        for name, inputs in model.get_resources("CloudInitDisk").items():
            for field, file in (("userData", "/user-data"), ("vendorData", "/vendor-data")):
                text = hypervisor.run_command(
                    "isoinfo", "-J", "-x", file, "-i", model.get_volume_path(name)
                )
                assert text == inputs.get(field, ""), f"{name}.{field} differs from the program"

        rows = (row.split() for row in hypervisor.run_virsh("secret-list").splitlines())
        values = "/etc/libvirt/secrets/{}.base64"
        assert_same_items(
            "the secrets",
            (
                (kind, usage, base64.b64decode(hypervisor.get_path(values.format(id)).read_text()))
                for id, kind, usage in rows
                if not usage.endswith("/pulumi-record")
            ),
            (
                (item["usage"]["type"], item["usage"]["name"], item["value"]["fn::secret"].encode())
                for item in model.get_resources("Secret").values()
            ),
        )

    def _check_volume(self, name: str) -> None:
        """Verifies the volume's marker blocks, and writes a new one if the volume is not in use."""
        model, path, markers = (
            self.model,
            self.model.get_volume_path(name),
            self.model.markers[name],
        )
        io = ("qemu-io", "-f", model.get_volume_format(name))
        reads = [
            f"--cmd=read -q -P {byte} {offset} {MARKER_BYTES}" for offset, byte in markers.items()
        ]
        script = [
            ("qemu-img", "info", "-U", "--output=json", path),
            (*io, "-r", "-U", "--cmd=length", *reads, path),
        ]
        attached_domain = model.get_attachments(model.resources).get(name)
        if name not in model.get_backing_volumes() and not (
            attached_domain and model.is_running(attached_domain)
        ):
            offset = model.random.randrange(MARKER_BYTES, model.get_volume_size(name), MARKER_BYTES)
            markers[offset] = model.random.randint(1, 255)
            script.append(
                (*io, f"--cmd=write -q -P {markers[offset]} {offset} {MARKER_BYTES}", path)
            )
        output = self.hypervisor.run_command("sh", "-ec", "\n".join(map(shlex.join, script)))
        info, _ = json.JSONDecoder().raw_decode(output)
        base = model.get_inputs(name).get("baseVolumeId")
        assert_equal(
            name,
            (info["format"], info["virtual-size"], info.get("backing-filename")),
            (
                model.get_volume_format(name),
                model.get_volume_size(name),
                base and model.get_volume_path(parse_reference(base)),
            ),
        )

    def _check_guests(self, restarted: set[str]) -> None:
        model, boot_ids = self.model, {}
        for name in filter(model.is_running, model.get_resources("Domain")):
            boot_ids[name] = self._wait_for_guest(name)
            if name in self.boot_ids and name not in restarted:
                assert_equal(
                    f"the boot of {name}, with no restart announced",
                    boot_ids[name],
                    self.boot_ids[name],
                )
        self.boot_ids = boot_ids

    def _wait_for_guest(self, name: str) -> str:
        """Waits until the guest's report matches the program, and returns its boot id."""
        model, inputs = self.model, self.model.get_inputs(name)
        nics, reports = inputs["networkInterfaces"], []
        (ip,) = next(nic["addresses"] for nic in nics if "waitForIp" in nic)
        persistent = self.hypervisor.get_xml("domain", inputs["name"])
        # Only virtio disks have a driver in the guest that is notified of a resize.
        virtio = [
            str(get_xml_value(d, "serial"))
            for d in persistent.findall("devices/disk/target[@bus='virtio']/..")
        ]
        expected = (
            model.get_effective_input(name, "vcpu"),
            len(nics),
            {v: model.get_volume_size(v) for v in virtio},
        )

        def get_boot_id_if_converged() -> str | None:
            report = self.hypervisor.get_guest_report(ip)
            sizes = {d["serial"]: d["sizeBytes"] for d in report["disks"] if d["name"][:2] == "vd"}
            reports.append((report["cpus"], len(report["nics"]), sizes))
            is_applied = inputs.get("restartPolicy") != "defer"
            return report["bootId"] if reports[-1] == expected or not is_applied else None

        try:
            return wait_until(f"{name} to report {expected}", get_boot_id_if_converged, timeout=30)
        except TimeoutError as error:
            error.add_note(f"The last report was {reports[-1:]}.")
            raise


def _format_optional(number: int | None) -> str | None:
    return None if number is None else str(number)


def _get_device_addresses(xml: Element) -> dict[str | None, object]:
    """The bus address of each disk and interface."""
    devices = xml.findall("devices/disk[@device='disk']") + xml.findall("devices/interface")
    return {
        get_xml_value(device, "serial") or get_xml_value(device, "mac/@address"): [
            a.attrib for a in device.iter("address")
        ]
        for device in devices
    }
