"""Tests of the lab infrastructure."""

import hashlib
import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from lab import CommandError, Hypervisor, run_command, send_response, wait_until
from lab.programs import declare_resource, deploy_program, mark_secret
from lab.project import LAB_DIRECTORY, MissingDependencyError

NETWORK_XML = """
<network>
  <name>net</name>
  <forward mode='nat'/>
  <bridge stp='off'/>
  <ip address='10.17.0.1' prefix='24'><dhcp><range start='10.17.0.2' end='10.17.0.9'/></dhcp></ip>
</network>
"""
MAC = "52:54:00:00:00:01"
IMAGES = "/var/lib/libvirt/images"


def boot_domain(hypervisor, os_xml="", devices_xml=""):
    hypervisor.define_object("network", NETWORK_XML)
    hypervisor.run_virsh("net-start", "net")
    hypervisor.define_object(
        "domain",
        f"""
        <domain type='qemu'>
          <name>vm</name>
          <memory unit='MiB'>256</memory>
          <vcpu current='1'>2</vcpu>
          <os><type machine='q35'>hvm</type>{os_xml}</os>
          <features><acpi/><apic/></features>
          <cpu mode='maximum'/>
          <devices>
            <interface type='network'>
              <source network='net'/><mac address='{MAC}'/><model type='virtio'/>
            </interface>
            <serial type='file'><source path='/var/log/libvirt/console'/></serial>
            {devices_xml}
          </devices>
        </domain>
        """,
    )
    hypervisor.run_virsh("start", "vm")


def boot_kernel(hypervisor, guest, arguments="", devices_xml=""):
    os_xml = f"""
        <kernel>{guest.kernel}</kernel><initrd>{guest.initrd}</initrd>
        <cmdline>{guest.cmdline} {arguments}</cmdline>
    """
    boot_domain(hypervisor, os_xml, devices_xml)


def read_console_log(hypervisor):
    return hypervisor.get_path("/var/log/libvirt/console").read_text()


@pytest.mark.slow
def test_guest_boots_from_overlay_and_records_clean_shutdown(hypervisor, guest):
    hypervisor.get_path(f"{IMAGES}/base").write_bytes(guest.image.read_bytes())
    overlay = f"{IMAGES}/root"
    hypervisor.run_command("qemu-img", "create", "-fqcow2", "-Fqcow2", "-bbase", overlay, "20G")
    disk = f"""
        <disk type='file'>
          <driver type='qcow2'/><source file='{overlay}'/><target dev='vda'/><serial>root</serial>
        </disk>
    """
    boot_domain(hypervisor, devices_xml=disk)
    ip = hypervisor.wait_for_address("vm")

    first_report = hypervisor.get_guest_report(ip)
    [root] = first_report["disks"]
    assert (root["name"], root["serial"], root["sizeBytes"]) == ("vda", "root", 20 * 2**30)
    assert (root["readOnly"], root["cleanShutdownOf"]) == (False, None)
    assert b"SYSLINUX" in bytes.fromhex(root["head"])
    [nic] = first_report["nics"]
    assert nic["mac"] == MAC
    assert f"{ip}/24" in nic["addresses"]
    assert 150 * 2**20 < first_report["memoryBytes"] < 256 * 2**20
    assert "Q35" in first_report["product"]
    assert not any(first_report[field] for field in ("hwrng", "agentPort", "hvc0", "cidata"))

    hypervisor.run_virsh("shutdown", "vm")
    wait_until("the shutdown", lambda: hypervisor.run_virsh("domstate", "vm") == "shut off")
    assert f"clean shutdown {first_report['bootId']}" in read_console_log(hypervisor)
    hypervisor.run_virsh("start", "vm")
    second_report = hypervisor.get_guest_report(ip)
    assert second_report["bootId"] != first_report["bootId"]
    assert second_report["disks"][0]["cleanShutdownOf"] == first_report["bootId"]


@pytest.mark.slow
def test_direct_kernel_boot_guest_reports_its_devices(hypervisor, guest, tmp_path):
    user_data = '#cloud-config\n\n\t"quoted" \\ 100% é'
    (tmp_path / "user-data").write_text(user_data)
    (tmp_path / "meta-data").write_text("")
    seed = f"{IMAGES}/seed"
    run_command("genisoimage", "-R", "-V", "cidata", "-o", hypervisor.get_path(seed), tmp_path)
    devices_xml = f"""
        <controller type='scsi' model='virtio-scsi'/>
        <disk type='file' device='cdrom'>
          <source file='{seed}'/><target dev='sda' bus='scsi'/>
        </disk>
        <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
        <channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>
        <console type='pty'><target type='serial'/></console>
        <console type='pty'><target type='virtio'/></console>
    """
    boot_kernel(hypervisor, guest, "hello", devices_xml)
    ip = hypervisor.wait_for_address("vm")

    report = hypervisor.get_guest_report(ip)
    assert report["cmdline"] == f"{guest.cmdline} hello"
    assert all(report[field] for field in ("hwrng", "agentPort", "hvc0"))
    assert [(disk["name"], disk["readOnly"]) for disk in report["disks"]] == [("sr0", True)]
    assert report["cidata"] == {
        "user-data": user_data,
        "meta-data": "",
        "network-config": None,
        "vendor-data": None,
    }

    assert report["cpus"] == 1
    hypervisor.run_virsh("setvcpus", "vm", "2")
    wait_until("the second vCPU", lambda: hypervisor.get_guest_report(ip)["cpus"] == 2)
    hypervisor.run_virsh("attach-interface", "vm", "network", "net", "--model=virtio")
    wait_until("a second lease", lambda: hypervisor.run_virsh("domifaddr", "vm").count("ipv4") == 2)


