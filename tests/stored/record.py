"""`make stored`: records the state after each scenario, as `VERSION-SCENARIO.json`.

A scenario returns these keys. `program`: the stack's resources. `owes`: the resources with a
pending update. `update`: new inputs by resource. `show`: virsh commands, each with the texts that
its output contains after that update.

It also records the scenarios of `key_scenarios.py`, as `keys-VERSION-SCENARIO.json`.
"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lab import Hypervisor, Stack
from lab.programs import (
    declare_booting_domain,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    mark_secret,
    set_properties,
)
from lab.project import PROJECT_ROOT
from lab.stack import Json

from .key_scenarios import KEY_SCENARIOS, Recording
from .snapshot import FIXTURE_DIRECTORY, capture_snapshot

POOL_PATH = "/var/lib/libvirt/stored"
IN_POOL = {"pool": "${pool.name}"}
ON_NET = {"networkId": "${net.id}"}


def _declare_pool_and_network() -> Json:
    return {
        "pool": declare_resource("Pool", name="stored", path=POOL_PATH),
        "net": declare_resource("Network", name="net", mode="isolated", addresses=["10.17.0.0/24"]),
    }


def deploy_all_types(stack: Stack) -> Json:
    """Every resource type, nested secrets, and a domain and a network with a pending restart."""
    (stack.project / "image.raw").write_bytes(b"stored".ljust(2**20, b"\0"))
    nic = ON_NET | {"addresses": ["10.17.0.10"], "hostname": "web"}
    program = _declare_pool_and_network() | {
        "key": declare_resource("Secret", value="stored-passphrase"),
        "chap": declare_resource(
            "Secret", usage={"type": "iscsi", "name": "san"}, value="stored-chap"
        ),
        "image": declare_resource("Volume", name="image", source="image.raw", **IN_POOL),
        "root": declare_resource(
            "Volume", name="root", baseVolumeId="${image.id}", size="2MiB", **IN_POOL
        ),
        "unnamed": declare_resource("Volume", size="1MiB", **IN_POOL),
        "safe": declare_resource(
            "Volume", name="safe", size="1MiB", encryption={"secretId": "${key.id}"}, **IN_POOL
        ),
        "seed": declare_resource(
            "CloudInitDisk", name="seed", userData="#cloud-config\n", **IN_POOL
        ),
        "ignition": declare_resource(
            "Ignition", content='{"ignition": {"version": "3.4.0"}}', **IN_POOL
        ),
        "combustion": declare_resource("Combustion", content="#!/bin/sh\n", **IN_POOL),
        "printer": declare_resource(
            "DhcpReservation", mac="52:54:00:aa:00:01", ip="10.17.0.50", **ON_NET
        ),
        "name": declare_resource("DnsRecord", ip="10.17.0.50", hostnames=["printer"], **ON_NET),
        "token": declare_resource(
            "DnsRecord", name="token.test", value=mark_secret("stored-txt"), **ON_NET
        ),
        "web": declare_booting_domain(
            name="web",
            disks=[{"volumeId": "${root.id}", "serial": mark_secret("stored-serial")}],
            networkInterfaces=[nic | {"waitForIp": True}],
            cloudInitDiskId="${seed.id}",
        ),
        "core": declare_stopped_domain(
            name="core",
            disks=[{"volumeId": "${unnamed.id}"}],
            ignitionId="${ignition.id}",
            combustionId="${combustion.id}",
            graphics={"password": "stored"},
            extraXml="<domain><on_reboot>destroy</on_reboot></domain>",
        ),
    }
    deploy_program(stack, program)
    set_properties(program["web"], maxVcpu=2, restartPolicy="defer")
    set_properties(program["net"], domain="stored.test", restartPolicy="defer")
    deploy_program(stack, program)
    update = {
        "pool": {"permissions": {"mode": "0750"}},
        "net": {"restartPolicy": None},
        "chap": {"value": "changed"},
        "root": {"size": "3MiB"},
        "seed": {"userData": "#cloud-config\n# changed\n"},
        "ignition": {"content": '{"ignition": {"version": "3.3.0"}}'},
        "combustion": {"content": "#!/bin/bash\n"},
        "printer": {"ip": "10.17.0.51"},
        "token": {"value": "changed"},
        "web": {"restartPolicy": None},
        "core": {"extraXml": None, "memory": "96MiB"},
    }
    expected_output = {
        "pool-dumpxml stored --inactive": ["<mode>0750</mode>"],
        "net-dumpxml net": ["stored.test", "10.17.0.51", "value='changed'"],
        f"vol-dumpxml {POOL_PATH}/root": ["3145728"],
        "dumpxml web": ["current='1'>2</vcpu>"],
        "dumpxml core": ["<on_reboot>restart</on_reboot>", "98304"],
    }
    return {"program": program, "owes": [], "update": update, "show": expected_output}


def deploy_partial_failures(stack: Stack) -> Json:
    """A create and an update that failed partially, and the corrected program."""
    program = _declare_pool_and_network() | {
        "idle": declare_resource("Domain", name="idle", memory="64MiB")
    }
    deploy_program(stack, program)
    set_properties(
        program["idle"], title="applied", disks=[{"file": "/run/absent", "format": "raw"}]
    )
    program["late"] = declare_booting_domain(name="late", ipTimeout="1ms")
    deploy_program(stack, program, "--continue-on-error", fails=True)
    set_properties(program["idle"], title=None, description="mended", disks=None)
    set_properties(program["late"], ipTimeout="90s")
    return {
        "program": program,
        "owes": ["idle", "late"],
        "update": {"late": {"title": "changed"}},
        "show": {"desc late --title": ["changed"], "desc idle --live": ["mended"]},
    }


def deploy_volume_records(stack: Stack) -> Json:
    """Volume records, and a guest whose metadata names its disks."""
    program = _declare_pool_and_network() | {
        "base": declare_resource("Volume", name="base", size="1MiB", format="raw", **IN_POOL),
        "root": declare_resource("Volume", name="root", baseVolumeId="${base.id}", **IN_POOL),
        "seed": declare_resource(
            "CloudInitDisk", name="seed", userData="#cloud-config\n", **IN_POOL
        ),
        "db": declare_stopped_domain(
            name="db", disks=[{"volumeId": "${root.id}"}], cloudInitDiskId="${seed.id}"
        ),
    }
    deploy_program(stack, program)
    return {
        "program": program,
        "owes": [],
        "update": {"root": {"size": "3MiB"}, "db": {"title": "changed"}},
        "show": {f"vol-dumpxml {POOL_PATH}/root": ["3145728"], "desc db --title": ["changed"]},
    }


def deploy_reverted_snapshots(stack: Stack) -> Json:
    """An internal and an external snapshot, each with the undo snapshot of a revert."""
    program, formats = {"pool": _declare_pool_and_network()["pool"]}, ("qcow2", "raw")
    for name in formats:
        program |= {
            f"{name}Disk": declare_resource(
                "Volume", name=name, size="1MiB", format=name, **IN_POOL
            ),
            f"{name}Vm": declare_stopped_domain(
                name=name, disks=[{"volumeId": f"${{{name}Disk.id}}"}]
            ),
            name: declare_resource("DomainSnapshot", name="before", domainId=f"${{{name}Vm.id}}"),
        }
    deploy_program(stack, program)
    for name in formats:
        set_properties(program[name], revertTrigger="1")
    deploy_program(stack, program)
    return {
        "program": program,
        "owes": [],
        "update": {
            name: {"revertTrigger": "2", "description": f"{name} again"} for name in formats
        },
        "show": {f"snapshot-dumpxml {name} before": [f"{name} again"] for name in formats},
    }


SCENARIOS = {
    "settled": deploy_all_types,
    "unfinished": deploy_partial_failures,
    "recorded": deploy_volume_records,
    "snapshots": deploy_reverted_snapshots,
}
"""By the suffix of the fixture's file name."""


