"""An isolated libvirt host in its own namespaces, set up by the scripts in `host/`."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Literal, Self
from xml.etree import ElementTree

from .guest import REPORT_PORT, Guest, GuestReport
from .libvirt_versions import SELECTED_VERSION, find_root_directory, get_capabilities_cache
from .process import Argument, CommandError, Process, wait_until
from .project import LAB_DIRECTORY, MissingDependencyError

Kind = Literal["domain", "network", "pool", "volume"]

# The caller's environment, such as a default URI or a locale, is not inherited.
_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C.UTF-8"}
# Each poll starts a process, which competes with the booting guest for CPU time.
_BOOT_POLL_INTERVAL = 0.5
_VIRSH_PREFIXES = {"domain": "", "network": "net-", "pool": "pool-", "volume": "vol-"}


class Hypervisor:
    """libvirtd and QEMU, isolated from the system's own and with no external network.

    Its processes and files are removed by `close()`, or when this process exits for any reason.
    With `is_tuned`, guests start and LUKS keys are derived with less CPU time: see `host/init`.
    """

    def __init__(
        self,
        *,
        has_default_pool: bool = True,
        libvirt_version: str = SELECTED_VERSION,
        is_tuned: bool = False,
    ) -> None:
        if os.geteuid() != 0:
            raise MissingDependencyError("the lab needs root to create namespaces: run `make test`")
        if not shutil.which("libvirtd", path=_ENV["PATH"]):
            raise MissingDependencyError("libvirtd is missing: run `make lab`")
        guest_directory = Guest().image.parent
        self.libvirt_version = libvirt_version
        self._locale = _ENV["LC_ALL"]
        root_directory = find_root_directory(libvirt_version) or ""
        capabilities_cache = get_capabilities_cache(libvirt_version)
        self.directory = Path(tempfile.mkdtemp(prefix="libvirt-lab-"))
        command: list[Argument] = [LAB_DIRECTORY / "host/start", self.directory]
        command += [capabilities_cache, guest_directory, root_directory]
        self._supervisor = subprocess.Popen(
            command,
            env=_ENV | ({"LAB_TUNED": "1"} if is_tuned else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A signal to this process group must not kill the supervisor before its cleanup.
            start_new_session=True,
        )
        assert self._supervisor.stdout
        first_line = self._supervisor.stdout.readline()
        if not first_line.strip().isdigit():
            remaining_output, _ = self._supervisor.communicate(timeout=60)
            raise CommandError(command, "did not start a hypervisor", first_line + remaining_output)
        self.pid = int(first_line)
        self.uri = f"qemu+unix:///system?socket={self.get_path('/run/libvirt/libvirt-sock')}"
        if has_default_pool:
            self.run_virsh(
                "pool-define-as default dir --target /var/lib/libvirt/images; pool-start default"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._supervisor.returncode is None:
            self._supervisor.communicate(timeout=60)

    def get_path(self, path: str) -> Path:
        """Translates the hypervisor's `path` to one for this process. Do not `resolve()` it."""
        return Path(f"/proc/{self.pid}/root") / path.lstrip("/")

    def run_command(self, *command: Argument, fails: bool = False) -> str:
        """Runs a command in the hypervisor's namespaces and returns its output."""
        nsenter = ("nsenter", f"--target={self.pid}", "--mount", "--net", "--pid", "--uts", "--ipc")
        return Process(*nsenter, *command, env=_ENV).wait_for_output(fails=fails)

    def stop_daemon(self) -> None:
        """Stops libvirtd. Guests keep running."""
        self.run_command("start-stop-daemon", "--stop", "--retry=60", "--pidfile=/run/libvirtd.pid")

    def start_daemon(self, *options: str, **settings: str | int) -> None:
        """Starts libvirtd with `options`, and with `settings` appended to `libvirtd.conf`."""
        with self.get_path("/etc/libvirt/libvirtd.conf").open("a") as file:
            file.writelines(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        path = f"PATH={LAB_DIRECTORY / 'host/bin'}:{_ENV['PATH']}"
        variables = (path, "SASL_CONF_PATH=/run/sasl", f"LC_ALL={self._locale}")
        self.run_command("env", *variables, "libvirtd", "--daemon", *options)

    def set_locale(self, locale: str) -> None:
        """Restarts libvirtd with `locale`, which selects the language of its error messages."""
        self._locale = locale
        self.stop_daemon()
        self.start_daemon()

    def disable_dhcp_ping(self) -> None:
        """Disables dnsmasq's 3 s ping before each lease, for networks that start later."""
        self.get_path("/run/no-dhcp-ping").touch()

    def remove_drivers(self, drivers: list[str]) -> None:
        """Restarts libvirtd without `drivers`, such as `interface`."""
        self.stop_daemon()
        [directory] = Path("/usr/lib").glob("*/libvirt/connection-driver")
        self.run_command("cp", "--archive", directory, "/run/drivers")
        for driver in drivers:
            self.get_path(f"/run/drivers/libvirt_driver_{driver}.so").unlink()
        self.run_command("mount", "--bind", "/run/drivers", directory)
        self.start_daemon()

    def run_qemu_unprivileged(self) -> None:
        """Runs QEMU as `libvirt-qemu` with `dynamic_ownership`, as on a production host."""
        self.stop_daemon()
        file = self.get_path("/etc/libvirt/qemu.conf")
        file.write_text(file.read_text().replace('"root"', '"libvirt-qemu"').replace("= 0", "= 1"))
        self.start_daemon()

    def run_virsh(self, *args: Argument, fails: bool = False) -> str:
        """Runs virsh as a client, with the client's files, and returns its stripped output."""
        virsh = Process("virsh", "--quiet", "--connect", self.uri, *args, env=_ENV)
        return virsh.wait_for_output(fails=fails).strip()

    def define_object(self, kind: Literal["domain", "network", "pool"], xml: str) -> None:
        """Defines an object from `xml`, outside Pulumi."""
        with tempfile.NamedTemporaryFile("w", dir=self.directory) as file:
            file.write(xml)
            file.flush()
            self.run_virsh(f"{_VIRSH_PREFIXES[kind]}define", file.name)

    def get_xml(self, kind: Kind, name: str, inactive: bool = True) -> ElementTree.Element:
        """An object's persistent or live XML. For a volume, `name` is its key or `pool/name`."""
        if kind == "volume":
            pool, _, volume = name.partition("/")
            args = [volume, "--pool", pool] if pool and volume else [name]
        else:
            args = [name, "--inactive"] if inactive else [name]
        return ElementTree.fromstring(self.run_virsh(f"{_VIRSH_PREFIXES[kind]}dumpxml", *args))

    def list_objects(self) -> dict[Kind, list[str]]:
        """The names of all objects by kind, without empty kinds. Volumes are `pool/name`."""
        names_by_kind: dict[Kind, list[str]] = {
            "domain": self._list_names("list", "--all"),
            "network": self._list_names("net-list", "--all"),
            "pool": self._list_names("pool-list", "--all"),
            "volume": [
                f"{p}/{name}"
                for p in self._list_names("pool-list")
                for name in self._list_volumes(p)
            ],
        }
        return {kind: sorted(names) for kind, names in names_by_kind.items() if names}

    def get_guest_report(self, ip: str, timeout: float = 90) -> GuestReport:
        """Polls the guest at `ip` until it returns its report."""
        netcat = ("nc", "-d", "-n", "-v", "-w", "20", ip, str(REPORT_PORT))
        last_error: CommandError | None = None

        def fetch_report() -> str | None:
            nonlocal last_error
            try:
                return self.run_command(*netcat)
            except CommandError as error:
                last_error = error
                return None

        try:
            report: GuestReport = json.loads(
                wait_until(f"the report from {ip}", fetch_report, timeout, _BOOT_POLL_INTERVAL)
            )
        except TimeoutError as error:
            raise error from last_error
        return report

    def wait_for_address(self, domain: str) -> str:
        """Waits for a DHCP lease of `domain`, and returns its first IPv4 address."""

        def find_leased_address() -> str | None:
            rows = (row.split() for row in self.run_virsh("domifaddr", domain).splitlines())
            return next((row[-1].partition("/")[0] for row in rows if "ipv4" in row), None)

        return wait_until(
            f"a lease for {domain}", find_leased_address, interval=_BOOT_POLL_INTERVAL
        )

    def _list_names(self, *command: str) -> list[str]:
        return [name.strip() for name in self.run_virsh(*command, "--name").splitlines()]

    def _list_volumes(self, pool: str) -> list[str]:
        # The refresh finds files that were created outside libvirt.
        self.run_virsh("pool-refresh", pool)
        rows = self.run_virsh("vol-list", pool).splitlines()
        return [row.partition(" /")[0].strip() for row in rows]
