"""The examples, on the generated SDKs, from `pulumi up` to `pulumi destroy`."""

import hashlib
import json
import lzma
from contextlib import contextmanager

import pytest

from lab import HttpServer, wait_until
from lab.examples import SSH_KEY, copy_example, create_example_stack, set_config_values
from lab.fault_proxy import Disconnect, FaultProxy
from lab.guest import get_debian_image
from lab.migration import assert_host_is_empty, get_link_address
from lab.networks import add_bridge, query_dns
from lab.programs import DEFAULT_POOL_PATH, GIB, MIB
from lab.project import PROJECT_ROOT
from lab.storage import LOOPBACK, create_loop_device, serve_iscsi
from lab.transports import generate_ssh_key

LANGUAGES = ["typescript", "python", "go", "yaml"]
UPLOAD_PROCEDURE = 208


@contextmanager
def deploy_example(stack, *hypervisors):
    """Deploys an example and yields its outputs, then asserts no diff and a complete destroy."""
    before = [hypervisor.list_objects() for hypervisor in hypervisors]
    stack.run_pulumi("up", "--yes")
    yield stack.get_outputs()
    stack.assert_clean()
    stack.run_destroy()
    assert [hypervisor.list_objects() for hypervisor in hypervisors] == before


def build_user_data(hostname):
    return f"#cloud-config\nhostname: {hostname}\nssh_authorized_keys:\n  - {SSH_KEY}\n"


def test_every_example_has_a_test_and_is_listed():
    listing = (PROJECT_ROOT / "examples/README.md").read_text()
    tested = {name.split("_")[1] for name in globals() if name.startswith("test_")}
    for project in (PROJECT_ROOT / "examples").glob("*/Pulumi.yaml"):
        name = project.parent.name
        assert name in {*tested, *LANGUAGES}
        assert f"]({name})" in listing


@pytest.mark.parametrize(
    "language",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "typescript")) for name in LANGUAGES],
)
def test_cloud_image_receives_ssh_key_and_resizes_memory_live(
    language, hypervisor, server, tmp_path
):
    stack = create_example_stack(language, tmp_path, hypervisor, server)
    with deploy_example(stack, hypervisor) as outputs:
        ip = outputs["ip"]
        report = hypervisor.get_guest_report(ip)
        assert report["cidata"]["user-data"] == build_user_data("web")
        assert report["cpus"] == 2
        assert {disk["name"]: disk["sizeBytes"] for disk in report["disks"]}["vda"] == 20 * GIB
        assert report["hwrng"]
        assert report["agentPort"]
        wait_until(
            "2 GiB", lambda: 1.5 * GIB < hypervisor.get_guest_report(ip)["memoryBytes"] <= 2 * GIB
        )

        stack.set_config("memory", "3GiB")
        stack.run_up()
        wait_until(
            "3 GiB", lambda: 2.5 * GIB < hypervisor.get_guest_report(ip)["memoryBytes"] <= 3 * GIB
        )
        assert hypervisor.get_guest_report(ip)["bootId"] == report["bootId"]


@pytest.mark.slow
def test_cluster_nodes_have_static_addresses_and_dns_names(hypervisor, server, tmp_path):
    with deploy_example(
        create_example_stack("cluster", tmp_path, hypervisor, server), hypervisor
    ) as outputs:
        assert outputs["ips"] == {f"node{n}": f"10.18.0.1{n}" for n in (1, 2, 3)}
        for name, ip in outputs["ips"].items():
            assert hypervisor.get_guest_report(ip)["cidata"]["user-data"] == build_user_data(name)
            assert query_dns(hypervisor, "10.18.0.1", f"{name}.cluster.internal") == [ip]
        assert query_dns(hypervisor, "10.18.0.1", "api.cluster.internal") == ["10.18.0.11"]


@pytest.mark.slow
def test_drain_moves_running_guests(hypervisor, destination, server, tmp_path):
    stack = create_example_stack("drain", tmp_path, hypervisor, server)
    migration = {"transport": "tcp", "address": get_link_address(destination)}
    set_config_values(stack, host=hypervisor.uri, migration=json.dumps(migration))
    with deploy_example(stack, hypervisor, destination) as outputs:
        reports = {ip: hypervisor.get_guest_report(ip) for ip in outputs["ips"].values()}
        stack.set_config("host", destination.uri)
        stack.run_pulumi("up", "--yes")
        assert stack.get_outputs() == outputs
        for ip, report in reports.items():
            assert destination.get_guest_report(ip)["bootId"] == report["bootId"]
        assert_host_is_empty(hypervisor)


