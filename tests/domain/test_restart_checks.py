"""A restart or replacement that cannot succeed does not stop a running domain."""

import re
import shlex

import pytest

from lab.disk_io import create_raw_image, declare_idle_domain, read_marker, write_marker
from lab.programs import (
    declare_booting_domain,
    declare_isolated_network,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.volumes import declare_volume

pytestmark = pytest.mark.no_dhcp_ping


def test_restart_fails_before_shutdown_if_the_start_would_fail(stack, hypervisor):
    iso_path = create_raw_image(hypervisor, "/var/lib/libvirt/outside/install.iso")
    disk_path = create_raw_image(hypervisor, "/var/lib/libvirt/outside/data", "data")
    disks = [{"file": disk_path, "format": "raw"}, {"file": iso_path, "device": "cdrom"}]
    program = {
        "net": declare_isolated_network(),
        "vm": declare_booting_domain(name="vm", disks=disks),
    }
    deploy_program(stack, program)
    domain_id = hypervisor.run_virsh("domid", "vm")
    # Without `waitForIp`, the final restart does not wait for a second boot.
    set_properties(program["vm"], maxVcpu=2, networkInterfaces=[{"networkId": "${net.id}"}])
    stack.write_program(program)

    for path in (iso_path, disk_path):
        hypervisor.run_command("mv", path, f"{path}.moved")
        error_output = stack.run_up(fails=True)
        assert hypervisor.run_virsh("domid", "vm") == domain_id
        assert "does not exist" in error_output
        assert path in error_output
        hypervisor.run_command("mv", f"{path}.moved", path)

    hypervisor.run_virsh("net-destroy", "net")
    error_output = stack.run_up(fails=True)
    assert hypervisor.run_virsh("domid", "vm") == domain_id
    assert "is not active" in error_output
    hypervisor.run_virsh("net-start", "net")

    stack.run_up()
    assert hypervisor.run_virsh("domid", "vm") != domain_id
    assert hypervisor.get_xml("domain", "vm", inactive=False).findtext("vcpu") == "2"
    assert read_marker(hypervisor, "vm") == "data"
    stack.assert_clean()


@pytest.mark.parametrize("name", ["vm", None], ids=["named", "unnamed"])
def test_suggested_command_for_secure_boot_change_replaces_running_domain(stack, hypervisor, name):
    domain = declare_idle_domain(name, "${root.id}", firmware="efi", memory="128MiB")
    program = {"root": declare_volume("root", size="1MiB"), "vm": domain}
    deploy_program(stack, program)
    domain_name = hypervisor.run_virsh("list", "--name")
    write_marker(hypervisor, domain_name, "data")
    # Emulated firmware uses a whole CPU core, and a paused QEMU still locks the disk.
    hypervisor.run_virsh("suspend", domain_name)

    set_properties(domain, secureBoot=True)
    error_output = deploy_program(stack, program, fails=True)
    assert "`deleteBeforeReplace`" in error_output
    assert "`name`" not in error_output, "the option is needed with or without `name`"
    command = re.search(r"`pulumi up (--replace [^`]+)`", error_output)
    assert command, error_output

    domain["options"]["deleteBeforeReplace"] = True
    deploy_program(stack, program, *shlex.split(command[1]))
    domain_name = get_resource_states(stack)["vm"]["outputs"]["name"]
    assert hypervisor.list_objects()["domain"] == [domain_name]
    assert hypervisor.get_xml("domain", domain_name, False).find("os/loader").get("secure") == "yes"
    assert read_marker(hypervisor, domain_name) == "data"
    stack.assert_clean()
