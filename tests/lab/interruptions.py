"""Ways to interrupt a run: at once, or at a chosen libvirt call."""

import os
import random
import signal
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from .fault_proxy import Disconnect, FaultProxy
from .hypervisor import Hypervisor
from .process import CommandError, Process, wait_until
from .project import LAB_DIRECTORY
from .stack import Stack

T = TypeVar("T")

FAULT_KINDS = ("killed", "disconnected")
# The procedures of libvirt's remote protocol that modify a domain or its storage.
MODIFYING_PROCEDURES = {
    9: "start domain",
    10: "start copy domain",
    12: "destroy domain",
    28: "resume",
    34: "pause",
    93: "create volume",
    94: "delete volume",
    142: "define secret",
    146: "undefine secret",
    185: "define snapshot",
    192: "revert to snapshot",
    193: "undefine snapshot",
    196: "start domain",
    233: "restore memory",
    237: "end block job",
    264: "set metadata",
    266: "rebase",
    290: "start block commit",
    291: "update network",
    302: "begin migration",
    303: "prepare migration",
    305: "perform migration",
    306: "finish migration",
    307: "confirm migration",
    345: "start block copy",
    350: "define domain",
}


def kill_plugin(up_process: Process) -> None:
    os.kill(up_process.find_child_pid("pulumi-resource-libvirt"), signal.SIGKILL)


def restart_daemon(host: Hypervisor) -> None:
    host.run_command("sh", "-c", 'kill -9 "$(cat /run/libvirtd.pid)"')
    wait_until("libvirtd's exit", lambda: "libvirtd" not in host.run_command("ps", "-eocomm="))
    # libvirtd recognizes a running dnsmasq by its executable, which the lab's wrapper is not.
    host.run_command("mount", "--bind", "/usr/sbin/dnsmasq", LAB_DIRECTORY / "host/bin/dnsmasq")
    host.start_daemon()


def create_fault_generator() -> random.Random:
    return random.Random(int(os.environ.get("FAULT_SEED", "18")))


def list_fault_points(
    calls: Sequence[int], procedures: Mapping[int, str] = MODIFYING_PROCEDURES
) -> list[list[int]]:
    """For each of `calls` that is one of `procedures`, the calls that trigger a fault at it."""
    return [
        [procedure] * occurrence
        for procedure, count in sorted(Counter(calls).items())
        if procedure in procedures
        for occurrence in range(1, count + 1)
    ]


def sample_faults(faults: list[T], generator: random.Random, sample_size: int) -> list[T]:
    """All of `faults` with FAULTS=all, and else a sample."""
    is_exhaustive = os.environ.get("FAULTS") == "all"
    return faults if is_exhaustive else generator.sample(faults, min(sample_size, len(faults)))


def run_with_fault(stack: Stack, proxy: FaultProxy, calls: Sequence[int], kind: str) -> bool:
    """Runs `pulumi up` with a fault after the last of `calls`. Returns whether that occurred."""
    proxy.schedule_fault(calls, Disconnect.AFTER_PERMANENT)
    with stack.start_up() as up_process, suppress(CommandError):
        proxy.on_fault = (lambda: kill_plugin(up_process)) if kind == "killed" else lambda: None
        up_process.wait_for_output()
    proxy.clear_fault()
    print(f"{kind} at call {len(calls)} of {MODIFYING_PROCEDURES.get(calls[0], calls[0])}")
    return proxy.has_injected_fault
