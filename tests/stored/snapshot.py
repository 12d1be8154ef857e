"""Captures a stack's state and its hypervisor's objects as JSON, and restores them in a new lab."""

import base64
import json
import lzma
import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from lab import Hypervisor, Stack
from lab.stack import Json

FIXTURE_DIRECTORY = Path(__file__).parent
_VIRSH_PREFIXES = {"pool": "pool-", "network": "net-", "domain": ""}
# These record the time and the source position, and are never sent to the provider.
_VOLATILE_FIELDS = ("created", "modified", "sourcePosition", "stackTrace")


def _get_placeholder_values(hypervisor: Hypervisor) -> dict[str, str]:
    """The values that differ between hypervisors, by their placeholder in a fixture."""
    capabilities = ElementTree.fromstring(hypervisor.run_virsh("capabilities"))
    return {
        "@URI@": hypervisor.uri,
        "@HOST_NAME@": hypervisor.run_virsh("hostname"),
        "@HOST_UUID@": str(capabilities.findtext("host/uuid")),
    }


def capture_snapshot(stack: Stack, hypervisor: Hypervisor) -> Json:
    export = json.loads(stack.run_pulumi("stack", "export", "--show-secrets"))
    export["deployment"].pop("metadata", None)
    for resource in export["deployment"]["resources"]:
        for field in _VOLATILE_FIELDS:
            resource.pop(field, None)
    text = json.dumps({"objects": list(_capture_objects(stack, hypervisor)), "state": export})
    for placeholder, value in _get_placeholder_values(hypervisor).items():
        text = text.replace(value, placeholder)
    captured: Json = json.loads(text)
    return captured


def _capture_objects(stack: Stack, hypervisor: Hypervisor) -> Iterator[Json]:
    """Yields the hypervisor's objects in dependency order."""
    for uuid in (row.split()[0] for row in hypervisor.run_virsh("secret-list").splitlines()):
        value = hypervisor.get_path(f"/etc/libvirt/secrets/{uuid}.base64")
        secret = {
            "kind": "secret",
            "name": uuid,
            "xml": _dump_compact_xml(hypervisor, "secret-dumpxml", uuid),
        }
        yield secret | ({"value": value.read_text()} if value.exists() else {})
    yield from _capture_definitions(hypervisor, "pool")
    snapshot_domains = hypervisor.run_virsh("list --name --all --with-snapshot").split()
    volumes = [
        s["outputs"] for s in stack.export_state()["resources"] if "poolId" in s.get("outputs", {})
    ]
    if snapshot_domains:
        # Snapshots are in the volumes' content, and in other files beside them.
        for directory in sorted({Path(outputs["path"]).parent for outputs in volumes}):
            names = sorted(file.name for file in hypervisor.get_path(str(directory)).iterdir())
            yield from (_capture_file(hypervisor, f"{directory}/{name}") for name in names)
    else:
        yield from (_capture_volume(hypervisor, outputs) for outputs in volumes)
    yield from _capture_definitions(hypervisor, "network")
    yield from _capture_definitions(hypervisor, "domain")
    for domain in snapshot_domains:
        current_name = hypervisor.run_virsh("snapshot-current", domain, "--name")
        for name in hypervisor.run_virsh(
            "snapshot-list", domain, "--name", "--topological"
        ).split():
            xml = _dump_compact_xml(hypervisor, "snapshot-dumpxml", domain, name)
            yield {"kind": "snapshot", "name": domain, "xml": xml, "current": name == current_name}


def _dump_compact_xml(hypervisor: Hypervisor, *command: str) -> str:
    return "".join(line.strip() for line in hypervisor.run_virsh(*command).splitlines())


def _capture_definitions(hypervisor: Hypervisor, kind: str) -> Iterator[Json]:
    prefix, flags = _VIRSH_PREFIXES[kind], ["--security-info"] if kind == "domain" else []
    all_names, running, autostarting = (
        hypervisor.run_virsh(f"{prefix}list --name {filter_flags}").split()
        for filter_flags in ("--all", "", "--all --autostart")
    )
    for name in (name for name in all_names if name != "default"):
        dump = (f"{prefix}dumpxml", name, *flags)
        definition = {
            "kind": kind,
            "name": name,
            "xml": _dump_compact_xml(hypervisor, *dump, "--inactive"),
        }
        live = {"live": _dump_compact_xml(hypervisor, *dump)} if name in running else {}
        yield definition | live | {"autostart": name in autostarting}


