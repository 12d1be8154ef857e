"""Programs for this provider, in YAML, TypeScript and Python."""

import json
import re
from typing import Literal

from lab import Stack
from lab.programs import declare_resource
from lab.project import require_artifact
from lab.stack import Json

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
    get_type_name,
)

Language = Literal["yaml", "typescript", "python"]

_REFERENCE = re.compile(r'"\$\{(\w+\.id)\}"')


def set_language(stack: Stack, language: Language) -> None:
    """Sets the runtime of `stack`, and links build outputs instead of running `pulumi install`."""
    runtime: Json = {"name": language}
    if language == "typescript":
        runtime["name"] = "nodejs"
        (stack.project / "node_modules").symlink_to(
            require_artifact("build/node/node_modules", "sdk")
        )
    elif language == "python":
        runtime["options"] = {"virtualenv": str(require_artifact("build/venv", "sdk"))}
    project = stack.project / "Pulumi.yaml"
    project.write_text(json.dumps(json.loads(project.read_text()) | {"runtime": runtime}))


def write_program(stack: Stack, program: Program, language: Language) -> None:
    resources = {
        resource.name: declare_resource(get_type_name(resource), **_build_inputs(resource))
        for resource in program
    }
    if language == "yaml":
        stack.write_program(resources)
    elif language == "typescript":
        lines = ['import * as libvirt from "pulumi-libvirt-native";']
        for resource in program:
            arguments = f'"{resource.name}", {json.dumps(resources[resource.name]["properties"])}'
            lines.append(
                f"const {resource.name} = new libvirt.{get_type_name(resource)}({arguments});"
            )
        (stack.project / "index.ts").write_text(_REFERENCE.sub(r"\1", "\n".join(lines)))
    else:
        lines = ["import pulumi_libvirt_native as libvirt"]
        for resource in program:
            inputs = _format_python_literal(resources[resource.name]["properties"])
            arguments = f'"{resource.name}", **{inputs}'
            lines.append(f"{resource.name} = libvirt.{get_type_name(resource)}({arguments})")
        (stack.project / "__main__.py").write_text(_REFERENCE.sub(r"\1", "\n".join(lines)))


def format_import_id(resource: Resource) -> str:
    match resource:
        case Volume() | Seed():
            return f"default/{resource.name}"
        case Entry(kind="DhcpReservation"):
            return f"{resource.network.name}/{resource.mac}"
        case Entry():
            return f"{resource.network.name}/host/{resource.ip}"
        case Secret():
            return f"iscsi/{resource.name}"
    return resource.name


def format_reference(resource: Resource | None) -> str | None:
    return f"${{{resource.name}.id}}" if resource else None


def _build_inputs(resource: Resource) -> Json:
    name_input = {"name": resource.name}
    match resource:
        case Pool():
            return name_input | {"path": resource.path, "autostart": resource.autostart}
        case Volume(clone_source=Volume()):
            return name_input | {"cloneFrom": format_reference(resource.clone_source)}
        case Volume(image=image) if image:
            return name_input | {
                "source": image.source,
                "download": "host" if resource.is_downloaded_by_host else None,
            }
        case Volume():
            return name_input | {
                "size": f"{resource.size}B",
                "baseVolumeId": format_reference(resource.base),
            }
        case Seed():
            return name_input | {
                "userData" if resource.kind == "CloudInitDisk" else "content": resource.text
            }
        case Network():
            host = {"ip": resource.get_ip(1), "hostnames": [resource.gateway_name]}
            return name_input | {
                "mode": "isolated",
                "addresses": [f"{resource.get_ip(0)}/24"],
                "dns": {"hosts": [host]} if resource.gateway_name else None,
            }
        case Entry():
            entry = {"networkName": resource.network.name, "ip": resource.ip}
            if resource.kind == "DnsRecord":
                return entry | {"hostnames": [resource.hostname]}
            return entry | {"mac": resource.mac, "hostname": resource.hostname}
        case Secret():
            return {"usage": name_input | {"type": "iscsi"}, "value": resource.value}
        case Domain():
            interface = {"networkId": format_reference(resource.network), "waitForIp": True}
            return name_input | {
                **resource.boot_inputs,
                "memory": f"{MEMORY_MIB}MiB",
                "vcpu": resource.vcpu,
                "maxVcpu": resource.max_vcpu,
                "disks": [{"volumeId": format_reference(disk)} for disk in resource.disks] or None,
                "networkInterfaces": [interface] if resource.network else None,
                "cloudInitDiskId": format_reference(resource.seed),
                "running": None if resource.network else False,
            }


def _format_python_literal(value: object) -> str:
    match value:
        case dict():
            names = (re.sub("[A-Z]", r"_\g<0>", name).lower() for name in value)
            pairs = zip(names, value.values(), strict=True)
            return (
                "{"
                + ", ".join(f'"{name}": {_format_python_literal(item)}' for name, item in pairs)
                + "}"
            )
        case list():
            return "[" + ", ".join(map(_format_python_literal, value)) + "]"
    return json.dumps(value) if isinstance(value, str) else repr(value)
