"""Builders for YAML programs, and the Pulumi operations that tests of all resources share."""

import json
import re
import shlex
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Any

import yaml  # type: ignore[import-untyped]

from .guest import Guest
from .http_server import HttpServer
from .hypervisor import Hypervisor
from .stack import Json, Stack

MIB = 2**20
GIB = 2**30
DEFAULT_POOL_PATH = "/var/lib/libvirt/images"
"""The directory of the pool `default`."""


def declare_resource(kind: str, options: Json | None = None, /, **properties: Any) -> Json:
    """A resource of a YAML program. Properties that are None are omitted."""
    non_null = {name: value for name, value in properties.items() if value is not None}
    return {"type": f"libvirt:{kind}", "properties": non_null, "options": options or {}}


def declare_stopped_domain(options: Json | None = None, /, **properties: Any) -> Json:
    """A Domain that is defined and never started."""
    return declare_resource("Domain", options, **{"running": False, "memory": "64MiB"} | properties)


def declare_booting_domain(options: Json | None = None, /, **properties: Any) -> Json:
    """A Domain that boots the lab's kernel and waits for its address on the Network `net`."""
    guest = Guest()
    defaults = {
        "memory": "256MiB",
        # An emulated guest boots slowly when other tests occupy the cores.
        "ipTimeout": "4m",
        "kernel": guest.kernel,
        "initrd": guest.initrd,
        "cmdline": guest.cmdline,
        "networkInterfaces": [{"networkId": "${net.id}", "waitForIp": True}],
    }
    return declare_resource("Domain", options, **defaults | properties)


def declare_isolated_network() -> Json:
    """A Network with DHCP and no forwarding."""
    return declare_resource("Network", name="net", mode="isolated", addresses=["10.17.0.0/24"])


def mark_secret(value: object) -> Json:
    return {"fn::secret": value}


def add_bom_and_crlf(text: str) -> str:
    return "\ufeff" + text.replace("\n", "\r\n")


def set_properties(resource: Json, **properties: Any) -> None:
    """Sets the properties of `resource` in place. None removes a property."""
    merged = resource["properties"] | properties
    resource["properties"] = {name: value for name, value in merged.items() if value is not None}


def deploy_program(
    stack: Stack, resources: Mapping[str, Any], *flags: str, fails: bool = False
) -> str:
    """Writes a program of `resources` and runs `pulumi up`."""
    stack.write_program(resources)
    return stack.run_up(*flags, fails=fails)


def get_resource_states(stack: Stack, *flags: str) -> dict[str, Json]:
    """The state of every libvirt resource by its name, from one export."""
    resources: list[Json] = stack.export_state(*flags).get("resources", [])
    return {r["urn"].split("::", 3)[3]: r for r in resources if r["type"].startswith("libvirt:")}


def format_urn(kind: str, name: str) -> str:
    return f"urn:pulumi:lab::lab::{_format_type_token(kind)}::{name}"


def import_resources(stack: Stack, kind: str, ids: Mapping[str, str]) -> Json:
    """Runs `pulumi import` for `ids` by resource name, and writes the generated program."""
    entries = [
        {"type": _format_type_token(kind), "name": name, "id": id} for name, id in ids.items()
    ]
    return import_from_file(stack, {"resources": entries})


def import_from_file(stack: Stack, content: Json) -> Json:
    """Runs `pulumi import --file` on `content`, and writes the generated program."""
    import_file, code_file = stack.project / "import.json", stack.project / "imported.yaml"
    import_file.write_text(json.dumps(content))
    _run_import(stack, "--file", str(import_file), "--out", str(code_file))
    resources: Json = yaml.load(code_file.read_text(), _Loader)["resources"]
    for resource in resources.values():
        resource.setdefault("properties", {})
    stack.write_program(resources)
    return resources


def run_suggested_import(stack: Stack, error_output: str) -> None:
    """Runs the `pulumi import` command that `error_output` suggests."""
    command = re.search(r"`pulumi import ([^`]+)`", error_output)
    assert command, error_output
    _run_import(stack, *shlex.split(command[1]))


def get_import_error(stack: Stack, kind: str, id: str) -> str:
    return _run_import(stack, _format_type_token(kind), "refused", id, fails=True)


def define_domain(
    hypervisor: Hypervisor, name: str, devices: str = "", extra_xml: str = ""
) -> None:
    """Defines a domain outside Pulumi. It can start, and has no boot device."""
    hypervisor.define_object(
        "domain",
        f"""
        <domain type='qemu'>
          <name>{name}</name><memory unit='MiB'>64</memory><os><type machine='q35'>hvm</type></os>
          <devices>{devices}</devices>{extra_xml}
        </domain>
        """,
    )


def format_file_disk_xml(path: str, target: str = "vda") -> str:
    """The XML of a raw disk."""
    return f"<disk type='file'><source file='{path}'/><target dev='{target}'/></disk>"


@contextmanager
def serve_stalled_download(server: HttpServer) -> Iterator[str]:
    """Yields the URL of a raw image whose transfer stalls at 50% until the block exits."""
    release_event = threading.Event()

    def send_half_and_stall(request: BaseHTTPRequestHandler) -> None:
        request.send_response(200)
        request.send_header("Content-Length", str(4 * MIB))
        request.end_headers()
        request.wfile.write(b"\x01" * 2 * MIB)
        release_event.wait()

    try:
        yield server.add_handler("stalled.raw", send_half_and_stall)
    finally:
        release_event.set()


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Like Pulumi, and unlike YAML 1.1, it parses no MAC or PCI address as a base-60 number."""

    def resolve(self, kind: object, value: str | None, implicit: object) -> Any:
        is_string = ":" in (value or "")
        return self.DEFAULT_SCALAR_TAG if is_string else super().resolve(kind, value, implicit)


def _format_type_token(kind: str) -> str:
    return f"libvirt:index/{kind[0].lower()}{kind[1:]}:{kind}"


def _run_import(stack: Stack, *args: str, fails: bool = False) -> str:
    return stack.run_pulumi(
        "import", "--yes", "--skip-preview", "--protect=false", *args, fails=fails
    )
