"""The pools of the stock hypervisor, and the volumes that tests create in each."""

import base64
import gzip
import hashlib
from typing import Any

from lab import HttpServer, Stack, run_command
from lab.programs import MIB, declare_resource, get_resource_states
from lab.stack import Json
from lab.volumes import declare_volume, generate_random_bytes

from .vm import DATA_DEVICE, StockHypervisor

CUSTOM_PATH = "/data/vms"
"""AppArmor's profile for virt-aa-helper does not cover this directory."""
QEMU_USER = "libvirt-qemu"
IMAGE = generate_random_bytes(MIB // 2) + bytes(MIB) + generate_random_bytes(MIB // 2, seed=1)
USER_DATA = "#cloud-config\nhostname: web\n"


def declare_custom_pool() -> Json:
    return declare_resource("Pool", name="custom", path=CUSTOM_PATH)


def declare_logical_pool() -> Json:
    source = {"devices": [DATA_DEVICE]}
    return declare_resource("Pool", name="vg", type="logical", source=source, initialize=True)


def declare_nfs_pool(name: str) -> Json:
    """A pool for the directory that `export_directory` has exported as `name`."""
    source = {"hosts": [{"name": "127.0.0.1"}], "dir": f"/exports/{name}", "format": "nfs"}
    return declare_resource("Pool", name=name, type="netfs", path=f"/data/{name}", source=source)


def export_directory(
    hypervisor: StockHypervisor, name: str, options: str, owner: str = QEMU_USER
) -> None:
    hypervisor.run_script(f"""
        install -d -m 755 -o {owner} /exports/{name}
        echo "/exports/{name} 127.0.0.1(rw,async,no_subtree_check,{options})" >>/etc/exports
        systemctl --quiet enable --now nfs-server
        exportfs -ra
    """)


def write_images(stack: Stack) -> None:
    """Writes `IMAGE` to the project's files `image.raw` and `image.qcow2`."""
    (stack.project / "image.raw").write_bytes(IMAGE)
    run_command(
        "qemu-img", "convert", "-fraw", "-Oqcow2", "image.raw", "image.qcow2", cwd=stack.project
    )


def declare_filled_volumes(stack: Stack, server: HttpServer, pool: str) -> dict[str, Json]:
    """A Volume of 8 MiB in the Pool resource `pool` for each source except an overlay."""
    write_images(stack)
    qcow2_image = (stack.project / "image.qcow2").read_bytes()
    cases: dict[str, dict[str, Any]] = {
        "empty": {},
        "raw": {"source": "image.raw"},
        "qcow2": {"source": "image.qcow2"},
        "downloaded": {
            "source": server.add_ranged_file("image.qcow2", qcow2_image),
            "download": "host",
            "checksum": hashlib.sha256(qcow2_image).hexdigest(),
        },
        "clone": {"cloneFrom": "${qcow2.id}"},
    }
    common: dict[str, Any] = {"pool": f"${{{pool}.name}}", "size": "8MiB"}
    return {name: declare_volume(name, **common, **inputs) for name, inputs in cases.items()}


def read_disk(hypervisor: StockHypervisor, path: str, image_format: str = "raw") -> bytes:
    """The bytes that a guest would see."""
    if image_format != "raw":
        hypervisor.run_command("qemu-img", "convert", "-U", "-f", image_format, path, "/tmp/disk")
        path = "/tmp/disk"
    return gzip.decompress(base64.b64decode(hypervisor.run_script(f"gzip -1 <{path} | base64")))


def assert_contents(stack: Stack, hypervisor: StockHypervisor, names: list[str]) -> None:
    """Each of these Volumes holds `IMAGE` and then zeros, or only zeros if its name is `empty`."""
    resources, mismatches = get_resource_states(stack), []
    for name in names:
        outputs = resources[name]["outputs"]
        # Root can read an NFS volume only on the server's side.
        path = outputs["path"].replace("/data/nfs", "/exports/nfs")
        expected = (b"" if name == "empty" else IMAGE).ljust(outputs["capacityBytes"], b"\0")
        if read_disk(hypervisor, path, outputs["format"]) != expected:
            mismatches.append(name)
    assert mismatches == []


def assert_confined(hypervisor: StockHypervisor, domain: str) -> None:
    """The domain runs, as an unprivileged user and under an enforcing AppArmor profile."""
    output = hypervisor.run_script(f"""
        process=/proc/$(cat /run/libvirt/qemu/{domain}.pid)
        stat --format=%U $process; cat $process/attr/current
    """)
    assert output.split() == [
        QEMU_USER,
        f"libvirt-{hypervisor.run_virsh('domuuid', domain)}",
        "(enforce)",
    ]


def run_qemu_io(hypervisor: StockHypervisor, domain: str, disk_index: int, command: str) -> None:
    """Runs `command` on a virtio disk of the running QEMU, which prints the result to its log."""
    device = f"/machine/peripheral/virtio-disk{disk_index}/virtio-backend"
    hypervisor.run_virsh(
        "qemu-monitor-command", domain, "--hmp", f'qemu-io -d {device} "{command}"'
    )


def read_first_byte(hypervisor: StockHypervisor, domain: str, disk_index: int = 0) -> bytes:
    run_qemu_io(hypervisor, domain, disk_index, "read -v 0 1")
    log = hypervisor.run_command("tail", "-n3", f"/var/log/libvirt/qemu/{domain}.log")
    return bytes.fromhex(log.partition("00000000:")[2].split()[0])