@pytest.mark.slow
@pytest.mark.no_dhcp_ping
def test_backups_rotate_and_survive_failed_nights(hypervisor, hypervisors, server, tmp_path):
    backup_host = hypervisors()
    stack = create_example_stack("backups", tmp_path, hypervisor, server)
    set_config_values(stack, host=hypervisor.uri, backupHost=backup_host.uri, date="2030-01-01")
    stack.set_config("libvirt:uri", None)

    def run_night(day, *flags, fails=False):
        stack.set_config("date", f"2030-01-{day:02}")
        return stack.run_pulumi("up", "--yes", "--skip-preview", *flags, fails=fails)

    def list_backups():
        """The modification time of each backup, by its day."""
        files = backup_host.get_path(DEFAULT_POOL_PATH).iterdir()
        return {int(file.stem[-2:]): file.stat().st_mtime_ns for file in files}

    with deploy_example(stack, hypervisor, backup_host):
        assert list(list_backups()) == [1]
        # The third night is missed.
        for day in 2, 4, 5:
            run_night(day)
        stack.set_config("snapshot", "before-upgrade")
        run_night(6)
        name = stack.get_resource_state("Domain::db")["outputs"]["name"]
        assert hypervisor.run_virsh("snapshot-list", name, "--name") == "before-upgrade"
        stack.set_config("revert", "1")
        run_night(7)
        stack.set_config("snapshot", None)
        run_night(8)
        assert hypervisor.run_virsh("snapshot-list", name, "--name") == ""
        backups = list_backups()
        assert sorted(backups) == [1, 2, 4, 5, 6, 7, 8]

        # Another tool's job makes the backup fail.
        hypervisor.run_virsh("blockcopy", name, "vda", "/run/foreign", "--transient-job")
        run_night(9, fails=True)
        assert "may be the next backup" in run_night(10, "--continue-on-error", fails=True)
        assert list_backups() == backups
        hypervisor.run_virsh("blockjob", name, "vda", "--abort")

        # This night leaves a partial volume, and the next has another id for the source.
        with FaultProxy(backup_host, tmp_path / "proxy") as proxy:
            set_config_values(stack, backupHost=proxy.uri)
            proxy.schedule_fault([UPLOAD_PROCEDURE], Disconnect.AFTER_PERMANENT)
            run_night(11, fails=True)
            assert sorted(list_backups()) == [*sorted(backups), 11]
            proxy.clear_fault()
            other_uri = hypervisor.uri.replace("/run/", "/run/./")
            set_config_values(stack, host=other_uri, backupHost=backup_host.uri)
            for day in 12, 12, 13:
                run_night(day)
        assert sorted(list_backups()) == [4, 5, 6, 7, 8, 12, 13]
        assert all(list_backups()[day] == backups[day] for day in range(4, 9))


@pytest.mark.slow
def test_hosts_each_download_image_and_run_worker(hypervisors, guest, tmp_path):
    hosts = {"east": hypervisors(), "west": hypervisors()}
    stack = copy_example("hosts", tmp_path, None)
    # One URL that only the hypervisors can reach, each on its own loopback interface.
    with HttpServer(hosts["east"]) as east, HttpServer(hosts["west"], port=east.port) as west:
        for server in east, west:
            url = server.add_ranged_file("image.qcow2", guest.image.read_bytes())
        uris = json.dumps({name: host.uri for name, host in hosts.items()})
        set_config_values(stack, hosts=uris, imageUrl=url, sshKey=SSH_KEY)

        with deploy_example(stack, *hosts.values()) as outputs:
            for name, host in hosts.items():
                assert host.get_guest_report(outputs[name])["cidata"][
                    "user-data"
                ] == build_user_data(name)


@pytest.mark.slow
def test_bridge_guest_reports_ip_through_agent_and_accepts_ssh_key(hypervisor, server, tmp_path):
    add_bridge(hypervisor, "br0")
    hypervisor.run_command("ip", "address", "add", "10.30.0.1/24", "dev", "br0")
    dhcp_options = (
        "--port=0",
        "--no-ping",
        "--interface=br0",
        "--dhcp-range=10.30.0.50,10.30.0.50",
    )
    hypervisor.run_command("dnsmasq", "--conf-file=/dev/null", "--leasefile-ro", *dhcp_options)
    key = tmp_path / "key"
    stack = copy_example("bridge", tmp_path / "stack", hypervisor.uri)
    # One guest, since the real cloud-init is slow under emulation.
    set_config_values(
        stack,
        imageUrl=server.add_file("debian.qcow2", get_debian_image().read_bytes()),
        sumsUrl=server.checksum_file_url,
        sshKey=generate_ssh_key(key),
        names='["app"]',
    )
    with deploy_example(stack, hypervisor) as outputs:
        assert outputs == {"app": "10.30.0.50"}
        host_key_options = (
            "-oUserKnownHostsFile=/dev/null",
            "-oStrictHostKeyChecking=no",
            "-oBatchMode=yes",
        )
        ssh_command = (
            "ssh",
            "-F/dev/null",
            *host_key_options,
            "-oConnectionAttempts=90",
            "-i",
            key,
        )
        assert hypervisor.run_command(*ssh_command, "debian@10.30.0.50", "hostname") == "app\n"
    hypervisor.run_command("ip", "link", "show", "br0")


