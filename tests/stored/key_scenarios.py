"""Scenarios that store the private keys and markers that a completed run does not leave.

`provider/test_stored_keys.py` sends most programs' inputs directly to the plugin, so those contain
no references.
"""

import json
from contextlib import ExitStack
from pathlib import Path

from lab import Hypervisor, Stack
from lab.fault_proxy import Disconnect, FaultProxy
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    format_urn,
    import_resources,
    set_properties,
)
from lab.stack import Json
from lab.storage import create_disk_pool

from .snapshot import capture_snapshot

OTHER_URI_PLACEHOLDER = "@OTHER_URI@"
SHARED_POOL_PATH = "/var/lib/libvirt/shared"

# Procedure numbers of libvirt's remote protocol.
_DOMAIN_SHUTDOWN = 33
_NETWORK_DEFINE_XML = 41
_STORAGE_VOL_UPLOAD = 208
_DOMAIN_DEFINE_XML_FLAGS = 350


class Recording:
    """A stack whose hypervisor is behind a fault proxy. A scenario fills `program`."""

    def __init__(self, directory: Path, exit_stack: ExitStack) -> None:
        self.directory = directory
        self.hypervisor = exit_stack.enter_context(Hypervisor(has_default_pool=False))
        # A snapshot omits the pool `default`, and a volume's state has its pool's UUID.
        self.hypervisor.run_virsh("pool-define-as", "images", "dir", "--target", DEFAULT_POOL_PATH)
        self.hypervisor.run_virsh("pool-start", "images")
        self.program: Json = {}
        self._exit_stack = exit_stack
        self._proxy = exit_stack.enter_context(FaultProxy(self.hypervisor, directory / "proxy"))
        self._placeholders = {self._proxy.uri: "@URI@"}
        self.stack = Stack(directory / "stack", self._proxy.uri)

    def start_other_hypervisor(self) -> Hypervisor:
        """Starts a hypervisor whose objects are not captured."""
        other = self._exit_stack.enter_context(Hypervisor())
        self._placeholders[other.uri] = OTHER_URI_PLACEHOLDER
        return other

    def deploy_resources(self, **resources: Json) -> None:
        """Adds `resources` to the program, and deploys all of it."""
        self.program |= resources
        deploy_program(self.stack, self.program)

    def interrupt_resource(self, name: str, procedure: int, disconnect: Disconnect) -> None:
        """Deploys only the resource `name`, and disconnects at its first call of `procedure`."""
        urn = format_urn(self.program[name]["type"].removeprefix("libvirt:"), name)
        self._proxy.schedule_fault([procedure], disconnect)
        output = deploy_program(self.stack, self.program, "--target", urn, fails=True)
        assert self._proxy.has_injected_fault, output
        self._proxy.clear_fault()

    def export_state(self) -> Json:
        export: Json = json.loads(self.stack.run_pulumi("stack", "export"))
        return export

    def import_state(self, export: Json) -> None:
        (self.stack.project / "state.json").write_text(json.dumps(export))
        self.stack.run_pulumi("stack", "import", "--file", "state.json")

    def capture_fixture(self) -> Json:
        text = json.dumps({"program": self.program} | capture_snapshot(self.stack, self.hypervisor))
        for value, placeholder in self._placeholders.items():
            text = text.replace(value, placeholder)
        fixture: Json = json.loads(text)
        return fixture


def _declare_raw_volume(name: str, options: Json | None = None, pool: str = "images") -> Json:
    return declare_resource("Volume", options, name=name, pool=pool, size="1MiB", format="raw")


def _declare_disk(name: str, **properties: bool) -> Json:
    return {"file": f"{DEFAULT_POOL_PATH}/{name}", "format": "raw"} | properties


def deploy_interrupted_creates(recording: Recording) -> None:
    """`__unseen`, `__startOwed`, `__autostartOwed`, `__incomplete` and the volume's marker."""
    program = recording.program
    for name, disconnect in (
        ("defined", Disconnect.AFTER_PERMANENT),
        ("undefined", Disconnect.BEFORE_PERMANENT),
    ):
        program[name] = declare_resource("Network", name=name, mode="isolated")
        recording.interrupt_resource(name, _NETWORK_DEFINE_XML, disconnect)
    (recording.stack.project / "image.raw").write_bytes(b"stored".ljust(MIB, b"\0"))
    program["partial"] = declare_resource(
        "Volume", name="partial", pool="images", source="image.raw"
    )
    recording.interrupt_resource("partial", _STORAGE_VOL_UPLOAD, Disconnect.BEFORE_PERMANENT)


def deploy_external_changes(recording: Recording) -> None:
    """`__drift`, `__takenOver`, `__adopted`, `__imported` and `__locked`."""
    hypervisor = recording.hypervisor
    recording.deploy_resources(data=_declare_raw_volume("data"))
    recording.deploy_resources(
        drifted=declare_stopped_domain(name="drifted", disks=[]),
        legacy=declare_stopped_domain(name="legacy", disks=[_declare_disk("data", readOnly=True)]),
    )
    hypervisor.run_virsh("attach-disk", "drifted", f"{DEFAULT_POOL_PATH}/data", "vda", "--config")
    # The refresh converts this minimal state of pulumi-libvirt 0.5.
    export = recording.export_state()
    for state in export["deployment"]["resources"]:
        if state["urn"] == format_urn("Domain", "legacy"):
            state["inputs"] = {"name": "legacy", "__defaults": []}
            state["outputs"] = {"name": "legacy", "id": state["id"]}
    recording.import_state(export)
    recording.stack.run_refresh()

    for name, header in ("plain", b""), ("locked", b"LUKS\xba\xbe\x00\x01"):
        hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").write_bytes(header.ljust(MIB, b"\0"))
    hypervisor.run_virsh("pool-refresh", "images")
    ids = {"imported": "images/plain;unnamed", "locked": "images/locked"}
    recording.program |= import_resources(recording.stack, "Volume", ids)


