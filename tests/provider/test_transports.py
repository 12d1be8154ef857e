"""Every transport to a hypervisor and its failure modes, against real servers."""

import os
import select
import shlex
import shutil
import signal
import socket

import pytest

from lab import Process, wait_until
from lab.client import HANG_TIMEOUT
from lab.programs import MIB, declare_resource, deploy_program
from lab.stack import find_pulumi_cli
from lab.transports import SSH_PORT, TLS_PORT, CertificateAuthority, add_sasl_user, generate_ssh_key


def write_hostname_program(stack, *hosts):
    """Writes a program that exports the hostname of each of `hosts`. None is the default host."""
    calls = [
        {"function": "libvirt:getHost", "arguments": {"host": host} if host else {}}
        for host in hosts
    ]
    names = [{"fn::invoke": call | {"return": "hostname"}} for call in calls]
    stack.write_program({}, outputs={"names": names})


def query_hostnames(stack, *hosts):
    write_hostname_program(stack, *hosts)
    stack.run_up()
    return stack.get_outputs()["names"]


def get_connection_error(stack, host):
    write_hostname_program(stack, host)
    return stack.start_up().wait_for_output(fails=True, timeout=HANG_TIMEOUT)


def get_hostname(hypervisor):
    return hypervisor.run_virsh("hostname")


def assert_volume_uploads(stack, hypervisor, uri, tmp_path):
    image = tmp_path / "image.raw"
    image.write_bytes(os.urandom(2 * MIB))
    deploy_program(
        stack, {"disk": declare_resource("Volume", host=uri, name="disk", source=str(image))}
    )
    assert hypervisor.get_path("/var/lib/libvirt/images/disk").read_bytes() == image.read_bytes()
    stack.assert_clean()


def assert_no_processes_remain(client):
    wait_until("the plugin's processes to exit", lambda: not client.list_processes(), timeout=20)


def test_missing_host_error_names_both_settings_and_skips_local_hypervisor(client, hypervisor):
    client.link_local_socket(hypervisor)
    before = hypervisor.list_objects()
    for output in (
        get_connection_error(client.stack, None),
        deploy_program(client.stack, {"disk": declare_resource("Volume", size="1MiB")}, fails=True),
    ):
        assert "set `host` here, or the provider's `uri`" in output
    assert hypervisor.list_objects() == before


def test_host_overrides_uri_and_uri_overrides_environment_variable(client, hypervisors):
    stack, (first_host, second_host) = client.stack, (hypervisors(), hypervisors())
    (client.directory / "etc/libvirt/libvirt.conf").write_text(
        f'uri_aliases = ["a={first_host.uri}"]\n'
    )
    for value in first_host.uri, "a":
        stack.env["LIBVIRT_DEFAULT_URI"] = value
        assert query_hostnames(stack, None, second_host.uri) == [
            get_hostname(first_host),
            get_hostname(second_host),
        ]
    stack.set_config("libvirt:uri", second_host.uri)
    assert query_hostnames(stack, None, first_host.uri) == [
        get_hostname(second_host),
        get_hostname(first_host),
    ]


@pytest.mark.parametrize("name", ["libvirt-sock", "virtqemud-sock"])
def test_default_socket_is_detected_and_explicit_socket_overrides_it(name, client, hypervisors):
    local_host, other_host = hypervisors(), hypervisors()
    client.link_local_socket(local_host, name)
    assert query_hostnames(client.stack, "qemu:///system", other_host.uri) == [
        get_hostname(local_host),
        get_hostname(other_host),
    ]


def test_session_uri_starts_and_uses_user_daemon(client):
    client.drop_privileges()
    client.stack.set_config("libvirt:uri", "qemu:///session")
    resources = {
        "pool": declare_resource("Pool", name="mine", path="/run/home/images"),
        "disk": declare_resource("Volume", name="disk", pool="${pool.name}", size="1MiB"),
    }
    deploy_program(client.stack, resources)
    assert (client.home / ".config/libvirt/storage/mine.xml").exists()
    assert (client.home / "images/disk").owner() == "nobody"
    client.stack.assert_clean()


