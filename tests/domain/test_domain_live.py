"""Live changes to a running domain, verified from inside the guest."""

import pytest

from lab import Guest, wait_until
from lab.messages import DISK_UNPLUG, LIVE_CHANGE_REJECTED
from lab.networks import add_bridge
from lab.programs import (
    MIB,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    deploy_program,
    get_resource_states,
    set_properties,
)


def get_ip_address(stack, name="web"):
    return get_resource_states(stack)[name]["outputs"]["ipAddress"]


def wait_for_report(hypervisor, ip, select_value, expected):
    """Waits until `select_value(report)` equals `expected`, and returns that guest report."""
    reports = []

    def is_expected():
        reports.append(hypervisor.get_guest_report(ip, timeout=30))
        return select_value(reports[-1]) == expected

    try:
        wait_until(f"{expected}", is_expected, timeout=30)
    except TimeoutError as error:
        error.add_note(f"last value: {[select_value(report) for report in reports[-1:]]}")
        raise
    return reports[-1]


def summarize_hardware(report):
    return {
        "cpus": report["cpus"],
        "large": report["memoryBytes"] > 384 * MIB,
        "nics": len(report["nics"]),
        "disks": sorted(build_disk["serial"] for build_disk in report["disks"]),
    }


def get_pci_addresses(hypervisor, inactive):
    devices = hypervisor.get_xml("domain", "web", inactive).findall("devices/*")
    return {
        (device.findtext("serial") or device.find("mac").get("address")): device.find(
            "address"
        ).attrib
        for device in devices
        if device.tag in ("disk", "interface")
    }


def declare_volumes(*names):
    return {name: declare_resource("Volume", size="8MiB") for name in names}


def build_disk(name, **settings):
    return {"volumeId": f"${{{name}.id}}", "serial": name} | settings


def test_one_update_hot_plugs_vcpu_memory_nic_and_disks(stack, hypervisor):
    web = declare_booting_domain(
        name="web", vcpu=1, maxVcpu=4, maxMemory="512MiB", restartPolicy="fail"
    )
    resources = {"net": declare_isolated_network(), "web": web}
    deploy_program(stack, resources)
    ip, initial_hardware = (
        get_ip_address(stack),
        {"cpus": 1, "large": False, "nics": 1, "disks": []},
    )
    boot_id = wait_for_report(hypervisor, ip, summarize_hardware, initial_hardware)["bootId"]
    initial_properties = web["properties"]

    nics = [*initial_properties["networkInterfaces"], {"networkId": "${net.id}", "waitForIp": True}]
    disks = [build_disk("a"), build_disk("b"), build_disk("c", bus="scsi")]
    set_properties(web, vcpu=2, memory="512MiB", networkInterfaces=nics, disks=disks)
    stack.write_program(resources | declare_volumes("a", "b", "c"))
    preview = stack.run_preview()
    for path in ("vcpu", "memory", "networkInterfaces[1]", "disks[0]", "disks[2]"):
        assert f"{path}: live" in preview
    stack.run_up()
    expanded_hardware = {"cpus": 2, "large": True, "nics": 2, "disks": ["a", "b", "c"]}
    assert (
        wait_for_report(hypervisor, ip, summarize_hardware, expanded_hardware)["bootId"] == boot_id
    )
    assert get_pci_addresses(hypervisor, inactive=True) == get_pci_addresses(
        hypervisor, inactive=False
    )
    outputs = get_resource_states(stack)["web"]["outputs"]
    assert all(nic["ipAddresses"] for nic in outputs["networkInterfaces"])
    assert not outputs["restartPending"]
    stack.assert_clean()

    web["properties"] = initial_properties = initial_properties | {"vcpu": 2}
    deploy_program(stack, resources)
    assert (
        wait_for_report(hypervisor, ip, summarize_hardware, initial_hardware | {"cpus": 2})[
            "bootId"
        ]
        == boot_id
    )
    assert "volume" not in hypervisor.list_objects()

    for change, reason in [
        ({"vcpu": 8, "maxVcpu": None}, "vcpu 8 is above maxVcpu 4"),
        ({"vcpu": 1}, "an emulated guest cannot hot-unplug vCPUs"),
        ({"memory": "1GiB", "maxMemory": None}, "memory 1GiB is above maxMemory 512MiB"),
        ({"disks": [build_disk("a", bus="sata")]}, "SATA and IDE devices do not support hot-plug"),
        ({"networkInterfaces": [{"networkId": "${net.id}"}] * 12}, "too few free PCIe ports"),
    ]:
        edited = declare_resource("Domain", **initial_properties | change | {"restartPolicy": None})
        stack.write_program(resources | declare_volumes("a") | {"web": edited})
        assert reason in stack.run_preview()
    stack.write_program(resources)
    stack.assert_clean()