def _capture_file(hypervisor: Hypervisor, path: str) -> Json:
    file = hypervisor.get_path(path)
    content = base64.b64encode(lzma.compress(file.read_bytes())).decode()
    # `__initialMtime` is compared in nanoseconds, which exceed the precision of a double.
    return {"kind": "volume", "name": path, "xz": content, "mtimeNs": str(file.stat().st_mtime_ns)}


def _capture_volume(hypervisor: Hypervisor, outputs: Json) -> Json:
    """A raw file is stored as bytes. libvirt recreates other volumes from XML, without content."""
    path = outputs["path"]
    volume = {"kind": "volume", "name": path, "pool": outputs["poolId"]}
    file = hypervisor.get_path(path)
    if outputs.get("format", "raw") == "raw" and file.is_file():
        return volume | _capture_file(hypervisor, path)
    xml = ElementTree.fromstring(_dump_compact_xml(hypervisor, "vol-dumpxml", path))
    for parent in xml.findall(".//timestamps/.."):
        parent.remove(parent.findall("timestamps")[0])
    # libvirt drops the secret from the XML when it refreshes the pool.
    for encryption in xml.findall("target/encryption"):
        encryption[:] = []
        uuid = outputs["encryption"]["secretId"]
        ElementTree.SubElement(encryption, "secret", type="passphrase", uuid=uuid)
    return volume | {"xml": ElementTree.tostring(xml, encoding="unicode")}


def restore_objects(fixture: Json, hypervisor: Hypervisor) -> str:
    """Recreates the objects of `fixture`, and returns its state for `hypervisor` as JSON."""
    text = json.dumps(fixture)
    for placeholder, value in _get_placeholder_values(hypervisor).items():
        text = text.replace(placeholder, value)
    fixture = json.loads(text)
    for stored in fixture["objects"]:
        _restore_object(hypervisor, stored)
    for pool in hypervisor.run_virsh("pool-list", "--name").split():
        hypervisor.run_virsh("pool-refresh", pool)
    return json.dumps(fixture["state"])


def restore_snapshot(fixture: Json, stack: Stack, hypervisor: Hypervisor) -> None:
    (stack.project / "stored.json").write_text(restore_objects(fixture, hypervisor))
    stack.run_pulumi("stack", "import", "--file", "stored.json")
    stack.write_program(fixture["program"])


def _restore_object(hypervisor: Hypervisor, stored: Json) -> None:
    kind, name, file = stored["kind"], stored["name"], hypervisor.directory / "stored.xml"
    if "xz" in stored:
        hypervisor.get_path(name).write_bytes(lzma.decompress(base64.b64decode(stored["xz"])))
        if "mtimeNs" in stored:
            os.utime(hypervisor.get_path(name), ns=(int(stored["mtimeNs"]),) * 2)
        return
    if "live" in stored:
        # Different live and persistent definitions reproduce the pending restart.
        file.write_text(stored["live"])
        hypervisor.run_virsh(
            f"{_VIRSH_PREFIXES[kind]}create", file, *["--build"] * (kind == "pool")
        )
    file.write_text(stored["xml"])
    if kind == "volume":
        hypervisor.run_virsh("vol-create", stored["pool"], file)
    elif kind == "snapshot":
        flags = ["--redefine", *["--current"] * stored["current"]]
        hypervisor.run_virsh("snapshot-create", name, file, *flags)
    else:
        hypervisor.run_virsh(f"{_VIRSH_PREFIXES.get(kind, 'secret-')}define", file)
    if "value" in stored:
        file.write_text(stored["value"])
        hypervisor.run_virsh("secret-set-value", name, "--file", file)
    if stored.get("autostart"):
        hypervisor.run_virsh(f"{_VIRSH_PREFIXES[kind]}autostart", name)
