"""Shared file systems, interface types, SMBIOS and minor devices in a running guest."""

from lab import Guest
from lab.programs import (
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    deploy_program,
    get_resource_states,
)


def test_guest_reports_filesystem_smbios_and_every_interface_type(stack, hypervisor):
    hypervisor.run_command("sh", "-c", "mkdir /run/share && printf shared >/run/share/hello")
    web = declare_booting_domain(
        name="web",
        cmdline=f"{Guest().cmdline} lab.share",
        cpu={"topology": {"cores": 2}, "model": "Nehalem"},
        smbios={"product": "Rack <1> & 'two', three"},
        filesystems=[
            {"source": "/run/share", "target": "share", "driver": "virtiofs"},
            {"source": "/run/share", "target": "plain", "readOnly": True},
        ],
        networkInterfaces=[
            {"networkId": "${net.id}", "waitForIp": True},
            {"user": True},
        ],
        watchdog={},
        graphics={"type": "spice", "password": "longer than eight", "port": 5950},
    )
    deploy_program(stack, {"net": declare_isolated_network(), "web": web})
    outputs = get_resource_states(stack)["web"]["outputs"]
    report = hypervisor.get_guest_report(outputs["ipAddress"])
    assert report["share"] == "shared"
    assert report["product"] == "Rack <1> & 'two', three"
    assert report["cpus"] == 2
    assert [nic["mac"] for nic in report["nics"]] == [
        nic["mac"] for nic in outputs["networkInterfaces"]
    ]
    assert f"127.0.0.1:{outputs['graphicsPort']:.0f}" in hypervisor.run_command(
        "ss", "-Hltn", "sport", "5950"
    )
    devices = hypervisor.run_virsh("qemu-monitor-command", "web", "--hmp", "info qtree")
    assert 'mount_tag = "plain"' in devices
    assert "i6300esb" in devices
    stack.assert_clean()


def test_wait_for_ip_without_address_source_fails_before_any_change(stack, hypervisor):
    xml_without_agent = """<domain type='qemu'><name>web</name><memory unit='MiB'>64</memory>
        <os><type>hvm</type></os><devices><interface type='user'/></devices></domain>"""
    hypervisor.define_object("domain", xml_without_agent)
    before = hypervisor.run_virsh("dumpxml", "web")
    interfaces = [{"user": True, "waitForIp": True}]
    web = declare_resource("Domain", {"import": "web"}, running=True, networkInterfaces=interfaces)
    assert "only a guest agent can report" in deploy_program(stack, {"web": web}, fails=True)
    assert hypervisor.run_virsh("dumpxml", "web") == before
