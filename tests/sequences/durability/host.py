"""Host access as an operator or a guest has it: virsh, the QEMU monitor and qemu-io."""

import re
import shlex
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from lab import Hypervisor, wait_until
from lab.programs import MIB

from .kernel import install_kernel
from .model import OUTSIDE_DIRECTORY, POOL_DIRECTORIES, Image

CANARY_PATH = "/var/lib/libvirt/canary"
"""A file of the host that no guest may read."""
CANARY_CONTENT = b"\xff" * MIB
HEADER_PATH = "/var/lib/libvirt/header"
"""A qcow2 image whose backing file is the canary, for a guest to write into its disk."""
HEADER_SIZE = 16 * 1024


def prepare_host(hypervisor: Hypervisor) -> None:
    install_kernel(hypervisor)
    hypervisor.get_path(OUTSIDE_DIRECTORY).mkdir()
    hypervisor.get_path(CANARY_PATH).write_bytes(CANARY_CONTENT)
    backing = ("-b", CANARY_PATH, "-F", "raw")
    hypervisor.run_command(
        "qemu-img", "create", "-fqcow2", "-ocluster_size=4096", *backing, HEADER_PATH
    )
    with hypervisor.get_path(HEADER_PATH).open("ab") as header:
        header.truncate(HEADER_SIZE)
    directory = POOL_DIRECTORIES["extra"]
    hypervisor.run_virsh(f"pool-define-as extra dir --target {directory}; pool-start extra --build")


def dump_domains(hypervisor: Hypervisor, names: Sequence[str]) -> list[tuple[Element, Element]]:
    """The current and the persistent definition of each domain, from one virsh process."""
    commands = [f"dumpxml {name}{flag}" for name in names for flag in ("", " --inactive")]
    output = hypervisor.run_virsh("; ".join(commands)) if names else ""
    definitions = list(ElementTree.fromstring(f"<domains>{output}</domains>"))
    return list(zip(definitions[::2], definitions[1::2], strict=True))


def run_device_commands(
    hypervisor: Hypervisor, domain_name: str, commands: Mapping[str, Sequence[str]]
) -> None:
    """Runs qemu-io commands at the devices of a running guest, given by their libvirt aliases."""
    lines = [
        f'qemu-io -d {_get_qdev_path(alias)} "{command}"'
        for alias, device_commands in commands.items()
        for command in device_commands
    ]
    if not lines:
        return
    log = hypervisor.get_path(f"/var/log/libvirt/qemu/{domain_name}.log")
    log_offset = log.stat().st_size
    batch = (shlex.join(["qemu-monitor-command", domain_name, "--hmp", line]) for line in lines)
    monitor_output = hypervisor.run_virsh("; ".join(batch))
    assert not monitor_output, f"the monitor of {domain_name} returned: {monitor_output}"

    # QEMU prints the results on its standard output, which virtlogd appends to the domain's log.
    def read_results() -> list[str] | None:
        results = _split_results(log.read_bytes()[log_offset:].decode())
        return results if len(results) == len(lines) else None

    results = wait_until(f"{len(lines)} qemu-io results in {log}", read_results, timeout=30)
    _assert_succeeded([f"{domain_name}: {line}" for line in lines], results)


def run_file_commands(hypervisor: Hypervisor, commands: Mapping[Image, Sequence[str]]) -> None:
    """Runs qemu-io commands on image files, each opened in its expected format."""
    arguments, labels = [], []
    for image, image_commands in commands.items():
        is_written = any(command.startswith("write") for command in image_commands)
        flags = "-t unsafe" if is_written else "-r -U"
        arguments += [
            f"open {flags} -o driver={image.format} {image.path}",
            *image_commands,
            "close",
        ]
        # libvirt reports no inodes, so the provider treats files with equal timestamps as links.
        arguments += ["sleep 10"] * is_written
        labels += [f"{image.path}: {command}" for command in image_commands]
    if arguments:
        command_line = shlex.join(["qemu-io", *(f"--cmd={argument}" for argument in arguments)])
        output = hypervisor.run_command("sh", "-c", f"{command_line} 2>&1 || true")
        assert "can't open" not in output, re.findall(".*can't open.*", output)
        _assert_succeeded(labels, _split_results(output))


def _get_qdev_path(alias: str) -> str:
    return f"/machine/peripheral/{alias}/virtio-backend" if alias.startswith("virtio") else alias


def _split_results(output: str) -> list[str]:
    """The output of each `read` or `write`, which ends with its statistics or with its error."""
    return re.findall(r"(?s).*?(?:ops/sec\)|(?:read|write) failed: [^\n]*)\n", output)


def _assert_succeeded(commands: Sequence[str], results: Sequence[str]) -> None:
    pairs = zip(commands, results, strict=True)
    failures = [(command, result) for command, result in pairs if "failed" in result]
    assert not failures, f"qemu-io commands failed: {failures}"
