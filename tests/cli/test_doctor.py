"""The findings of `doctor` on healthy and broken hypervisors."""

import re
import shlex
import shutil
import socket
import struct
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from lab import Process, run_command, wait_until
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_booting_domain,
    declare_isolated_network,
    declare_stopped_domain,
    define_domain,
    deploy_program,
)
from lab.project import PROJECT_ROOT, require_artifact
from lab.transports import CertificateAuthority


def get_plugin_path():
    return require_artifact("build/bin/pulumi-resource-libvirt", "build")


def run_doctor(*arguments, fails=False, env=None):
    """Returns each finding that is not `ok`, joined with its fix on one line."""
    output = Process(get_plugin_path(), "doctor", *arguments, env=env or {}).wait_for_output(
        fails=fails
    )
    lines = re.sub(r" +", " ", output.replace("\n ", " ")).splitlines()
    return [line for line in lines if not line.startswith("ok")]


def assert_findings(findings, *expected_patterns):
    """Asserts exactly one finding per pattern, ignoring the KVM warning that the lab always has."""
    unmatched = [line for line in findings if not line.startswith(("warning KVM", "Error: found"))]
    for pattern in expected_patterns:
        matching = [line for line in unmatched if re.match(pattern, line)]
        assert len(matching) == 1, (pattern, findings)
        unmatched.remove(matching[0])
    assert unmatched == []


def define_network(hypervisor, name, body, *actions):
    hypervisor.define_object("network", f"<network><name>{name}</name>{body}</network>")
    for action in actions:
        hypervisor.run_virsh(f"net-{action}", name)


def add_pool(hypervisor, name, path):
    hypervisor.run_virsh("pool-define-as", name, "dir", "--target", path)
    hypervisor.run_virsh("pool-autostart", name)
    hypervisor.run_virsh("pool-start", name)


@pytest.fixture
def healthy_host(hypervisor):
    hypervisor.run_virsh("pool-autostart", "default")
    return hypervisor


def test_healthy_host_reports_only_missing_kvm(healthy_host):
    define_network(
        healthy_host, "lan", "<ip address='10.1.0.1' prefix='24'/>", "start", "autostart"
    )
    define_domain(
        healthy_host, "idle", "<interface type='network'><source network='lan'/></interface>"
    )
    output = run_command(get_plugin_path(), "doctor", healthy_host.uri)
    daemon_version = healthy_host.run_command("libvirtd", "--version").split()[-1]
    for expected_text in (
        f"libvirt {daemon_version} on the hypervisor",
        "Secure Boot",
        "`lan` is running",
        "1 guest, 0 running",
    ):
        assert expected_text in output
    (finding,) = run_doctor(env={"LIBVIRT_DEFAULT_URI": healthy_host.uri})
    assert re.match("warning KVM .*virt-host-validate", finding)
    assert (
        run_doctor("--strict", healthy_host.uri, fails=True)[-1]
        == "Error: found 0 problems and 1 warning"
    )


def test_suggested_commands_start_inactive_pools_and_networks(hypervisor):
    hypervisor.run_virsh("pool-destroy", "default")
    define_network(hypervisor, "fell", "", "autostart")
    define_network(hypervisor, "'brief'", "", "start")
    findings = run_doctor(hypervisor.uri, fails=True)
    assert_findings(
        findings,
        "warning pools `default` is stopped",
        "PROBLEM networks `fell` has autostart enabled",
        "warning networks `'brief'` will be stopped after a reboot",
    )
    for command in re.findall(r"`(virsh [^`]+)`", "\n".join(findings)):
        run_command(*shlex.split(command))
    assert_findings(run_doctor(hypervisor.uri))


