"""Firmware, TPMs, Windows machines and other architectures."""

import pytest

from lab.programs import (
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    format_urn,
    get_resource_states,
    import_resources,
    set_properties,
)

pytestmark = [pytest.mark.no_dhcp_ping, pytest.mark.version_dependent]


def get_qemu_command_line(hypervisor, name):
    """Returns the command line of the QEMU process of the domain `name`."""
    pid = hypervisor.get_path(f"/run/libvirt/qemu/{name}.pid").read_text()
    return hypervisor.run_command("cat", f"/proc/{pid}/cmdline").replace("\0", " ")


def declare_domain_without_os(**properties):
    """Declares a domain with no boot device and `shutdownTimeout` 0, so it stops immediately."""
    return declare_resource("Domain", **{"memory": "128MiB", "shutdownTimeout": "0s"} | properties)


def test_nvram_and_tpm_state_survive_updates_and_are_deleted_with_domain(stack, hypervisor):
    web = declare_domain_without_os(name="web", secureBoot=True, tpm={}, running=True)
    deploy_program(stack, {"web": web})
    arguments = get_qemu_command_line(hypervisor, "web")
    assert "OVMF_CODE_4M.ms.fd" in arguments
    assert "tpm-crb" in arguments
    nvram_path = hypervisor.get_path(
        hypervisor.get_xml("domain", "web", inactive=False).findtext("os/nvram")
    )
    tpm_state_path = hypervisor.get_path(
        f"/var/lib/libvirt/swtpm/{get_resource_states(stack)['web']['id']}/tpm2/tpm2-00.permall"
    )

    set_properties(web, running=False)
    deploy_program(stack, {"web": web})
    # This offset is past the variables, in an NVRAM region that the firmware does not write.
    with nvram_path.open("r+b") as file:
        file.seek(200_000)
        file.write(b"marked")
    tpm_state = tpm_state_path.read_bytes()
    set_properties(web, name="renamed", vcpu=2, cpu={"model": "Nehalem"}, watchdog={})
    deploy_program(stack, {"web": web})
    assert tpm_state_path.read_bytes() == tpm_state
    set_properties(web, running=True)
    deploy_program(stack, {"web": web})
    live_nvram_path = hypervisor.get_xml("domain", "renamed", inactive=False).findtext("os/nvram")
    assert hypervisor.get_path(live_nvram_path).read_bytes()[200_000:200_006] == b"marked"
    deploy_program(
        stack, {"web": web, "same_name": declare_domain_without_os(name="web", firmware="efi")}
    )
    assert (
        hypervisor.get_xml("domain", "web", inactive=False).findtext("os/nvram") != live_nvram_path
    )
    stack.assert_clean()

    stack.run_destroy()
    assert list(nvram_path.parent.iterdir()) == []
    assert not tpm_state_path.exists()


def test_nvram_template_is_copied_once_and_secure_boot_requires_replacement(stack, hypervisor):
    template = "/var/lib/libvirt/images/template.fd"
    hypervisor.run_command("cp", "/usr/share/OVMF/OVMF_VARS_4M.fd", template)
    with hypervisor.get_path(template).open("r+b") as file:
        file.seek(200_000)
        file.write(b"marked")
    web = declare_domain_without_os(name="web", nvram={"template": template})
    deploy_program(stack, {"web": web})
    nvram_path = hypervisor.get_xml("domain", "web", inactive=False).findtext("os/nvram")
    assert nvram_path != template
    assert hypervisor.get_path(nvram_path).read_bytes()[200_000:200_006] == b"marked"
    stack.assert_clean()

    assert "would abandon" in deploy_program(
        stack, {"web": declare_domain_without_os(name="web", firmware="bios")}, fails=True
    )
    set_properties(web, nvram=None, secureBoot=True)
    error_output = deploy_program(stack, {"web": web}, fails=True)
    assert f"pulumi up --replace {format_urn('Domain', 'web')}" in error_output
    web["options"] = {"deleteBeforeReplace": True}
    deploy_program(stack, {"web": web}, "--replace", format_urn("Domain", "web"))
    assert "OVMF_CODE_4M.ms.fd" in get_qemu_command_line(hypervisor, "web")
    assert hypervisor.get_path(template).exists()
    stack.assert_clean()


