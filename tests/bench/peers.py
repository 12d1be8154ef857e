"""Other libvirt providers, each with the program that its own documentation recommends.

Only the resources of the main suite are translated. Defaults are kept, except those that need KVM,
which the lab lacks.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from lab import Process
from lab.stack import Json

from . import definitions
from .checks import require_true
from .contenders import Contender, Deployment, PulumiDeployment, TrialEnvironment
from .declarations import format_reference
from .measurement import Sample, measure_command
from .resources import MEMORY_MIB, Domain, Network, Program, Resource, Seed, Volume, get_type_name

Translator = Callable[[Resource], Iterator[tuple[str, Json]]]
"""Yields the type and the arguments of each Terraform resource for a resource."""

_SOURCE = "dmacvicar/libvirt"
_TYPES = {
    Volume: "libvirt_volume",
    Seed: "libvirt_cloudinit_disk",
    Network: "libvirt_network",
    Domain: "libvirt_domain",
}
_BRIDGED_NAMES = {
    "cmdline": "cmdlines",
    "disk": "disks",
    # A key of the kernel command line, not a property name.
    "_": "_",
    "network_interface": "networkInterfaces",
}


class BridgedDeployment(PulumiDeployment):
    """pulumi-libvirt 0.5, which wraps terraform-provider-libvirt 0.8."""

    def _write_program(self, program: Program) -> None:
        self.stack.write_program(
            {
                resource.name: {
                    "type": f"libvirt:{get_type_name(resource)}",
                    "properties": _convert_keys_to_camel_case(
                        _build_arguments_08(resource, format_reference)
                    ),
                    # Otherwise the replacement would conflict with the fixed name.
                    "options": {"deleteBeforeReplace": True},
                }
                for resource in program
            }
        )


class TofuDeployment(Deployment):
    def __init__(
        self, environment: TrialEnvironment, cli: Path, plugin: Path, translate: Translator
    ) -> None:
        self._environment, self._cli, self._plugin, self._translate = (
            environment,
            cli,
            plugin,
            translate,
        )
        # An override needs no `tofu init`, and avoids hashing the plugin in each command.
        plugins, settings = environment.directory / "plugins", environment.directory / "tofurc"
        plugins.mkdir()
        (plugins / "terraform-provider-libvirt").symlink_to(plugin)
        override = f'dev_overrides {{\n"{_SOURCE}" = "{plugins}"\n}}'
        settings.write_text(f"provider_installation {{\n{override}\n}}\n")
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": str(environment.directory),
            "TMPDIR": str(environment.directory),
            "TF_CLI_CONFIG_FILE": str(settings),
        }

    @classmethod
    def create_contender(
        cls, name: str, cli: Path, plugin: Path, translate: Translator
    ) -> Contender:
        return Contender(
            name, lambda environment: cls(environment, cli, plugin, translate), plugin, False
        )

    def deploy_program(self, program: Program) -> Sample:
        resources: dict[str, Json] = {}
        for resource in program:
            for type, arguments in self._translate(resource):
                resources.setdefault(type, {})[resource.name] = arguments
        configuration = {
            "terraform": {"required_providers": {"libvirt": {"source": _SOURCE}}},
            # 0.9 does not accept `+unix`, which is the default transport.
            "provider": {"libvirt": {"uri": self._environment.uri.replace("+unix:", ":")}},
            "resource": resources,
        }
        (self._environment.directory / "main.tf.json").write_text(
            json.dumps(configuration, indent=2)
        )
        # `pulumi up` does not refresh either.
        return self._measure_command("apply", "-auto-approve", "-refresh=false")

    def refresh_and_preview(self, program: Program, deleted: Resource) -> Sample:
        sample, pattern = self._measure_command("plan"), rf"\.{deleted.name} will be created"
        require_true(re.search(pattern, sample.output), f"`{pattern}` is in:\n{sample.output}")
        return sample

    def _measure_command(self, *arguments: str) -> Sample:
        command = (str(self._cli), *arguments, "-no-color", "-input=false")
        return measure_command(
            lambda: Process(*command, cwd=self._environment.directory, env=self._env), self._plugin
        )


def translate_for_08(resource: Resource) -> Iterator[tuple[str, Json]]:
    yield (
        _TYPES[type(resource)],
        _build_arguments_08(resource, lambda other: _format_attribute_reference(other, "id")),
    )


def translate_for_09(resource: Resource) -> Iterator[tuple[str, Json]]:
    arguments: Json = {"name": resource.name}
    match resource:
        case Volume():
            arguments |= {"pool": "default", "target": {"format": {"type": resource.format}}}
            if resource.image:
                arguments["create"] = {"content": {"url": resource.image.source}}
            else:
                arguments["capacity"] = resource.size
            if base := resource.base:
                backing = {
                    "path": _format_attribute_reference(base, "path"),
                    "format": {"type": base.format},
                }
                arguments["backing_store"] = backing
        case Seed():
            content = {"content": {"url": _format_attribute_reference(resource, "path")}}
            yield "libvirt_volume", arguments | {"pool": "default", "create": content}
            arguments |= {
                "user_data": resource.text,
                "meta_data": f"instance-id: {resource.name}\n",
            }
        case Network():
            dhcp = {"ranges": [{"start": resource.get_ip(2), "end": resource.get_ip(254)}]}
            arguments["ips"] = [{"address": resource.get_ip(1), "prefix": 24, "dhcp": dhcp}]
        case Domain():
            arguments |= _build_domain_arguments_09(resource)
    yield _TYPES[type(resource)], arguments


def _build_domain_arguments_09(domain: Domain) -> Json:
    def format_source(volume: Volume | Seed) -> Json:
        return {"file": {"file": f"${{libvirt_volume.{volume.name}.path}}"}}

    disks: list[Json] = [
        {
            "source": format_source(disk),
            "driver": {"type": disk.format},
            "target": {"dev": definitions.format_disk_target(index), "bus": "virtio"},
        }
        for index, disk in enumerate(domain.disks)
    ]
    if domain.seed:
        target = {"dev": "sda", "bus": "sata"}
        disks.append({"device": "cdrom", "source": format_source(domain.seed), "target": target})
    devices: Json = {"disks": disks}
    if domain.network:
        interface = {
            "model": {"type": "virtio"},
            "source": {"network": {"network": _format_attribute_reference(domain.network, "name")}},
            "wait_for_ip": {"source": "lease"},
        }
        devices["interfaces"] = [interface]
    return {
        "type": "qemu",
        "memory": MEMORY_MIB << 10,
        "vcpu": domain.vcpu,
        "os": {"type": "hvm", "type_arch": "x86_64", "type_machine": "q35", **domain.boot_inputs},
        "features": {"acpi": True},
        "devices": devices,
        "running": bool(domain.network),
    }


def _build_arguments_08(resource: Resource, format_id: Callable[[Resource], str | None]) -> Json:
    arguments: Json = {"name": resource.name}
    match resource:
        case Volume(image=image) if image:
            arguments |= {"source": image.source}
        case Volume():
            arguments |= {"size": resource.size, "format": resource.format}
            if resource.base:
                arguments["base_volume_id"] = format_id(resource.base)
        case Seed():
            arguments["user_data"] = resource.text
        case Network():
            addresses = [f"{resource.get_ip(0)}/24"]
            arguments |= {"mode": "none", "addresses": addresses, "dhcp": {"enabled": True}}
        case Domain():
            arguments |= {
                "type": "qemu",
                "memory": MEMORY_MIB,
                "vcpu": resource.vcpu,
                "disk": [{"volume_id": format_id(disk)} for disk in resource.disks],
                "running": bool(resource.network),
            }
            if boot := resource.boot_inputs:
                # It writes each pair as `name=value`, and the value of `_` alone.
                arguments |= boot | {"cmdline": [{"_": boot["cmdline"]}]}
            if resource.seed:
                arguments["cloudinit"] = format_id(resource.seed)
            if resource.network:
                interface = {"network_id": format_id(resource.network), "wait_for_lease": True}
                arguments["network_interface"] = [interface]
    return arguments


def _format_attribute_reference(resource: Resource, name: str) -> str:
    return f"${{{_TYPES[type(resource)]}.{resource.name}.{name}}}"


def _convert_keys_to_camel_case(value: object) -> object:
    match value:
        case dict():
            return {
                _to_camel_case(name): _convert_keys_to_camel_case(item)
                for name, item in value.items()
            }
        case list():
            return [_convert_keys_to_camel_case(item) for item in value]
    return value


def _to_camel_case(name: str) -> str:
    return _BRIDGED_NAMES.get(name) or re.sub("_(.)", lambda start: start[1].upper(), name)