def test_unreachable_host_never_falls_back_to_local_hypervisor(client, hypervisor):
    proxy = client.set_up_ssh(hypervisor, "kvm")
    proxy.close()
    pki_directory = CertificateAuthority(client.directory / "pki").directory
    hosts = [
        "kvm",
        f"qemu+tcp://127.0.0.1:{proxy.port}/system",
        f"qemu://127.0.0.1:{proxy.port}/system?pkipath={pki_directory}",
        "qemu+unix:///system?socket=/run/missing",
    ]
    client.stack.env["LIBVIRT_DEFAULT_URI"] = "qemu:///system"
    with socket.create_server(
        str(client.directory / "run/libvirt/libvirt-sock"), family=socket.AF_UNIX
    ) as local_socket:
        volumes = {
            f"v{i}": declare_resource("Volume", host=h, size="1MiB") for i, h in enumerate(hosts)
        }
        output = deploy_program(client.stack, volumes, "--continue-on-error", fails=True)
        for host in ["qemu+ssh://kvm/system", *hosts[1:]]:
            assert f"could not connect to {host}: " in output
        assert "has no host name" in get_connection_error(client.stack, "qemu+ssh:///system")
        assert select.select([local_socket], [], [], 0)[0] == []


def test_uri_password_is_redacted(client, hypervisor):
    proxy = client.set_up_ssh(hypervisor, "kvm")
    proxy.close()
    client.stack.env["LIBVIRT_DEFAULT_URI"] = "ops:hunter2@kvm"
    output = deploy_program(
        client.stack, {"disk": declare_resource("Volume", size="1MiB")}, fails=True
    )
    assert "could not connect to qemu+ssh://ops@kvm/system: " in output
    assert "hunter2" not in output


def test_ssh_supports_aliases_ports_and_jump_hosts(client, hypervisor, tmp_path):
    proxy = client.set_up_ssh(hypervisor, "kvm")
    client.configure_ssh("inner", HostName="127.0.0.1", Port=SSH_PORT, User="ops", ProxyJump="kvm")
    client.configure_ssh("portless", HostName="127.0.0.1", User="ops")
    hosts = [
        "kvm",
        "inner",
        f"ops@127.0.0.1:{proxy.port}",
        f"qemu+ssh://portless:{proxy.port}/system",
        "qemu+ssh://kvm/system?proxy=netcat&socket=/run/libvirt/libvirt-sock",
    ]
    assert query_hostnames(client.stack, *hosts) == [get_hostname(hypervisor)] * len(hosts)
    assert proxy.connection_count == len(hosts)
    assert_volume_uploads(client.stack, hypervisor, "inner", tmp_path)
    assert_no_processes_remain(client)


def test_ssh_uses_agent_for_encrypted_key_and_keyfile_from_uri(client, hypervisor):
    client.set_up_ssh(hypervisor, "kvm")
    unencrypted_key = shutil.copy(client.home / ".ssh/id_ed25519", client.directory / "spare")
    client.encrypt_key(use_agent=True)
    assert query_hostnames(client.stack, "kvm") == [get_hostname(hypervisor)]

    del client.stack.env["SSH_AUTH_SOCK"]
    assert "`ssh-add`" in get_connection_error(client.stack, "kvm")
    assert query_hostnames(client.stack, f"qemu+ssh://kvm/system?keyfile={unencrypted_key}") == [
        get_hostname(hypervisor)
    ]


def test_ssh_rejects_unknown_and_changed_host_keys(client, hypervisor):
    proxy = client.set_up_ssh(hypervisor, "kvm")
    original_known_hosts = client.known_hosts.read_text()
    client.known_hosts.write_text("")
    assert "SSH key is not in `known_hosts`" in get_connection_error(client.stack, "kvm")
    assert client.known_hosts.read_text() == ""

    client.add_known_host(
        f"[127.0.0.1]:{proxy.port}", generate_ssh_key(client.directory / "former")
    )
    assert "SSH key is not the one in `known_hosts`" in get_connection_error(client.stack, "kvm")
    assert proxy.connection_count == 2

    client.known_hosts.write_text(original_known_hosts)
    assert query_hostnames(client.stack, "kvm") == [get_hostname(hypervisor)]