def test_defaults_depend_on_guest_os_and_arch(stack, hypervisor):
    devices = {"networkInterfaces": [{"networkId": "${net.id}"}], "cloudInitDiskId": "${seed.id}"}
    machines = {
        "windows": declare_domain_without_os(guestOs="windows", memory=None),
        "arm": declare_domain_without_os(arch="aarch64", graphics={}),
        "old": declare_domain_without_os(machine="pc", firmware="efi"),
    }
    resources = {"net": declare_isolated_network(), "seed": declare_resource("CloudInitDisk")}
    for name, machine in machines.items():
        set_properties(
            machine,
            name=name,
            disks=[{"volumeId": f"${{{name}-disk.id}}"}, {"device": "cdrom"}],
            **devices,
        )
        resources |= {name: machine, f"{name}-disk": declare_resource("Volume", size="8MiB")}
    deploy_program(stack, resources)
    expected = {
        "windows": [
            "q35",
            "OVMF_CODE_4M.ms.fd",
            "tpm-crb",
            "-smp 2",
            "ide-hd",
            "e1000e",
            "hv-relaxed",
            "base=localtime",
            "-vnc 127.0.0.1:",
            "usb-tablet",
            '"ide-cd","bus":"ide.5"',
        ],
        "arm": [
            "qemu-system-aarch64",
            "virt-",
            "AAVMF_CODE",
            "virtio-blk-pci",
            "scsi-cd",
            "virtio-gpu",
        ],
        "old": ["pc-i440fx", "OVMF_CODE", "ide-cd", "scsi-cd"],
    }
    for name, fragments in expected.items():
        arguments = get_qemu_command_line(hypervisor, name)
        assert [fragment for fragment in fragments if fragment not in arguments] == [], name
    assert hypervisor.get_xml("domain", "windows", inactive=False).findtext("memory") == str(
        4 << 20
    )
    stack.assert_clean()

    stack.run_pulumi("state", "delete", "--all", "--yes")
    imported = import_resources(stack, "Domain", {name: name for name in machines})
    windows = imported["windows"]["properties"]
    assert {key: windows[key] for key in ("guestOs", "secureBoot", "graphics")} == {
        "guestOs": "windows",
        "secureBoot": True,
        "graphics": {},
    }
    stack.assert_clean()


def test_conflicting_machine_inputs_fail_validation(stack):
    domain = declare_stopped_domain(
        vcpu=8,
        maxVcpu=4,
        maxMemory="32MiB",
        cpu={
            "mode": "maximum",
            "model": "EPYC",
            "topology": {"cores": 3},
            "pinning": [{"vcpu": 3, "cpus": "0"}],
        },
        memoryBacking={"pageSize": "2MiB", "shared": False},
        firmware="bios",
        secureBoot=True,
        bootOrder=["hd", "hd"],
        graphics={"password": "far too long"},
        filesystems=[{"source": "/srv", "target": "srv", "driver": "virtiofs"}],
        hostDevices=[{}, {"usb": "046d:c52b", "rom": False}],
        networkInterfaces=[
            {"user": True, "addresses": ["10.0.0.1"], "linkUp": False, "waitForIp": True},
            {"user": True, "bandwidth": {"inbound": {"average": "1MiB"}}},
            {"macvtap": "eth0", "filter": "clean-traffic"},
        ],
    )
    error_output = deploy_program(stack, {"web": domain}, fails=True)
    expected_errors = [
        "vcpu 8 is above maxVcpu 4",
        "memory 64MiB is above maxMemory 32MiB",
        "cpu.model: cannot be set in the mode `maximum`",
        "cpu.topology: gives 3 vCPUs",
        "cpu.pinning[0].vcpu: exceeds the highest vCPU index",
        "memoryBacking.pageSize: applies only to huge pages",
        "needs UEFI",
        "bootOrder[1]: shares",
        "graphics.password: can have at most 8 bytes",
        "filesystems[0].driver: needs shared memory",
        "hostDevices[0]: names no device",
        "hostDevices[1].rom: is only for",
        "networkInterfaces[0].addresses: needs a libvirt network",
        "since `linkUp` is false",
        "networkInterfaces[1].bandwidth: does not work",
        "networkInterfaces[2].filter: does not work",
    ]
    assert [message for message in expected_errors if message not in error_output] == []
    assert domain["properties"]["graphics"]["password"] not in error_output