def test_interfaces_media_io_limits_and_title_update_live(stack, hypervisor, tmp_path):
    add_bridge(hypervisor, "br0")
    for name in ("one", "two"):
        (tmp_path / name).write_bytes(name.encode().ljust(MIB, b"\0"))
    second_nic = {"networkId": "${other.id}", "mac": "52:54:00:aa:00:02"}
    drive, data_disk = {"device": "cdrom", "bus": "scsi", "volumeId": "${one.id}"}, build_disk("a")
    web = declare_booting_domain(
        name="web", disks=[data_disk, drive], graphics={"password": "first"}, restartPolicy="fail"
    )
    web["properties"]["networkInterfaces"].append(second_nic)
    other_network = declare_resource(
        "Network", name="other", mode="isolated", bridge="otherbr", addresses=["10.18.0.0/24"]
    )
    media = {
        name: declare_resource("Volume", source=str(tmp_path / name)) for name in ("one", "two")
    }
    resources = (
        {"net": declare_isolated_network(), "other": other_network, "web": web}
        | media
        | declare_volumes("a")
    )
    deploy_program(stack, resources)
    ip = get_ip_address(stack)

    def get_cdrom_markers(report):
        return [
            bytes.fromhex(d["head"]).rstrip(b"\0") for d in report["disks"] if d["name"] == "sr0"
        ]

    def find_live_element(path):
        return hypervisor.get_xml("domain", "web", inactive=False).find(path)

    def get_second_nic_bridge():
        tap = find_live_element("devices/interface[2]/target").get("dev")
        return (
            hypervisor.run_command("readlink", f"/sys/class/net/{tap}/master")
            .strip()
            .rpartition("/")[2]
        )

    boot_id = wait_for_report(hypervisor, ip, get_cdrom_markers, [b"one"])["bootId"]
    assert get_resource_states(stack)["web"]["outputs"]["graphicsPort"] == 5900

    del second_nic["networkId"]
    second_nic |= {"bridge": "br0", "bandwidth": {"inbound": {"average": "1MiB"}}}
    drive["volumeId"] = "${two.id}"
    data_disk["ioTune"] = {"totalIopsSec": 100}
    set_properties(web, title="A title", autostart=True, graphics={"password": "second"})
    deploy_program(stack, resources)
    wait_for_report(hypervisor, ip, get_cdrom_markers, [b"two"])
    assert get_second_nic_bridge() == "br0"
    tap = find_live_element("devices/interface[2]/target").get("dev")
    assert f"dev {tap} parent 1: classid 1:1 htb rate 1024kbps" in hypervisor.run_command(
        "cat", "/run/tc.log"
    )
    assert "total_iops_sec : 100" in hypervisor.run_virsh("blkdeviotune", "web", "vda", "--live")
    assert hypervisor.run_virsh("desc", "web", "--title", "--live") == "A title"
    assert "passwd='second'" in hypervisor.run_virsh("dumpxml", "web", "--security-info")
    stack.assert_clean()

    del second_nic["bridge"], second_nic["bandwidth"], drive["volumeId"], data_disk["ioTune"]
    second_nic |= {"networkName": "${other.name}", "linkUp": False}
    deploy_program(stack, resources)
    assert wait_for_report(hypervisor, ip, get_cdrom_markers, [b""])["bootId"] == boot_id
    assert get_second_nic_bridge() == "otherbr"
    assert find_live_element("devices/interface[2]/link").get("state") == "down"
    assert find_live_element("devices/interface[2]/bandwidth") is None
    assert find_live_element("devices/disk[1]/iotune") is None

    # A device whose hot-plug fails is omitted from the persistent definition; other changes apply.
    del second_nic["linkUp"]
    set_properties(
        web, disks=[data_disk, drive, {"file": "/run/late.raw", "format": "raw", "serial": "late"}]
    )
    assert "/run/late.raw" in deploy_program(stack, resources, fails=True)
    assert len(hypervisor.get_xml("domain", "web").findall("devices/disk")) == 2
    assert find_live_element("devices/interface[2]/link").get("state") == "up"
    hypervisor.run_command("truncate", "--size=1M", "/run/late.raw")
    stack.run_up()
    assert (
        wait_for_report(
            hypervisor, ip, lambda report: "late" in summarize_hardware(report)["disks"], True
        )["bootId"]
        == boot_id
    )
    stack.assert_clean()


@pytest.mark.slow
def test_rejected_hot_unplug_applies_restart_policy(stack, hypervisor):
    web = declare_booting_domain(
        name="web", cmdline=f"{Guest().cmdline} acpiphp.disable=1", shutdownTimeout="1s"
    )
    set_properties(web, disks=[build_disk("a"), build_disk("b"), build_disk("c")])
    resources = {"net": declare_isolated_network(), "web": web} | declare_volumes("a", "b", "c")
    deploy_program(stack, resources)
    ip = get_ip_address(stack)
    boot_id = hypervisor.get_guest_report(ip)["bootId"]

    set_properties(web, disks=[build_disk("a"), build_disk("b")], restartPolicy="defer")
    output = deploy_program(stack, resources)
    assert LIVE_CHANGE_REJECTED in output
    assert f"{DISK_UNPLUG} vdc, so the change is deferred to its next start" in output
    assert get_resource_states(stack)["web"]["outputs"]["restartPending"]
    assert (
        wait_for_report(
            hypervisor, ip, lambda report: summarize_hardware(report)["disks"], ["a", "b", "c"]
        )["bootId"]
        == boot_id
    )

    hypervisor.run_virsh("destroy web; start web")
    stack.run_refresh()
    boot_id = hypervisor.get_guest_report(ip)["bootId"]
    set_properties(web, disks=[build_disk("a")], restartPolicy=None, shutdownTimeout="8s")
    assert f"{DISK_UNPLUG} vdb, so it is restarted" in deploy_program(stack, resources)
    assert (
        wait_for_report(
            hypervisor,
            get_ip_address(stack),
            lambda report: summarize_hardware(report)["disks"],
            ["a"],
        )["bootId"]
        != boot_id
    )
    stack.assert_clean()