def _record_stack(deploy_scenario: Callable[[Stack], Json], directory: Path) -> str:
    with Hypervisor() as hypervisor:
        stack = Stack(directory, hypervisor.uri)
        return _format_json(deploy_scenario(stack) | capture_snapshot(stack, hypervisor))


def _record_keys(deploy_scenario: Callable[[Recording], None], directory: Path) -> str:
    with ExitStack() as exit_stack:
        recording = Recording(directory, exit_stack)
        deploy_scenario(recording)
        return _format_json(recording.capture_fixture())


def main() -> None:
    version = json.loads((PROJECT_ROOT / "schema.json").read_text())["version"]
    recorders = {
        f"{version}-{name}": partial(_record_stack, scenario)
        for name, scenario in SCENARIOS.items()
    } | {
        f"keys-{version}-{name}": partial(_record_keys, scenario)
        for name, scenario in KEY_SCENARIOS.items()
    }
    for stem, record_fixture in recorders.items():
        file = FIXTURE_DIRECTORY / f"{stem}.json"
        if file.exists():
            print(f"{file.name} exists, and is not overwritten", file=sys.stderr)
            continue
        with TemporaryDirectory() as directory:
            text = record_fixture(Path(directory))
            for local_path in (directory, str(PROJECT_ROOT), "/proc/"):
                assert local_path not in text, f"the fixture has the path {local_path}"
        file.write_text(text)
        print(f"recorded {file.name}")


def _format_json(value: object, depth: int = 0) -> str:
    """JSON with a line for each resource and each object."""
    line_start = "\n" + " " * (depth + 1)
    if isinstance(value, dict) and "type" not in value and "kind" not in value and value:
        parts, brackets = (
            [f"{json.dumps(k)}: {_format_json(v, depth + 1)}" for k, v in value.items()],
            "{}",
        )
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        parts, brackets = [json.dumps(item) for item in value], "[]"
    else:
        return json.dumps(value)
    body = line_start + f",{line_start}".join(parts) + line_start[:-1]
    return brackets[0] + body + brackets[1] + "\n" * (depth == 0)


if __name__ == "__main__":
    main()