def test_ssh_never_prompts_on_terminal_or_through_askpass(client, hypervisor):
    stack, proxy = client.stack, client.set_up_ssh(hypervisor, "kvm")
    client.encrypt_key(use_agent=False)
    # ssh does not forward its command-line options to the ssh process for a jump host.
    client.configure_ssh("new", HostName="127.0.0.1", Port=proxy.port, HostKeyAlias="unheard-of")
    for jump in "kvm", "new":
        client.configure_ssh(f"via-{jump}", HostName="127.0.0.1", Port=SSH_PORT, ProxyJump=jump)
    askpass = client.directory / "askpass"
    askpass.write_text('#!/bin/sh\ntouch "$0.asked"\n')
    askpass.chmod(0o755)
    stack.env |= {"SSH_ASKPASS": str(askpass), "DISPLAY": "none", "SHELL": "/bin/sh"}
    stack.set_config("libvirt:connectTimeout", "10m")

    hosts = ["kvm", "qemu+ssh://kvm/system?no_tty=0", "via-kvm", "via-new"]
    stack.write_program(
        {f"v{i}": declare_resource("Volume", host=h, size="1MiB") for i, h in enumerate(hosts)}
    )
    up_command = [str(find_pulumi_cli()), "up", "--yes", "--skip-preview", "--continue-on-error"]
    terminal_command = (
        "script",
        "--quiet",
        "--return",
        "--command",
        shlex.join(up_command),
        "/dev/null",
    )
    output = Process(*terminal_command, cwd=stack.project, env=stack.env).wait_for_output(
        fails=True, timeout=HANG_TIMEOUT
    )
    assert output.count("never asks for a password or a passphrase") == 3
    assert "SSH key is not in `known_hosts`" in output
    assert not askpass.with_suffix(".asked").exists()
    assert_no_processes_remain(client)


@pytest.mark.parametrize("termination", ["timeout", "plugin killed", "pulumi killed"])
def test_ssh_blocked_on_unresponsive_host_exits_with_plugin(termination, client, hypervisor):
    stack, proxy = client.stack, client.set_up_ssh(hypervisor, "kvm")
    client.configure_ssh("inner", HostName="127.0.0.1", Port=SSH_PORT, ProxyJump="kvm")
    proxy.is_dropping_traffic = True
    stack.set_config("libvirt:connectTimeout", "2s" if termination == "timeout" else "10m")
    stack.write_program({"disk": declare_resource("Volume", host="inner", size="1MiB")})
    with stack.start_up() as up_process:
        wait_until("ssh to connect", lambda: proxy.connection_count)
        if termination == "plugin killed":
            for pid in (pid for pid, name in client.list_processes().items() if name == "plugin"):
                os.kill(pid, signal.SIGKILL)
        elif termination == "pulumi killed":
            up_process.send_signal(signal.SIGKILL)
        output = up_process.wait_for_output(fails=True, timeout=HANG_TIMEOUT)
    assert ("no answer within 2s" in output) == (termination == "timeout")
    assert_no_processes_remain(client)


def test_tcp_reads_password_from_auth_conf_and_never_prompts(client, hypervisor, tmp_path):
    add_sasl_user(hypervisor, "ops", "hunter2")
    uri, _ = client.set_up_tcp(hypervisor, auth="sasl")
    assert "`auth.conf`" in get_connection_error(client.stack, uri)

    credentials = (
        "[credentials-lab]\nauthname=ops\npassword={}\n[auth-libvirt-default]\ncredentials=lab\n"
    )
    auth_conf = client.directory / "etc/libvirt/auth.conf"
    auth_conf.write_text(credentials.format("mistaken"))
    output = get_connection_error(client.stack, uri)
    assert "authentication failed" in output
    assert "mistaken" not in output

    auth_conf.write_text(credentials.format("hunter2"))
    assert_volume_uploads(client.stack, hypervisor, uri, tmp_path)


def test_tls_requires_matching_certificate_authority(client, hypervisor, tmp_path):
    trusted_authority, untrusted_authority = (
        CertificateAuthority(client.directory / "ours"),
        CertificateAuthority(client.directory / "theirs"),
    )
    trusted_authority.enable_tls(hypervisor)
    proxy = client.start_proxy(hypervisor, TLS_PORT)
    uri = f"qemu+tls://127.0.0.1:{proxy.port}/system?pkipath="
    assert "Check the certificates" in get_connection_error(
        client.stack, f"{uri}{untrusted_authority.directory}"
    )
    # With `no_verify`, the client accepts the server, which rejects the client's certificate.
    assert "could not connect" in get_connection_error(
        client.stack, f"{uri}{untrusted_authority.directory}&no_verify=1"
    )
    assert_volume_uploads(client.stack, hypervisor, f"{uri}{trusted_authority.directory}", tmp_path)


def test_tls_fails_on_hostname_mismatch_and_on_timeout(client, hypervisor):
    authority = CertificateAuthority(client.directory / "pki")
    authority.enable_tls(hypervisor, address="127.0.0.2")
    proxy = client.start_proxy(hypervisor, TLS_PORT)
    uri = f"qemu+tls://127.0.0.1:{proxy.port}/system?pkipath={authority.directory}"
    assert "is for this name" in get_connection_error(client.stack, uri)

    proxy.is_dropping_traffic = True
    client.stack.set_config("libvirt:connectTimeout", "1s")
    assert "no answer within 1s" in get_connection_error(client.stack, uri)