def test_guest_can_ignore_acpi_shutdown_and_skip_dhcp(hypervisor, guest):
    boot_kernel(hypervisor, guest, "lab.deaf lab.nodhcp")
    wait_until("the boot", lambda: "lab: up" in read_console_log(hypervisor))
    hypervisor.run_virsh("shutdown", "vm")
    with pytest.raises(TimeoutError):
        wait_until(
            "the shutdown", lambda: "clean shutdown" in read_console_log(hypervisor), timeout=3
        )
    assert hypervisor.run_virsh("domstate", "vm") == "running"
    assert hypervisor.run_virsh("net-dhcp-leases", "net") == ""


def test_hypervisors_are_isolated(hypervisors):
    first, second = hypervisors(), hypervisors(has_default_pool=False)
    first.define_object("network", NETWORK_XML)
    first.run_virsh("net-start", "net")
    first.run_virsh("vol-create-as", "default", "a disk", "1M")

    assert first.list_objects() == {
        "network": ["net"],
        "pool": ["default"],
        "volume": ["default/a disk"],
    }
    assert first.get_xml("volume", "default/a disk").findtext("key") == f"{IMAGES}/a disk"
    assert second.list_objects() == {}
    assert not second.get_path(f"{IMAGES}/a disk").exists()
    assert not Path(f"{IMAGES}/a disk").exists()
    assert first.run_virsh("hostname") != second.run_virsh("hostname")
    assert first.run_command("ip", "route", "show", "default") == ""
    assert second.run_command("ls", "/sys/class/net").split() == ["lo"]


def test_hypervisor_supports_only_emulation(hypervisor):
    assert "<domain>qemu</domain>" in hypervisor.run_virsh("domcapabilities")
    hypervisor.run_virsh("domcapabilities", "--virttype=kvm", fails=True)


def test_hypervisor_is_cleaned_up_when_parent_process_is_killed(guest):
    script = """
from lab import Guest, Hypervisor
from lab.test_harness import boot_kernel
hypervisor = Hypervisor()
boot_kernel(hypervisor, Guest())
print(hypervisor.pid, hypervisor.directory, flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=LAB_DIRECTORY.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        pid, directory = parent.stdout.readline().split()
        process_lines = run_command(
            "pgrep", "--ns", pid, "--nslist", "pid", "--list-name"
        ).splitlines()
        parent.kill()

    processes = dict(line.split(maxsplit=1) for line in process_lines)
    assert {"libvirtd", "dnsmasq", "qemu-system-x86"} <= set(processes.values())
    wait_until("the directory to be removed", lambda: not Path(directory).exists(), timeout=20)
    assert [name for pid, name in processes.items() if Path("/proc", pid).exists()] == []


def test_hypervisor_requires_root(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    with pytest.raises(MissingDependencyError, match="needs root"):
        Hypervisor()


def test_command_error_includes_output(hypervisor):
    with pytest.raises(CommandError, match="failed to get domain 'absent'"):
        hypervisor.run_virsh("start", "absent")
    with pytest.raises(CommandError, match="should have failed"):
        hypervisor.run_virsh("list", fails=True)


def test_server_serves_image_and_checksum_file(server, guest):
    open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    image = open_url(server.image_url).read()
    assert image == guest.image.read_bytes()
    assert open_url(server.checksum_file_url).read().decode().split() == [
        hashlib.sha256(image).hexdigest(),
        "guest.qcow2",
    ]
    with pytest.raises(urllib.error.HTTPError, match="503"):
        open_url(server.add_handler("busy", lambda request: send_response(request, b"", 503)))
    assert [request.path for request in server.requests] == ["/guest.qcow2", "/SHA256SUMS", "/busy"]


def test_state_from_checkpoint_file_equals_exported_state(stack):
    deploy_program(stack, {"seed": declare_resource("CloudInitDisk", userData=mark_secret("a"))})
    assert stack.export_state() == json.loads(stack.run_pulumi("stack", "export"))["deployment"]
