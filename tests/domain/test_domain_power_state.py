"""The lifecycle of a Domain, verified from inside the guest."""

import re

import pytest

from lab import PlannedStep, wait_until
from lab.messages import FORCED_OFF_WARNING
from lab.programs import (
    GIB,
    MIB,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    set_properties,
)

CONSOLE_LOG = "/var/log/libvirt/console"


def get_vm_report(stack, hypervisor):
    """Returns the guest report of `vm`, requested at its `ipAddress` output."""
    ip = stack.get_resource_state("vm")["outputs"]["ipAddress"]
    assert ip
    return hypervisor.get_guest_report(ip)


def is_restart_pending(stack):
    return stack.get_resource_state("vm")["outputs"]["restartPending"]


def test_minimal_domain_boots_resizes_and_shuts_down_gracefully_on_delete(stack, hypervisor, guest):
    program = {
        "net": declare_isolated_network(),
        "root": declare_resource("Volume", name="root", source=str(guest.image), size="1GiB"),
        "vm": declare_booting_domain(
            name="vm", kernel=None, initrd=None, cmdline=None, disks=[{"volumeId": "${root.id}"}]
        ),
    }
    deploy_program(stack, program)
    outputs = stack.get_resource_state("vm")["outputs"]
    first_report = hypervisor.get_guest_report(outputs["ipAddress"])
    assert "Q35" in first_report["product"]
    assert (first_report["cpus"], first_report["hwrng"], first_report["agentPort"]) == (
        1,
        True,
        True,
    )
    [nic], [interface] = first_report["nics"], outputs["networkInterfaces"]
    assert (interface["mac"], interface["ipAddresses"]) == (nic["mac"], [outputs["ipAddress"]])
    hypervisor.run_virsh("; ".join(["attach-interface vm network net --model=virtio"] * 3))

    set_properties(program["root"], size="2GiB")
    set_properties(program["vm"], title="live")
    deploy_program(stack, program)
    assert hypervisor.get_xml("domain", "vm", inactive=False).findtext("title") == "live"
    resized_report = hypervisor.get_guest_report(outputs["ipAddress"])
    assert (resized_report["disks"][0]["sizeBytes"], resized_report["bootId"]) == (
        2 * GIB,
        first_report["bootId"],
    )
    stack.assert_clean()

    del program["vm"]
    assert FORCED_OFF_WARNING not in deploy_program(stack, program)
    assert "domain" not in hypervisor.list_objects()
    dump_command = "qemu-io -r -fqcow2 -c 'read -v 512 64' /var/lib/libvirt/images/root"
    rows = hypervisor.run_command("sh", "-c", dump_command).splitlines()[:4]
    marker = bytes.fromhex("".join("".join(row.split()[1:17]) for row in rows))
    assert marker.startswith(f"clean shutdown {first_report['bootId']}".encode())


