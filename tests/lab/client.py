"""The client machine on which the plugin runs, and its transports to hypervisors."""

import os
import shlex
import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from .hypervisor import Hypervisor
from .libvirt_versions import SYSTEM_VERSION, get_capabilities_cache
from .network_proxy import NetworkProxy
from .process import Process, run_command, wait_until
from .project import LAB_DIRECTORY
from .stack import Stack
from .transports import SSH_PORT, TCP_PORT, enable_listening, generate_ssh_key, start_sshd

HANG_TIMEOUT = 90
"""The timeout in seconds after which a Pulumi command counts as hung."""
_NOBODY_UID = 65534


class Client:
    """Gives a stack's plugin a private home, `/run`, `/etc/ssh` and `/etc/libvirt`, and no DNS.

    The plugin therefore cannot reach the system's libvirt or the real user's `~/.ssh`.
    """

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._exit_stack = ExitStack()
        # The path must be short, because it contains Unix sockets.
        self.directory = Path(
            self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="client-"))
        )
        self.home = self.directory / "run/home"
        self.known_hosts = self.home / ".ssh/known_hosts"
        for name in "run/libvirt", "run/home/.ssh", "etc/ssh", "etc/libvirt":
            (self.directory / name).mkdir(parents=True)
        (self.directory / "run/plugin").touch()
        (self.directory / "etc/nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        users = (f"user{uid}:*:{uid}:{uid}::/run/home:/bin/sh\n" for uid in (0, _NOBODY_UID))
        (self.directory / "etc/passwd").write_text("".join(users))
        self.public_key = generate_ssh_key(self.home / ".ssh/id_ed25519")

        stack.env.pop("SSH_AUTH_SOCK", None)
        (self._launcher,) = Path(stack.env["PULUMI_HOME"]).glob("plugins/*/pulumi-resource-libvirt")
        self._plugin = self._launcher.readlink()
        self._set_plugin_user(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            for pid in self.list_processes():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def list_processes(self) -> dict[int, str]:
        """The name of each running process in this client's mount namespace, by PID."""
        home_stat, names_by_pid = self.home.stat(), {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.path.samestat(home_stat, (process / "root/run/home").stat()):
                    names_by_pid[int(process.name)] = (process / "comm").read_text().strip()
        return names_by_pid

    def drop_privileges(self) -> None:
        # Without the cache, a session daemon probes QEMU's capabilities for several seconds.
        shutil.copytree(
            get_capabilities_cache(SYSTEM_VERSION),
            self.home / ".cache/libvirt/qemu/cache/capabilities",
        )
        run_command("chown", "-R", f"{_NOBODY_UID}:{_NOBODY_UID}", self.home)
        self._set_plugin_user(_NOBODY_UID)

    def link_local_socket(self, hypervisor: Hypervisor, socket: str = "libvirt-sock") -> None:
        """Makes `hypervisor` the client's local daemon, at `/run/libvirt/<socket>`."""
        socket_path = self.directory / "run/libvirt" / socket
        socket_path.unlink(missing_ok=True)
        socket_path.symlink_to(hypervisor.get_path("/run/libvirt/libvirt-sock"))

    def start_proxy(self, hypervisor: Hypervisor, port: int) -> NetworkProxy:
        return self._exit_stack.enter_context(NetworkProxy(hypervisor, port))

    def set_up_tcp(self, hypervisor: Hypervisor, auth: str = "none") -> tuple[str, NetworkProxy]:
        """Enables plain TCP on `hypervisor`, and returns its URI and the proxy in front of it."""
        enable_listening(hypervisor, listen_tcp=1, listen_tls=0, auth_tcp=auth)
        proxy = self.start_proxy(hypervisor, TCP_PORT)
        return f"qemu+tcp://127.0.0.1:{proxy.port}/system", proxy

    def set_up_ssh(self, hypervisor: Hypervisor, alias: str, **settings: str | int) -> NetworkProxy:
        """Starts an sshd with `settings`, and adds it to the client's SSH config as `alias`."""
        host_key = start_sshd(hypervisor, self.public_key, **settings)
        proxy = self.start_proxy(hypervisor, SSH_PORT)
        self.add_known_host(f"[127.0.0.1]:{proxy.port}", host_key)
        self.add_known_host(f"[127.0.0.1]:{SSH_PORT}", host_key)
        self.configure_ssh(alias, HostName="127.0.0.1", Port=proxy.port, User="ops")
        return proxy

    def add_known_host(self, name: str, public_key: str) -> None:
        with self.known_hosts.open("a") as file:
            file.write(f"{name} {public_key}\n")

    def configure_ssh(self, alias: str, **options: str | int) -> None:
        with (self.home / ".ssh/config").open("a") as file:
            file.write(f"Host {alias}\n")
            file.writelines(f"  {name} {value}\n" for name, value in options.items())

    def encrypt_key(self, *, use_agent: bool) -> None:
        """Sets a passphrase on the SSH key. With `use_agent`, a new ssh-agent holds the key."""
        key = self.home / ".ssh/id_ed25519"
        if use_agent:
            socket = self.directory / "agent"
            self._exit_stack.enter_context(Process("ssh-agent", "-D", "-a", socket))
            wait_until("the ssh-agent socket", socket.exists)
            self.stack.env["SSH_AUTH_SOCK"] = str(socket)
            Process("ssh-add", key, env=self.stack.env).wait_for_output()
        run_command("ssh-keygen", "-q", "-p", "-P", "", "-N", "passphrase", "-f", key)

    def _set_plugin_user(self, uid: int) -> None:
        command = (
            "unshare",
            "--mount",
            LAB_DIRECTORY / "host/client",
            self.directory,
            self._plugin,
            uid,
        )
        self._launcher.unlink()
        self._launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        self._launcher.chmod(0o755)