def test_every_problem_of_broken_host_is_reported(hypervisors):
    host = hypervisors(has_default_pool=False)
    host.stop_daemon()
    host.run_command("mount", "-t", "tmpfs", "none", "/usr/share/qemu/firmware")
    host.run_command("mount", "--bind", "/dev/null", "/usr/bin/swtpm_setup")
    host.run_command("mount", "-t", "tmpfs", "-o", "size=8M,mode=755", "none", "/home")
    host.start_daemon()
    host.run_qemu_unprivileged()
    host.run_command("mkdir", "-p", "/home/ops/vms")
    host.run_command("mkdir", "-m", "700", "/var/lib/libvirt/shut")
    add_pool(host, "small", "/home/ops/vms")
    add_pool(host, "shut", "/var/lib/libvirt/shut")
    wide_subnet_xml = "<ip address='10.1.0.1' netmask='255.255.0.0'/>"
    define_network(host, "wide", wide_subnet_xml, "start", "autostart")
    define_network(host, "narrow", "<ip address='10.1.7.1' prefix='24'/>", "start", "autostart")
    bridge_xml = "<forward mode='bridge'/><bridge name='br9'/>"
    define_network(host, "bridged", bridge_xml, "start", "autostart")
    define_domain(host, "lost", "<interface type='network'><source network='gone'/></interface>")

    before = host.list_objects()
    assert_findings(
        run_doctor(host.uri, fails=True),
        "warning firmware there is no UEFI firmware, .*`ovmf`",
        "warning TPM .*`swtpm`",
        "warning pools there is no pool `default`",
        "PROBLEM pools `small` has only 8.0 MiB",
        r"warning pools `small` is in a home directory.*`setfacl -m u:\d+:x /home/ops`",
        "warning pools the mode of the directory of `shut` denies access to QEMU",
        r"warning networks 10\.1\.\d\.0/\d+ of `\w+` overlaps",
        "PROBLEM networks `bridged` uses the bridge `br9`",
        "PROBLEM guests `lost` cannot start, because its network `gone`",
    )
    assert host.list_objects() == before


def test_missing_qemu_is_reported(healthy_host):
    healthy_host.stop_daemon()
    for emulator in [*Path("/usr/bin").glob("qemu-system-*"), *Path("/usr/bin").glob("kvm")]:
        healthy_host.run_command("mount", "--bind", "/dev/null", emulator)
    # The QEMU capabilities cache is shared with other tests.
    healthy_host.run_command("mount", "-t", "tmpfs", "none", "/var/cache/libvirt/qemu/capabilities")
    healthy_host.start_daemon()
    assert re.match("PROBLEM versions .*Install QEMU", run_doctor(healthy_host.uri, fails=True)[0])


@pytest.mark.slow
def test_exhausted_dhcp_range_and_io_error_pause_are_reported(stack, healthy_host):
    network = declare_isolated_network()
    network["properties"]["dhcp"] = {"ranges": [{"start": "10.17.0.9", "end": "10.17.0.9"}]}
    deploy_program(stack, {"net": network, "web": declare_booting_domain()})
    # The BIOS reads the boot sector after the NBD server has stopped.
    image = f"{DEFAULT_POOL_PATH}/remote"
    healthy_host.run_command("truncate", "--size=1M", image)
    healthy_host.run_command(
        "qemu-nbd", "--fork", "--format=raw", "--socket=/run/nbd", "--pid-file=/run/nbd.pid", image
    )
    disk = """<disk type='network'><driver type='raw' error_policy='stop' rerror_policy='stop'/>
      <source protocol='nbd'><host transport='unix' socket='/run/nbd'/></source>
      <target dev='vda'/></disk>"""
    define_domain(healthy_host, "stuck", disk)
    healthy_host.run_virsh("start", "--paused", "stuck")
    healthy_host.run_command("start-stop-daemon", "--stop", "--retry=60", "--pidfile=/run/nbd.pid")
    healthy_host.run_virsh("resume", "stuck")
    wait_until(
        "the guest to pause", lambda: healthy_host.run_virsh("domstate", "stuck") == "paused"
    )
    assert_findings(
        run_doctor(healthy_host.uri, fails=True),
        "PROBLEM networks `net` has no address left to lease",
        "PROBLEM guests `stuck` is paused, because one of its disks failed",
    )
    stack.assert_clean()


