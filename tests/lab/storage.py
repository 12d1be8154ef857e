"""Block devices and storage servers of one hypervisor, which are removed with it."""

import errno
import fcntl
import os
import stat
import string
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .hypervisor import Hypervisor
from .process import wait_until
from .programs import MIB

LOOPBACK = "127.0.0.1"
ISCSI_PORT = 3260
NBD_PORT = 10809
_MAX_PARTITIONS = 32

# From <linux/loop.h>.
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_AUTOCLEAR, _PARTSCAN = 4, 8
_LOOP_CONFIG = struct.Struct("=I56xI240x")


def create_loop_device(hypervisor: Hypervisor, size: int = 128 * MIB) -> str:
    """Creates an empty block device, `/dev/laba` first. The system's devices are not visible."""
    # libvirt 9 cannot delete the partitions of a device whose name ends in a digit.
    names = (f"/dev/lab{letter}" for letter in string.ascii_lowercase)
    name = next(name for name in names if not hypervisor.get_path(name).exists())
    with tempfile.TemporaryFile(dir=hypervisor.directory) as backing:
        backing.truncate(size)
        device = _attach_loop_device(backing.fileno())
    try:
        # The kernel frees the device at its last close, so a process in the hypervisor's PID
        # namespace keeps it open.
        holder_command = (
            "nsenter",
            f"--target={hypervisor.pid}",
            "--pid",
            "setsid",
            "-f",
            "sleep",
            "inf",
        )
        devnull = subprocess.DEVNULL
        subprocess.run(holder_command, stdin=device, stdout=devnull, stderr=devnull, check=True)
        _create_device_node(hypervisor, name, os.fstat(device).st_rdev)
    finally:
        os.close(device)
    return name


def create_disk_pool(hypervisor: Hypervisor, name: str = "block", size: int = 128 * MIB) -> str:
    """Starts a pool of type `disk` on a new loop device, and returns the device's path.

    Its volumes are partitions: those of `/dev/laba` must be named `laba1`, `laba2` and so on.
    """
    device = create_loop_device(hypervisor, size)
    source = ("--source-dev", device, "--source-format", "gpt")
    hypervisor.run_virsh("pool-define-as", name, "disk", *source, "--target", "/dev")
    hypervisor.run_virsh("pool-start", name, "--build")
    return device


def serve_iscsi(
    hypervisor: Hypervisor,
    target: str,
    *files: str,
    chap: Mapping[str, str] | None = None,
    address: str = LOOPBACK,
) -> None:
    """Exports the hypervisor's `files` as LUNs 1, 2, … of `target` at `address`.

    `chap` maps the only authorized users to their passwords.
    """

    def run_tgtadm(mode: str, operation: str, *args: str) -> str:
        return hypervisor.run_command(
            "tgtadm", "--lld=iscsi", f"--mode={mode}", f"--op={operation}", *args
        )

    socket = hypervisor.get_path("/run/tgtd/socket.0")
    if not socket.exists():
        _start_daemon(
            hypervisor, "tgtd", "--foreground", "--iscsi", f"portal={address}:{ISCSI_PORT}"
        )
        wait_until("tgtd", socket.exists)
    targets = [line for line in run_tgtadm("target", "show").splitlines() if line[:7] == "Target "]
    target_id_flag = f"--tid={len(targets) + 1}"
    run_tgtadm("target", "new", target_id_flag, f"--targetname={target}")
    for lun, file in enumerate(files, 1):
        run_tgtadm("logicalunit", "new", target_id_flag, f"--lun={lun}", f"--backing-store={file}")
    for user, password in (chap or {}).items():
        run_tgtadm("account", "new", f"--user={user}", f"--password={password}")
        run_tgtadm("account", "bind", target_id_flag, f"--user={user}")
    run_tgtadm("target", "bind", target_id_flag, "--initiator-address=ALL")


def serve_nbd(hypervisor: Hypervisor, export: str, file: str) -> None:
    """Exports the hypervisor's `file` over NBD on its loopback."""
    options = (
        f"--bind={LOOPBACK}",
        f"--port={NBD_PORT}",
        f"--export-name={export}",
        "--format=raw",
    )
    _start_daemon(hypervisor, "qemu-nbd", "--persistent", *options, file)
    wait_until("qemu-nbd", lambda: hypervisor.run_command("ss", "-Hltn", f"sport = {NBD_PORT}"))


def _create_device_node(hypervisor: Hypervisor, name: str, number: int) -> None:
    """Creates the node `name` for a loop device, and an entry of that name in /sys/block.

    Without the entry, parted would remove and add all partitions at each change, and their device
    numbers could be reused by the partitions of another hypervisor.
    """
    os.mknod(hypervisor.get_path(name), stat.S_IFBLK | 0o600, number)
    sysfs_path = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    entry = hypervisor.get_path("/sys/block") / Path(name).name
    entry.mkdir()
    (entry / "ext_range").symlink_to(sysfs_path / "ext_range")
    for partition in range(1, _MAX_PARTITIONS + 1):
        (entry / f"{entry.name}{partition}").symlink_to(
            sysfs_path / f"{sysfs_path.name}p{partition}"
        )


def _start_daemon(hypervisor: Hypervisor, *command: str) -> None:
    hypervisor.run_command("sh", "-c", 'setsid -f "$@" >/dev/null 2>&1', "sh", *command)


def _attach_loop_device(backing: int) -> int:
    """Attaches the descriptor `backing` to a free loop device, and returns its descriptor."""
    with Path("/dev/loop-control").open("rb") as control:
        while True:
            number = fcntl.ioctl(control, _LOOP_CTL_GET_FREE)
            device = os.open(f"/dev/loop{number}", os.O_RDWR)
            try:
                config = _LOOP_CONFIG.pack(backing, _AUTOCLEAR | _PARTSCAN)
                fcntl.ioctl(device, _LOOP_CONFIGURE, config)
            except OSError as error:
                os.close(device)
                # EBUSY means that another process took the device first.
                if error.errno != errno.EBUSY:
                    raise
            else:
                return device