def test_only_hot_pluggable_changes_are_classified_as_live(stack, hypervisor):
    def create_disk(name, **settings):
        hypervisor.run_command("truncate", "--size=1M", f"/run/{name}")
        return {"file": f"/run/{name}", "format": "raw", "bus": "scsi"} | settings

    macvtap_network = declare_resource(
        "Network", mode="macvtap", forwardDevices=["lo"], running=False
    )
    nic, seed = {"networkId": "${net.id}"}, "${seed.id}"
    web = declare_domain_without_os(
        name="web", maxMemory="256MiB", graphics={}, cloudInitDiskId=seed
    )
    drive = {"device": "cdrom", "bus": "scsi", "target": "sdd"}
    set_properties(web, disks=[create_disk("a", target="sda"), drive], networkInterfaces=[nic])
    resources = {
        "net": declare_isolated_network(),
        "tap": macvtap_network,
        "seed": declare_resource("CloudInitDisk"),
    }
    deploy_program(stack, resources | {"web": web})

    # With no guest OS, SCSI hot-unplug still succeeds, and a restart would not resize the balloon.
    swapped = [
        create_disk("b", target="sdb"),
        drive | create_disk("iso", ioTune={"totalIopsSec": 5}),
    ]
    set_properties(web, disks=swapped, memory="192MiB", restartPolicy="fail", shutdownTimeout="5s")
    assert "until a balloon driver runs" in deploy_program(stack, resources | {"web": web})
    block_list = hypervisor.run_virsh("domblklist", "web").split()
    assert block_list[:4] == ["sdb", "/run/b", "sdd", "/run/iso"]

    set_properties(web, cloudInitDiskId=None, graphics={"password": "first"}, restartPolicy="defer")
    set_properties(web, shutdownTimeout="0s")
    deploy_program(stack, resources | {"web": web})
    nics = [{"networkId": "${tap.id}"}, nic | {"model": "rtl8139", "mac": "52:54:00:aa:00:01"}]
    for change, reasons in [
        (
            {"disks": [*swapped, create_disk("c")], "graphics": {"password": "second"}},
            ["devices differ from its persistent definition", "only if it starts with one"],
        ),
        (
            {"disks": [*swapped, {"device": "cdrom", "bus": "scsi"}], "cloudInitDiskId": seed},
            ["an empty drive cannot be hot-plugged", "it adds a drive"],
        ),
        ({"networkInterfaces": nics[:1]}, ["that network has no bridge"]),
        ({"networkInterfaces": [nic, nics[1]]}, ["no slot for a model older than PCIe"]),
    ]:
        edited = declare_resource("Domain", **web["properties"] | change)
        stack.write_program(resources | {"web": edited})
        preview = stack.run_preview()
        assert [reason for reason in reasons if reason not in preview] == []


def test_added_devices_are_not_matched_to_extra_xml_devices(stack, hypervisor):
    extra_xml = """<domain><devices>
      <disk type='block'><source dev='/dev/extra'/><target dev='vda'/></disk>
      <interface type='user'><model type='virtio'/></interface>
      <graphics type='spice'/>
    </devices></domain>"""
    web = declare_stopped_domain(
        name="web", extraXml=extra_xml, disks=[{"blockDevice": "/dev/one"}]
    )

    def deploy_and_get_devices():
        deploy_program(stack, {"web": web})
        persistent_xml = hypervisor.get_xml("domain", "web")
        return (
            {source.get("dev") for source in persistent_xml.iterfind("devices/disk/source")},
            [mac.get("address") for mac in persistent_xml.iterfind("devices/interface/mac")],
        )

    disks, [extra_mac] = deploy_and_get_devices()
    assert disks == {"/dev/extra", "/dev/one"}
    set_properties(web, networkInterfaces=[{"user": True}])
    _, [declared_mac, second_mac] = deploy_and_get_devices()
    assert second_mac == extra_mac
    set_properties(web, extraXml=None)
    assert deploy_and_get_devices() == ({"/dev/one"}, [declared_mac])
