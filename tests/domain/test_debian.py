"""A real Debian guest, configured by cloud-init."""

import json

import pytest

from lab import run_command
from lab.guest import get_debian_image
from lab.networks import add_bridge
from lab.programs import add_bom_and_crlf, declare_isolated_network, declare_resource

MACS = ["52:54:00:00:00:01", "52:54:00:00:00:02"]
# The emulated boot takes 2 minutes of CPU time, and shares the cores with other tests.
BOOT_TIMEOUT = 900
STATIC_IP = "10.18.0.5"
NETWORK_CONFIG = f"""
version: 2
ethernets:
  lan: {{match: {{macaddress: "{MACS[0]}"}}, set-name: lan, dhcp4: true}}
  side: {{match: {{macaddress: "{MACS[1]}"}}, set-name: side, addresses: [{STATIC_IP}/24]}}
"""
IGNITION_CONFIG = {
    "ignition": {"version": "3.3.0"},
    "passwd": {"users": [{"name": "from-ignition"}]},
}
# Ignition expects an initrd and always runs modprobe for a driver that is already loaded.
FETCH_IGNITION_SCRIPT = """
ln -s /bin/true /usr/local/sbin/modprobe
/usr/lib/dracut/modules.d/*ignition/ignition -platform qemu -stage fetch-offline -log-to-stdout >&2
cat /run/ignition.json
"""


@pytest.mark.slow
def test_cloud_init_configures_debian_and_enables_ssh_login(stack, hypervisor, tmp_path):
    key_path = tmp_path / "key"
    run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key_path)
    public_key = key_path.with_suffix(".pub").read_text().strip()
    user_data = f"#cloud-config\ndisable_root: false\nssh_authorized_keys: [{public_key}]\n"
    # The hypervisor has no address on this bridge, so only the guest agent reports the guest's IP.
    add_bridge(hypervisor, "side")
    program = {
        "net": declare_isolated_network(),
        "image": declare_resource("Volume", source=str(get_debian_image())),
        "root": declare_resource("Volume", baseVolumeId="${image.id}"),
        "seed": declare_resource(
            "CloudInitDisk",
            userData=add_bom_and_crlf(user_data),
            metaData="instance-id: one\nlocal-hostname: web\n",
            networkConfig=NETWORK_CONFIG,
            vendorData="#!/bin/sh\necho vendor >/etc/from-vendor\n",
        ),
        "config": declare_resource("Ignition", content=json.dumps(IGNITION_CONFIG)),
        "vm": declare_resource(
            "Domain",
            memory="512MiB",
            ipTimeout=f"{BOOT_TIMEOUT}s",
            disks=[{"volumeId": "${root.id}"}],
            networkInterfaces=[
                {"networkId": "${net.id}", "mac": MACS[0], "waitForIp": True},
                {"bridge": "side", "mac": MACS[1], "waitForIp": True},
            ],
            cloudInitDiskId="${seed.id}",
            ignitionId="${config.id}",
        ),
    }
    outputs = {"ip": "${vm.ipAddress}", "side": "${vm.networkInterfaces[1].ipAddresses}"}
    stack.write_program(program, outputs)
    stack.start_up().wait_for_output(timeout=BOOT_TIMEOUT)
    stack_outputs = stack.get_outputs()
    assert stack_outputs["side"] == [STATIC_IP]
    assert hypervisor.run_command("ip", "-4", "neighbour", "show", "dev", "side") == ""

    ssh_config = tmp_path / "ssh_config"
    ssh_config.write_text(
        f"""
        IdentityFile {key_path}
        IdentitiesOnly yes
        IdentityAgent none
        BatchMode yes
        UserKnownHostsFile {tmp_path}/known_hosts
        GlobalKnownHostsFile none
        StrictHostKeyChecking accept-new
        """
    )

    def run_ssh(command):
        return hypervisor.run_command(
            "ssh", "-F", ssh_config, f"root@{stack_outputs['ip']}", command
        )

    output_lines = run_ssh("hostname; cat /etc/from-vendor /run/cloud-init/result.json").split(
        "\n", 2
    )
    assert output_lines[:2] == ["web", "vendor"]
    result = json.loads(output_lines[2])["v1"]
    assert result["datasource"].startswith("DataSourceNoCloud")
    assert result["errors"] == []
    assert json.loads(run_ssh(FETCH_IGNITION_SCRIPT))["passwd"] == IGNITION_CONFIG["passwd"]
    stack.assert_clean()
