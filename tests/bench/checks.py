"""Verifies that a hypervisor has the objects of a program, for any contender."""

import base64
from ctypes import byref, c_int
from xml.etree import ElementTree

from lab import CommandError, Hypervisor, run_command

from .connection import LibvirtError, call_int_function, call_string_function
from .direct import DirectClient
from .resources import (
    MEMORY_MIB,
    Domain,
    Entry,
    Network,
    Pool,
    Program,
    Resource,
    Secret,
    Seed,
    Volume,
)
from .resources import get_volume_path as path_of


class VerificationError(Exception):
    """A contender's sample is invalid, because the host does not match the program."""


def require_true(condition: object, expectation: str) -> None:
    if not condition:
        raise VerificationError(f"expected that {expectation}")


def require_deployed(hypervisor: Hypervisor, program: Program) -> None:
    with DirectClient(hypervisor) as client:
        for resource in program:
            xml = _find_xml(client, resource)
            require_true(xml is not None, f"{resource.name} exists")
            assert xml is not None
            for description, (actual, expected) in _collect_properties(
                client, resource, xml
            ).items():
                require_true(
                    actual == expected,
                    f"{resource.name} has the {description} {expected!r}, not {actual!r}",
                )


def require_absent(hypervisor: Hypervisor, program: Program) -> None:
    with DirectClient(hypervisor) as client:
        for resource in program:
            require_true(_find_xml(client, resource) is None, f"{resource.name} is absent")


def _find_xml(client: DirectClient, resource: Resource) -> ElementTree.Element | None:
    try:
        xml = ElementTree.fromstring(client.read_xml(resource))
    except LibvirtError as error:
        if "not found" in str(error):
            return None
        raise
    if isinstance(resource, Entry):
        section = "dns" if resource.kind == "DnsRecord" else "ip/dhcp"
        return xml.find(f"{section}/host[@ip='{resource.ip}']")
    return xml


def _collect_properties(
    client: DirectClient, resource: Resource, xml: ElementTree.Element
) -> dict[str, tuple[object, object]]:
    """The actual and the expected value of each verified property."""
    hypervisor, (_, handle) = client.hypervisor, client.find_object(resource)
    match resource:
        case Pool():
            autostart = c_int()
            call_int_function("virStoragePoolGetAutostart", handle, byref(autostart))
            return {
                "path": (xml.findtext("target/path"), resource.path),
                "autostart": (autostart.value, resource.autostart),
                "activity": (call_int_function("virStoragePoolIsActive", handle), True),
            }
        case Volume(image=image) if image:
            formats = ("-f", image.format, "-F", image.format)
            volume_path = hypervisor.get_path(path_of(resource))
            try:
                comparison = run_command(
                    "qemu-img", "compare", "-U", *formats, image.uncompressed_path, volume_path
                )
            except CommandError as error:
                comparison = error.output
            return {"content": (comparison.strip(), "Images are identical.")}
        case Volume():
            return {
                "size": (xml.findtext("capacity"), str(resource.size)),
                "format": (_get_attribute_values(xml, "target/format", "type"), [resource.format]),
                "base": (
                    xml.findtext("backingStore/path"),
                    resource.base and path_of(resource.base),
                ),
            }
        case Seed():
            content = hypervisor.get_path(path_of(resource)).read_bytes()
            return {"text": (resource.text.encode() in content, True)}
        case Network():
            return {
                "address": (_get_attribute_values(xml, "ip", "address"), [resource.get_ip(1)]),
                "name in DNS": (xml.findtext("dns/host/hostname"), resource.gateway_name),
                "activity": (call_int_function("virNetworkIsActive", handle), True),
            }
        case Entry():
            return {"hostname": (xml.get("name") or xml.findtext("hostname"), resource.hostname)}
        case Secret():
            file = hypervisor.get_path(f"/etc/libvirt/secrets/{xml.findtext('uuid')}.base64")
            return {"value": (base64.b64decode(file.read_text()).decode(), resource.value)}
        case Domain():
            inactive_flag = 2
            xml = ElementTree.fromstring(
                call_string_function("virDomainGetXMLDesc", handle, inactive_flag)
            )
            (vcpu,) = xml.findall("vcpu")
            leases = resource.network and hypervisor.run_virsh("domifaddr", resource.name)
            files = {file.name for file in (*resource.disks, resource.seed) if file}
            sources = (d.get("file") or d.get("volume", "") for d in xml.findall(".//disk/source"))
            return {
                "memory": (xml.findtext("memory"), str(MEMORY_MIB << 10)),
                "vCPUs": (vcpu.get("current", vcpu.text), str(resource.vcpu)),
                "disks": ({s.rpartition("/")[2] for s in sources}, files),
                "activity": (
                    call_int_function("virDomainIsActive", handle),
                    bool(resource.network),
                ),
                "lease": (bool(leases), bool(resource.network)),
            }


def _get_attribute_values(xml: ElementTree.Element, xpath: str, attribute: str) -> list[str | None]:
    return [element.get(attribute) for element in xml.findall(xpath)]