def deploy_interrupted_updates(recording: Recording) -> None:
    """The domain markers `startOwed` and `pending`, the latter with every attribute and child."""
    recording.deploy_resources(
        **{name: _declare_raw_volume(name) for name in ("added", "removed", "manual")},
        **{name: declare_resource("Network", name=name, mode="isolated") for name in ("a", "b")},
    )
    interface = {"mac": "52:54:00:aa:00:01"}
    live, deferred, stopped = (
        declare_resource("Domain", name=name, memory="32MiB")
        for name in ("live", "deferred", "stopped")
    )
    set_properties(live, networkInterfaces=[interface | {"networkName": "a"}])
    set_properties(deferred, disks=[_declare_disk("removed")])
    recording.deploy_resources(live=live, deferred=deferred, stopped=stopped)

    # A killed run stores no state, so only the marker shows that the domain must start.
    export = recording.export_state()
    set_properties(stopped, maxVcpu=2)
    recording.interrupt_resource("stopped", _DOMAIN_SHUTDOWN, Disconnect.AFTER_PERMANENT)
    recording.import_state(export)

    set_properties(
        live,
        title="resumed",
        disks=[_declare_disk("added")],
        networkInterfaces=[interface | {"networkName": "b"}],
    )
    set_properties(deferred, disks=[], maxVcpu=2, restartPolicy="defer")
    for name in "live", "deferred":
        recording.interrupt_resource(name, _DOMAIN_DEFINE_XML_FLAGS, Disconnect.AFTER_PERMANENT)
    # Afterwards the state has the new definitions, so only the markers show the pending changes.
    recording.stack.run_refresh(
        *(f"--target={format_urn('Domain', name)}" for name in ("live", "deferred"))
    )


def deploy_volume_history(recording: Recording) -> None:
    """`__managedSince`, `__initialMtime`; the record's `managedSince`, `declaredAt`, `successor`.

    `redeclared` is created first. The next run adds `undeclared`, `unmodified` and `old`. Then a
    run that declares nothing else adds `latest`, and the last one renames `old` to `new`.
    """
    program, stack = recording.program, recording.stack
    recording.deploy_resources(redeclared=_declare_raw_volume("redeclared"))
    recording.deploy_resources(
        **{name: _declare_raw_volume(name) for name in ("undeclared", "unmodified", "old")}
    )
    program["latest"] = _declare_raw_volume("latest")
    deploy_program(stack, program, "--target", format_urn("Volume", "latest"))
    # A volume with its initial modification time is deleted without the check for a rename.
    for name in "redeclared", "undeclared", "old", "latest":
        recording.hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").touch()
    del program["old"]
    program["new"] = _declare_raw_volume("new")
    targets = (f"--target={format_urn('Volume', name)}" for name in ("old", "new"))
    deploy_program(stack, program, *targets, fails=True)


def deploy_extended_partition(recording: Recording) -> None:
    """`__exposedBytes`: a refresh has seen a partition grow from 8 MiB to 24 MiB."""
    device = create_disk_pool(recording.hypervisor)
    recording.deploy_resources(
        data=declare_resource("Volume", name="laba1", pool="block", size="8MiB")
    )
    recording.hypervisor.run_command("parted", "--script", device, "resizepart", "1", "24MiB")
    recording.hypervisor.run_virsh("pool-refresh", "block")
    recording.stack.run_refresh()


def mount_shared_directory(directory: Path, *hypervisors: Hypervisor) -> None:
    """Creates `directory`, and mounts it at `SHARED_POOL_PATH` on each of `hypervisors`."""
    directory.mkdir()
    for hypervisor in hypervisors:
        hypervisor.run_command("mount", "--bind", "--mkdir", directory, SHARED_POOL_PATH)


def deploy_shared_volume(recording: Recording) -> None:
    """`__sharingHosts`: a volume in a directory that is a pool on a second hypervisor too."""
    other = recording.start_other_hypervisor()
    mount_shared_directory(recording.directory / "shared", recording.hypervisor, other)
    recording.deploy_resources(
        pool=declare_resource("Pool", name="shared", path=SHARED_POOL_PATH),
        other=declare_resource("Pool", name="shared", path=SHARED_POOL_PATH, host=other.uri),
        data=_declare_raw_volume("data", {"dependsOn": ["${pool}", "${other}"]}, pool="shared"),
    )


def deploy_unfinished_move(recording: Recording) -> None:
    """`__moveId`, `__previousId`, `__awaitsGuest`, and the records' `movedFrom` and `movedTo`."""
    data = _declare_raw_volume("data")
    domain = declare_stopped_domain(name="vm", disks=[{"volumeId": "${data.id}"}])
    recording.deploy_resources(data=data, vm=domain)
    with recording.hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").open("r+b") as file:
        file.write(b"stored")
    set_properties(data, name="moved")
    target = ("--target", format_urn("Volume", "data"))
    deploy_program(recording.stack, recording.program, *target, fails=True)


KEY_SCENARIOS = {
    "interrupted-creates": deploy_interrupted_creates,
    "external-changes": deploy_external_changes,
    "interrupted-updates": deploy_interrupted_updates,
    "volume-history": deploy_volume_history,
    "extended-partition": deploy_extended_partition,
    "shared-volume": deploy_shared_volume,
    "unfinished-move": deploy_unfinished_move,
}
"""By the suffix of the fixture's file name."""