@pytest.mark.slow
def test_storage_is_attached_to_guest_and_survives_destroy(hypervisor, server, tmp_path):
    target = "iqn.2021-10.com.example:store"
    disks = {"data": "/var/lib/libvirt/unit", "log": create_loop_device(hypervisor)}
    for serial, path in disks.items():
        hypervisor.get_path(path).write_bytes(serial.encode().ljust(MIB, b"\0"))
    serve_iscsi(hypervisor, target, disks["data"], chap={"db": "twelve-letters"})
    stack = create_example_stack("storage", tmp_path, hypervisor, server)
    set_config_values(
        stack, portal=LOOPBACK, unit=f"{target}/1", chapUser="db", blockDevice=disks["log"]
    )
    stack.set_config("chapPassword", "twelve-letters", secret=True)

    with deploy_example(stack, hypervisor) as outputs:
        report = hypervisor.get_guest_report(outputs["ip"])
        first_bytes = {disk["serial"]: bytes.fromhex(disk["head"]) for disk in report["disks"]}
        assert [first_bytes[serial].rstrip(b"\0").decode() for serial in disks] == list(disks)
    for serial, path in disks.items():
        content = hypervisor.get_path(path).read_bytes()
        assert content.startswith(serial.encode())
        assert f"clean shutdown {report['bootId']}".encode() in content[:1024]
    assert hypervisor.run_virsh("secret-list") == ""


@pytest.mark.slow
def test_ignition_config_reaches_guest_and_mounts_share(hypervisor, server, guest, tmp_path):
    compressed_image = lzma.compress(guest.image.read_bytes(), preset=0)
    stack = copy_example("ignition", tmp_path, hypervisor.uri)
    set_config_values(
        stack,
        imageUrl=server.add_file("coreos.qcow2.xz", compressed_image),
        checksum=f"sha256:{hashlib.sha256(compressed_image).hexdigest()}",
        sshKey=SSH_KEY,
        folder=DEFAULT_POOL_PATH,
    )
    with deploy_example(stack, hypervisor) as outputs:
        config = json.loads(hypervisor.get_guest_report(outputs["ip"])["ignition"])
        assert config["passwd"]["users"] == [{"name": "core", "sshAuthorizedKeys": [SSH_KEY]}]
        assert "\nWhat=share\n" in config["systemd"]["units"][0]["contents"]
        # The lab kernel has no 9p driver, so the device is verified through the QEMU monitor.
        [name] = hypervisor.list_objects()["domain"]
        devices = hypervisor.run_virsh("qemu-monitor-command", name, "--hmp", "info qtree")
        assert "virtio-9p" in devices
        assert 'mount_tag = "share"' in devices


@pytest.mark.slow
def test_windows_domain_meets_installer_requirements(hypervisor, server, tmp_path):
    installer = tmp_path / "installer.iso"
    installer.write_bytes(b"\1" * MIB)
    stack = copy_example("windows", tmp_path / "stack", hypervisor.uri)
    set_config_values(
        stack, installer=str(installer), driversUrl=server.add_file("drivers.iso", b"\2" * MIB)
    )
    with deploy_example(stack, hypervisor) as outputs:
        name = outputs["name"]
        live_xml = hypervisor.get_xml("domain", name, inactive=False)
        assert live_xml.find("os/loader").get("secure") == "yes"
        assert live_xml.find("cpu/topology").get("cores") == live_xml.findtext("vcpu") == "2"
        device_types = [disk.get("device") for disk in live_xml.iterfind("devices/disk")]
        assert device_types == ["disk", "cdrom", "cdrom"]
        assert "type=emulator" in hypervisor.run_virsh(
            "qemu-monitor-command", name, "--hmp", "info tpm"
        )
        vnc_banner = hypervisor.run_command("nc", "-d", "-W1", LOOPBACK, str(outputs["vncPort"]))
        assert vnc_banner.startswith("RFB ")
        # No OS is installed, so an ACPI shutdown request would be ignored.
        hypervisor.run_virsh("destroy", name)
        stack.run_refresh()