@pytest.mark.slow
def test_one_graceful_restart_applies_all_changes(stack, hypervisor, guest):
    program = {name: declare_resource("Volume", size=f"{n}MiB") for n, name in enumerate("abc", 1)}
    a, b, c = ({"volumeId": f"${{{name}.id}}"} for name in program)
    program |= {
        "net": declare_isolated_network(),
        "vm": declare_booting_domain(name="vm", disks=[a, b]),
    }
    deploy_program(stack, program)
    first_report, uuid = get_vm_report(stack, hypervisor), hypervisor.run_virsh("domuuid", "vm")

    hypervisor.get_path("/var/lib/libvirt/disc.iso").write_bytes(b"disc".ljust(MIB, b"\0"))
    cdrom = {"device": "cdrom", "file": "/var/lib/libvirt/disc.iso", "bus": "scsi"}
    del program["b"]
    set_properties(
        program["vm"],
        name="renamed",
        memory="384MiB",
        vcpu=2,
        cmdline=f"{guest.cmdline} hello",
        disks=[a, c | {"serial": "swapped", "readOnly": True}, cdrom],
        networkInterfaces=[{"networkId": "${net.id}", "waitForIp": True}] * 2,
        consoles=[{"type": "serial", "logFile": CONSOLE_LOG}, {"type": "virtio"}],
    )
    stack.write_program(program)
    assert "memory: needs a restart" in stack.run_preview()
    stack.run_up()

    second_report = get_vm_report(stack, hypervisor)
    assert hypervisor.run_virsh("domuuid", "renamed") == uuid
    assert (second_report["cpus"], second_report["hvc0"]) == (2, True)
    assert 256 * MIB < second_report["memoryBytes"] < 384 * MIB
    assert second_report["cmdline"].endswith(" hello")
    disks = {disk["name"]: disk for disk in second_report["disks"]}
    assert disks["vda"]["cleanShutdownOf"] == first_report["bootId"]
    swapped = [disks["vdb"][field] for field in ("sizeBytes", "serial", "readOnly")]
    assert swapped == [3 * MIB, "swapped", True]
    assert bytes.fromhex(disks["sr0"]["head"]).startswith(b"disc")
    assert second_report["nics"][0]["mac"] == first_report["nics"][0]["mac"]
    interfaces = stack.get_resource_state("vm")["outputs"]["networkInterfaces"]
    for nic, interface in zip(second_report["nics"], interfaces, strict=True):
        assert f"{interface['ipAddresses'][0]}/24" in nic["addresses"]
    wait_until(
        "the boot message in the console log",
        lambda: "lab: up" in hypervisor.get_path(CONSOLE_LOG).read_text(),
    )
    assert len(hypervisor.list_objects()["volume"]) == 2
    stack.assert_clean()


def test_restart_policy_fails_defers_and_applies_pending_changes(stack, hypervisor):
    vm = declare_booting_domain(name="vm", restartPolicy="fail", disks=[{"volumeId": "${a.id}"}])
    program = {name: declare_resource("Volume", size="1MiB") for name in "ab"}
    program |= {"net": declare_isolated_network(), "vm": vm}
    deploy_program(stack, program)
    boot_id = get_vm_report(stack, hypervisor)["bootId"]

    set_properties(vm, vcpu=2)
    assert "which `restartPolicy` forbids" in deploy_program(stack, program, fails=True)
    assert hypervisor.get_xml("domain", "vm").findtext("vcpu") == "1"
    set_properties(vm, restartPolicy="defer", name="renamed", disks=[{"volumeId": "${b.id}"}])
    error_output = deploy_program(stack, program, fails=True)
    for path in ("renamed", "disks[0].volumeId"):
        assert re.search(rf"{re.escape(path)}.*cannot be deferred", error_output), error_output

    set_properties(vm, name="vm", disks=[{"volumeId": "${a.id}"}])
    deploy_program(stack, program)
    report = get_vm_report(stack, hypervisor)
    assert (report["bootId"], report["cpus"], is_restart_pending(stack)) == (boot_id, 1, True)
    assert hypervisor.get_xml("domain", "vm").findtext("vcpu") == "2"
    stack.assert_clean()

    set_properties(vm, restartPolicy=None)
    deploy_program(stack, program)
    assert (get_vm_report(stack, hypervisor)["cpus"], is_restart_pending(stack)) == (2, False)
    stack.assert_clean()


@pytest.mark.slow
def test_shutdown_timeout_fails_restart_but_forces_delete(stack, hypervisor, guest):
    vm = declare_booting_domain(
        name="vm",
        cmdline=f"{guest.cmdline} lab.deaf",
        disks=[{"volumeId": "${disk.id}"}],
        shutdownTimeout="1s",
    )
    program = {
        "net": declare_isolated_network(),
        "disk": declare_resource("Volume", size="1MiB"),
        "vm": vm,
    }
    deploy_program(stack, program)
    boot_id = get_vm_report(stack, hypervisor)["bootId"]

    set_properties(vm, vcpu=2)
    assert "a restart is never forced" in deploy_program(stack, program, fails=True)
    assert (get_vm_report(stack, hypervisor)["bootId"], is_restart_pending(stack)) == (
        boot_id,
        True,
    )
    assert "a restart is never forced" in stack.run_up("--refresh", fails=True)

    stack.run_refresh()
    hypervisor.run_virsh("destroy", "vm")
    stack.run_up()
    assert (get_vm_report(stack, hypervisor)["cpus"], is_restart_pending(stack)) == (2, False)
    stack.assert_clean()
    assert FORCED_OFF_WARNING in stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