def test_stopped_daemon_and_socket_permission_error_are_reported(healthy_host):
    with (
        tempfile.TemporaryDirectory() as directory,
        socket.socket(socket.AF_UNIX) as restricted_socket,
    ):
        Path(directory).chmod(0o755)
        restricted_socket.bind(f"{directory}/socket")
        Path(directory, "socket").chmod(0o700)
        setpriv_command = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
        command = (
            shutil.copy(get_plugin_path(), directory),
            "doctor",
            f"qemu:///system?socket={directory}/socket",
        )
        assert "usermod -aG libvirt" in Process(*setpriv_command, *command).wait_for_output(
            fails=True
        )
    healthy_host.stop_daemon()
    assert_findings(
        run_doctor(healthy_host.uri, fails=True), "PROBLEM connection .*systemctl enable --now"
    )


GET_LIB_VERSION, DOMAIN_UNDEFINE_FLAGS, UNDEFINE_TPM = 157, 231, 1 << 5


@contextmanager
def start_version_proxy(hypervisor, version):
    """Yields a URI that reports libvirt `version`, and the flags of each undefine call to it."""
    undefine_flags = []

    def relay_packets(source, sink, are_replies):
        with suppress(OSError), source.makefile("rb") as packets:
            while length := packets.read(4):
                packet = length + packets.read(int.from_bytes(length) - 4)
                (procedure,) = struct.unpack_from(">i", packet, 12)
                if are_replies and procedure == GET_LIB_VERSION:
                    packet = packet[:-8] + version.to_bytes(8)
                if not are_replies and procedure == DOMAIN_UNDEFINE_FLAGS:
                    undefine_flags.append(int.from_bytes(packet[-4:]))
                sink.sendall(packet)
            sink.shutdown(socket.SHUT_WR)

    def accept_connections(listener):
        with suppress(OSError):
            while True:
                client, daemon = listener.accept()[0], socket.socket(socket.AF_UNIX)
                daemon.connect(str(hypervisor.get_path("/run/libvirt/libvirt-sock")))
                for relay_arguments in (client, daemon, False), (daemon, client, True):
                    threading.Thread(
                        target=relay_packets, args=relay_arguments, daemon=True
                    ).start()

    path = hypervisor.directory / f"libvirt-{version}"
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept_connections, args=(listener,), daemon=True).start()
        yield f"qemu+unix:///system?socket={path}", undefine_flags
        listener.shutdown(socket.SHUT_RDWR)


def test_old_daemon_is_rejected_or_receives_only_supported_flags(stack, healthy_host):
    with start_version_proxy(healthy_host, 7_006_000) as (uri, _):
        expected_error = "it runs libvirt 7.6.0; upgrade it to 7.7.0 or later"
        assert_findings(run_doctor(uri, fails=True), f"PROBLEM connection .*{expected_error}")
        assert expected_error in deploy_program(
            stack, {"web": declare_stopped_domain(host=uri)}, fails=True
        )
    assert "libvirt 7.7 or later" in (PROJECT_ROOT / "docs/install.md").read_text()

    for version, has_flag in (7_007_000, False), (8_009_000, True):
        with start_version_proxy(healthy_host, version) as (uri, undefine_flags):
            deploy_program(stack, {"web": declare_stopped_domain(host=uri)})
            stack.assert_clean()
            stack.run_destroy()
        assert [bool(call_flags & UNDEFINE_TPM) for call_flags in undefine_flags] == [has_flag]


def test_host_pair_is_checked_for_certificates_and_machine_types(hypervisors, tmp_path):
    new, old = (hypervisors(libvirt_version=version) for version in ("11.3", "9.0"))
    new.run_virsh("pool-autostart", "default")
    CertificateAuthority(tmp_path / "authority").enable_qemu_tls(new, "127.0.0.1")
    define_domain(new, "vm")
    new.run_virsh("start", "vm")
    assert_findings(
        run_doctor(new.uri, "--migrate-to", old.uri, fails=True),
        f"warning migration {re.escape(old.uri)} has no QEMU certificates",
        "PROBLEM migration `vm` cannot migrate live: .* lacks the machine type `pc-q35-10.0`",
    )
