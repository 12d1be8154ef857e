"""The stock hypervisor: Debian 13 with systemd, AppArmor and an unprivileged QEMU, under emulation.

`python -m stock.vm` boots it once and saves its state. Each test resumes a copy of that state.
"""

import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from lab import CommandError, Hypervisor, Process, run_command, wait_until
from lab.process import Argument
from lab.project import BUILD_DIRECTORY, require_artifact

BOOT_TIMEOUT = 900
COMMAND_TIMEOUT = 3600
DATA_DEVICE = "/dev/vdb"
"""A blank disk of 4 GiB."""

_IMAGE_DIRECTORY = BUILD_DIRECTORY / "stock"
_KERNEL_ARGUMENTS = (
    f"console=ttyS0 quiet net.ifnames=0 systemd.default_timeout_start_sec={BOOT_TIMEOUT} "
    # These make emulation faster.
    "mitigations=off norandmaps init_on_alloc=0 no_timer_check tsc=reliable cryptomgr.notests"
)
# QEMU exits with the process that started it, however that ends.
_DIE_WITH_PARENT = ("setpriv", "--pdeathsig=KILL")


class StockHypervisor(Hypervisor):
    """`uri` logs in over SSH as `ops`, of the group `libvirt`. Commands run as root.

    The VM reaches no network, and `get_path` does not apply to it.
    """

    def __init__(self, *, resume: bool = True) -> None:
        backing_file = require_artifact(
            f"build/stock/{'booted.qcow2' if resume else 'root.ext4'}", "stock"
        )
        self._cleanup = ExitStack()
        self.directory = Path(tempfile.mkdtemp(prefix="libvirt-stock-"))
        self._cleanup.callback(shutil.rmtree, self.directory)
        self._ssh = self.directory / "ssh"
        self.uri = f"qemu+ssh://ops@stock/system?command={self._ssh}"
        try:
            self._start_qemu(backing_file, resume)
            self._open_ssh_sessions()
            if resume:
                # On a busy machine, its activation by the first login would exceed D-Bus's 25 s.
                self.run_command("systemctl", "start", "polkit")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()

    def run_command(self, *command: Argument, fails: bool = False) -> str:
        remote_command = shlex.join(map(str, command))
        return Process(self._ssh, "root@stock", remote_command).wait_for_output(fails=fails)

    def run_script(self, script: str) -> str:
        """Runs several commands in one SSH session."""
        return self.run_command("sh", "-euc", script)

    def run_virsh(self, *args: Argument, fails: bool = False) -> str:
        uri = f"qemu+unix:///system?socket={self.directory}/libvirt-sock"
        return (
            Process("virsh", "--quiet", "--connect", uri, *args)
            .wait_for_output(fails=fails)
            .strip()
        )

    def forward_port(self, port: int) -> None:
        """Makes `port` of this machine's loopback reachable on the VM's loopback."""
        run_command(self._ssh, "-Oforward", f"-R127.0.0.1:{port}:127.0.0.1:{port}", "root@stock")

    def forward_port_to(self, other: "StockHypervisor", port: int) -> None:
        """Makes `port` of the loopback of `other` reachable on this VM's loopback."""
        relay = other.directory / f"port-{port}"
        run_command(other._ssh, "-Oforward", f"-L{relay}:127.0.0.1:{port}", "root@stock")
        run_command(self._ssh, "-Oforward", f"-R127.0.0.1:{port}:{relay}", "root@stock")

    def reboot(self) -> None:
        self.run_command("systemd-run", "--on-active=1", "--timer-property=AccuracySec=1", "reboot")
        for master in self._ssh_masters:
            master.wait(BOOT_TIMEOUT)
        self._open_ssh_sessions()
        self.wait_until_booted()

    def wait_until_booted(self) -> None:
        """Fails if a unit has failed."""
        script = "systemctl is-system-running --wait || { systemctl --failed; exit 1; }"
        Process(self._ssh, "root@stock", script).wait_for_output(timeout=BOOT_TIMEOUT)

    def save_state(self) -> None:
        """Stops the VM, and stores its disk and memory for later instances to resume."""
        state_file = shlex.quote(str(self.directory / "memory"))
        commands = f'migrate_set_parameter max-bandwidth 8G\nmigrate "exec:cat >{state_file}"'
        self._qemu.communicate(f"{commands}\nquit\n".encode(), timeout=BOOT_TIMEOUT)
        shutil.move(self.directory / "root.qcow2", _IMAGE_DIRECTORY / "booted.qcow2")
        shutil.move(self.directory / "memory", _IMAGE_DIRECTORY / "memory")

    def _start_qemu(self, backing_file: Path, resume: bool) -> None:
        backing = ("-b", backing_file, "-F", "qcow2" if resume else "raw")
        run_command("qemu-img", "create", "-fqcow2", *backing, self.directory / "root.qcow2")
        run_command("qemu-img", "create", "-fqcow2", self.directory / "data.qcow2", "4G")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self._write_ssh_wrapper(port)
        drive = "if=virtio,format=qcow2,cache=unsafe,discard=unmap,file="
        memory_file = shlex.quote(str(_IMAGE_DIRECTORY / "memory"))
        self._qemu = self._start_process(
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-machine", "q35"),
            # With SVM the VM would offer KVM, which does not work under emulation.
            *("-accel", "tcg", "-cpu", "qemu64,svm=off", "-m", "4096"),
            *("-kernel", _IMAGE_DIRECTORY / "vmlinuz", "-initrd", _IMAGE_DIRECTORY / "initrd"),
            *("-append", _KERNEL_ARGUMENTS, "-serial", "file:console.log", "-monitor", "stdio"),
            *("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
            *("-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci"),
            *("-drive", f"{drive}root.qcow2", "-drive", f"{drive}data.qcow2"),
            *(("-incoming", f"exec:cat {memory_file}") if resume else ()),
        )

    def _start_process(self, *command: Argument) -> subprocess.Popen[bytes]:
        with (self.directory / "processes.log").open("a") as log_file:
            process = subprocess.Popen(
                (*_DIE_WITH_PARENT, *command),
                cwd=self.directory,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=log_file,
            )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def _write_ssh_wrapper(self, port: int) -> None:
        options = {
            "HostName": "127.0.0.1",
            "Port": port,
            "HostKeyAlias": "stock",
            "UserKnownHostsFile": _IMAGE_DIRECTORY / "known_hosts",
            "IdentityFile": _IMAGE_DIRECTORY / "key",
            "IdentitiesOnly": "yes",
            "BatchMode": "yes",
            "ConnectTimeout": 20,
            "ControlPath": self.directory / "%r.master",
            "StreamLocalBindUnlink": "yes",
        }
        config_file = self.directory / "ssh_config"
        config_file.write_text("".join(f'{name} "{value}"\n' for name, value in options.items()))
        self._ssh.write_text(f'#!/bin/sh\nexec ssh -F {shlex.quote(str(config_file))} "$@"\n')
        self._ssh.chmod(0o755)

    def _open_ssh_sessions(self) -> None:
        forward = f"-L{self.directory}/libvirt-sock:/run/libvirt/libvirt-sock"
        self._ssh_masters = [self._start_ssh_master("root", forward), self._start_ssh_master("ops")]

    def _start_ssh_master(self, user: str, *options: str) -> subprocess.Popen[bytes]:
        """Retries until sshd accepts the connection that all later sessions of `user` share."""

        def try_login() -> subprocess.Popen[bytes] | None:
            if self._qemu.poll() is not None:
                raise CommandError(
                    ["qemu"], "exited", (self.directory / "processes.log").read_text()
                )
            master = self._start_process(self._ssh, "-MN", *options, f"{user}@stock")
            control_socket = self.directory / f"{user}.master"
            wait_until("a login", lambda: control_socket.exists() or master.poll(), BOOT_TIMEOUT)
            return master if master.poll() is None else None

        try:
            return wait_until("sshd in the stock hypervisor", try_login, BOOT_TIMEOUT)
        except TimeoutError as error:
            error.add_note((self.directory / "console.log").read_text(errors="replace"))
            raise


def save_booted_state() -> None:
    print("Booting the stock hypervisor to save its state, which takes about two minutes")
    with StockHypervisor(resume=False) as hypervisor:
        hypervisor.wait_until_booted()
        # This fills libvirt's cache of QEMU's capabilities.
        hypervisor.run_virsh("domcapabilities")
        hypervisor.save_state()


if __name__ == "__main__":
    save_booted_state()