def test_ip_timeout_keeps_domain_and_next_update_waits_again(stack, hypervisor):
    vm = declare_booting_domain(name="vm", ipTimeout="0s")
    program = {"net": declare_isolated_network(), "vm": vm}
    error_output = deploy_program(stack, program, fails=True)
    assert "networkInterfaces[0]" in error_output
    assert "raise `ipTimeout`" in error_output
    domain_id = hypervisor.run_virsh("domid", "vm")

    set_properties(vm, ipTimeout=None)
    deploy_program(stack, program)
    assert stack.get_resource_state("vm")["outputs"]["ipAddress"] == hypervisor.wait_for_address(
        "vm"
    )
    assert hypervisor.run_virsh("domid", "vm") == domain_id
    stack.assert_clean()


def test_failed_restart_rolls_back_to_previous_definition(stack, hypervisor):
    program = {"net": declare_isolated_network(), "vm": declare_booting_domain(name="vm")}
    deploy_program(stack, program)
    before = hypervisor.run_virsh("dumpxml", "--inactive", "vm")

    # The file exists, so only QEMU detects that it is not a kernel.
    broken = declare_booting_domain(name="renamed", kernel="/etc/passwd", vcpu=2, autostart=True)
    error_output = deploy_program(stack, program | {"vm": broken}, fails=True)
    assert "runs with its earlier definition again" in error_output
    assert "kernel" in error_output
    assert hypervisor.run_virsh("list", "--name", "--no-autostart") == "vm"
    assert hypervisor.run_virsh("dumpxml", "--inactive", "vm") == before
    assert get_vm_report(stack, hypervisor)["cpus"] == 1
    stack.write_program(program)
    stack.assert_clean()


def test_start_failure_is_recorded_and_retried_on_next_update(stack, hypervisor):
    deploy_program(stack, {"vm": declare_stopped_domain(name="vm")})
    broken = declare_stopped_domain(name="vm", running=True, kernel="/etc/passwd", autostart=True)
    assert "could not start the domain" in deploy_program(stack, {"vm": broken}, fails=True)

    set_properties(broken, kernel=None)
    deploy_program(stack, {"vm": broken})
    assert hypervisor.run_virsh("list", "--name", "--autostart") == "vm"
    assert hypervisor.get_xml("domain", "vm").find("os/kernel") is None
    stack.assert_clean()


def test_power_state_is_managed_only_if_running_is_set(stack, hypervisor):
    # These domains have no boot device and no writable disk, so they start and stop immediately.
    running_by_name = {"on": True, "off": False, "free": None}
    program = {
        name: declare_stopped_domain(name=name, running=running)
        for name, running in running_by_name.items()
    }

    def get_running_names():
        return set(hypervisor.run_virsh("list", "--name").split())

    deploy_program(stack, program)
    assert get_running_names() == {"on", "free"}
    hypervisor.run_virsh("destroy on; destroy free; start off")
    stack.run_refresh()
    assert stack.get_planned_steps() == dict.fromkeys(
        ("on", "off"), PlannedStep("update", {"running": "update"})
    )
    assert FORCED_OFF_WARNING not in stack.run_up()
    assert get_running_names() == {"on"}

    set_properties(program["on"], running=False, vcpu=2)
    set_properties(program["off"], running=True)
    set_properties(program["free"], vcpu=2)
    deploy_program(stack, program)
    assert get_running_names() == {"off"}
    stack.assert_clean()
