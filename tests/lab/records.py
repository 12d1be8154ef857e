"""The volume records that the provider stores on a hypervisor as libvirt secrets."""

import json
from pathlib import PurePosixPath

from .hypervisor import Hypervisor
from .stack import Stack

_USAGE_SUFFIX = "/pulumi-record"
# The private outputs that version 1.0.0 stores for a complete volume.
_RELEASED_PRIVATE_OUTPUTS = {"__format", "__id", "__host", "__hostName", "__hostUuid", "__adopted"}


def list_records(hypervisor: Hypervisor) -> dict[str, str]:
    """The UUID of each record, by the file name of its volume."""
    rows = map(str.split, hypervisor.run_virsh("secret-list").splitlines())
    return {
        PurePosixPath(row[-1]).parent.name: row[0]
        for row in rows
        if row[-1].endswith(_USAGE_SUFFIX)
    }


def list_other_secrets(hypervisor: Hypervisor) -> list[str]:
    """The rows of `virsh secret-list` that are not records."""
    rows = hypervisor.run_virsh("secret-list").splitlines()
    return [row for row in rows if not row.strip().endswith(_USAGE_SUFFIX)]


def remove_records(hypervisor: Hypervisor) -> None:
    for uuid in list_records(hypervisor).values():
        hypervisor.run_virsh("secret-undefine", uuid)


def downgrade_to_released_state(stack: Stack, hypervisor: Hypervisor) -> None:
    """Converts the stack's volumes to the format of 1.0.0: no record and no later output."""
    remove_records(hypervisor)
    export = json.loads(stack.run_pulumi("stack", "export"))
    for resource in export["deployment"]["resources"]:
        if "poolId" in resource.get("outputs", {}):
            resource["outputs"] = {
                key: value
                for key, value in resource["outputs"].items()
                if not key.startswith("__") or key in _RELEASED_PRIVATE_OUTPUTS
            }
    (stack.project / "released.json").write_text(json.dumps(export))
    stack.run_pulumi("stack", "import", "--file", "released.json")
