"""Every disk source type, verified from inside the guest."""

from urllib.parse import urlsplit

import pytest

from lab import HttpServer
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    get_resource_states,
    import_resources,
    set_properties,
)
from lab.storage import ISCSI_PORT, LOOPBACK, NBD_PORT, create_disk_pool, serve_iscsi, serve_nbd

pytestmark = pytest.mark.no_dhcp_ping

LOOPBACK_HOSTS = [{"name": LOOPBACK}]
OPEN_IQN, CHAP_IQN = "iqn.2021-10.test.lab:vm0123", "iqn.2021-10.test.lab:guarded"


def write_marked_disk(hypervisor, name, path=None):
    """Writes a raw disk on the hypervisor that starts with `name`, and returns its path."""
    path = path or f"/run/{name}"
    with hypervisor.get_path(path).open(
        "r+b" if hypervisor.get_path(path).exists() else "wb"
    ) as file:
        file.write(name.encode().ljust(MIB, b"\0"))
    return path


def build_network_disk(protocol, name, hosts=LOOPBACK_HOSTS, **options):
    return {"network": {"protocol": protocol, "name": name, "hosts": hosts} | options}


@pytest.fixture
def host_server(hypervisor):
    with HttpServer(hypervisor=hypervisor) as server:
        yield server


def test_guest_reads_marker_from_every_disk_type(stack, hypervisor, host_server):
    port = urlsplit(host_server.add_ranged_file("disk.raw", b"http".ljust(MIB, b"\0"))).port
    create_disk_pool(hypervisor)
    write_marked_disk(hypervisor, "overlay", f"{DEFAULT_POOL_PATH}/base")
    serve_iscsi(hypervisor, OPEN_IQN, write_marked_disk(hypervisor, "iscsi"))
    lun_paths = write_marked_disk(hypervisor, "chap"), write_marked_disk(hypervisor, "unit")
    serve_iscsi(hypervisor, CHAP_IQN, *lun_paths, chap={"lab": "hush-password"})
    serve_nbd(hypervisor, "export", write_marked_disk(hypervisor, "nbd"))
    auth = {"username": "lab", "secretId": "${chap.id}"}
    source = {
        "hosts": LOOPBACK_HOSTS,
        "devices": [CHAP_IQN],
        "initiator": f"{OPEN_IQN}-host",
        "auth": auth,
    }
    encrypted_inputs = {"format": "raw", "size": "1MiB", "encryption": {"secretId": "${key.id}"}}
    program = {
        "net": declare_isolated_network(),
        "chap": declare_resource(
            "Secret", usage={"type": "iscsi", "name": "lab"}, value="hush-password"
        ),
        "key": declare_resource("Secret", value="hush-phrase"),
        "san": declare_resource("Pool", name="san", type="iscsi-direct", source=source),
        "overlay": declare_resource("Volume", baseVolumeId="default/base"),
        "block": declare_resource("Volume", name="laba1", pool="block", size="1MiB"),
        "luks": declare_resource("Volume", name="luks", **encrypted_inputs),
    }
    deploy_program(stack, program)
    write_marked_disk(hypervisor, "block", "/dev/laba1")
    hypervisor.run_command(
        *("qemu-img", "convert", "-n", "--object", "secret,id=key,data=hush-phrase"),
        *(write_marked_disk(hypervisor, "luks"), "--target-image-opts"),
        f"driver=luks,key-secret=key,file.filename={DEFAULT_POOL_PATH}/luks",
    )
    hypervisor.run_virsh("pool-refresh", "default")

    disks = {
        "overlay": {"volumeId": "${overlay.id}", "discard": "unmap"},
        "block": {"volumeId": "${block.id}", "bus": "scsi", "cache": "none", "io": "native"},
        "luks": {"volumeId": "${luks.id}"},
        "iscsi": build_network_disk("iscsi", f"{OPEN_IQN}/1"),
        "chap": build_network_disk("iscsi", f"{CHAP_IQN}/1", auth=auth) | {"bus": "scsi"},
        "unit": {"volumeId": "${san.name}/unit:0:0:2"},
        "nbd": build_network_disk("nbd", "export", [{"name": LOOPBACK, "port": NBD_PORT}]),
        "http": build_network_disk("http", "/disk.raw", [{"name": LOOPBACK, "port": port}])
        | {"readOnly": True},
    }
    disk_inputs = [disk | {"serial": name} for name, disk in disks.items()]
    program["vm"] = declare_booting_domain(disks=disk_inputs)
    deploy_program(stack, program)
    guest_disks = hypervisor.get_guest_report(
        get_resource_states(stack)["vm"]["outputs"]["ipAddress"]
    )["disks"]
    actual = {
        d["serial"]: (bytes.fromhex(d["head"]).rstrip(b"\0"), d["sizeBytes"]) for d in guest_disks
    }
    assert actual == {name: (name.encode(), MIB) for name in disks}
    assert {disk["serial"] for disk in guest_disks if disk["name"].startswith("sd")} == {
        "block",
        "chap",
    }

    program["unit"] = declare_resource("Volume", {"import": "san/unit:0:0:2"})
    resources_by_error = {
        "are created on its target": declare_resource("Volume", pool="san", size="1MiB"),
        "a backing file must be a file or a device": declare_resource(
            "Volume", baseVolumeId="san/unit:0:0:1"
        ),
        "a second writer would corrupt it": declare_stopped_domain(disks=[disks["iscsi"]]),
        "pass one whose `usage.type` is `ceph`": declare_stopped_domain(
            disks=[build_network_disk("rbd", "a/b", auth=auth)]
        ),
    }
    invalid_resources = {
        f"f{n}": resource for n, resource in enumerate(resources_by_error.values())
    }
    output = deploy_program(stack, program | invalid_resources, "--continue-on-error", fails=True)
    assert [message for message in resources_by_error if message not in output] == [], output
    lun_volume = program.pop("unit")
    assert "only the target can delete it" in deploy_program(stack, program, fails=True)
    lun_volume["options"]["retainOnDelete"] = True
    deploy_program(stack, program | {"unit": lun_volume})
    stack.assert_clean()


def test_network_disks_and_io_tuning_support_read_update_and_import(stack, hypervisor):
    monitors = [{"name": LOOPBACK, "port": 3300}, {"name": "::1", "port": 6789}]
    tuning = {"cache": "directsync", "io": "io_uring", "discard": "unmap"}
    limits = {"totalBytesSec": "10MiB", "readIopsSec": 100}
    disks = [
        build_network_disk(
            "rbd", "vms/web", monitors, auth={"username": "lab", "secretId": "${ceph.id}"}
        ),
        build_network_disk(
            "iscsi", f"{OPEN_IQN}/1", [{"name": LOOPBACK, "port": ISCSI_PORT}], initiator=CHAP_IQN
        ),
        build_network_disk("https", "/a.iso", [{"name": LOOPBACK, "port": 8443}])
        | {"device": "cdrom"},
        {"volumeId": "${data.id}", "bus": "sata"},
        {"blockDevice": "/dev/labz", "bus": "scsi", "wwn": "5000c50015ea71ad", "ioTune": limits},
    ]
    disks[4] |= tuning
    program = {
        "ceph": declare_resource("Secret", usage={"type": "ceph", "name": "lab"}, value="aHVzaA=="),
        "data": declare_resource("Volume", name="data", size="1MiB"),
        "vm": declare_stopped_domain(name="vm", disks=disks),
    }
    deploy_program(stack, program)

    def find_disk_element(target, xpath):
        return hypervisor.get_xml("domain", "vm").find(f".//target[@dev='{target}']/../{xpath}")

    ceph_secret_id = get_resource_states(stack)["ceph"]["id"]
    assert find_disk_element("vda", "source/auth/secret").attrib == {
        "type": "ceph",
        "uuid": ceph_secret_id,
    }
    assert find_disk_element("sdb", "driver").get("type") == "qcow2"
    assert find_disk_element("sdc", "driver").attrib == {"name": "qemu", "type": "raw"} | tuning
    assert find_disk_element("sdc", "iotune/total_bytes_sec").text == str(10 * MIB)

    del disks[0]["network"]["auth"], disks[4]["ioTune"], disks[4]["io"]
    disks[1], disks[3] = (
        {"volumeId": "${data.id}"},
        build_network_disk("nbd", "b") | {"bus": "sata"},
    )
    disks[1]["target"], disks[3]["target"] = "vdb", "sdb"
    deploy_program(stack, program)
    assert [find_disk_element("vda", "source/auth"), find_disk_element("sdc", "iotune")] == [
        None,
        None,
    ]
    assert find_disk_element("vda", "source/host[2]").get("name") == "::1"
    assert [find_disk_element(target, ".").get("type") for target in ("vdb", "sdb")] == [
        "file",
        "network",
    ]
    assert [find_disk_element(target, "driver").get("type") for target in ("vdb", "sdb")] == [
        "qcow2",
        "raw",
    ]
    stack.assert_clean()

    # Legacy syntax: `auth` is a sibling of `source` and references the secret by its usage.
    define_domain(
        hypervisor,
        "theirs",
        f"""<disk type='network'><auth username='lab'><secret type='ceph' usage='lab'/></auth>
            <source protocol='rbd' name='vms/a'><host name='{LOOPBACK}'/></source>
            <target dev='vda'/><iotune><read_bytes_sec>10000000</read_bytes_sec></iotune></disk>""",
    )
    stack.run_pulumi("state", "delete", "--all", "--yes")
    stack.write_program({})
    program = import_resources(stack, "Domain", {"vm": "vm", "theirs": "theirs"})
    imported = {name: resource["properties"]["disks"] for name, resource in program.items()}
    assert [disk.get("network", {}).get("protocol") for disk in imported["vm"]].count(None) == 2
    assert imported["theirs"][0]["network"]["auth"] == {
        "username": "lab",
        "secretId": ceph_secret_id,
    }
    stack.assert_clean()

    imported["theirs"][0]["network"]["name"] = "vms/b"
    set_properties(program["theirs"], disks=imported["theirs"])
    stack.write_program(program)
    assert list(stack.get_planned_steps()["theirs"].diff) == ["disks[0].network.name"]
    stack.run_up()
    source = hypervisor.get_xml("domain", "theirs").find(".//disk/source")
    assert (source.get("name"), source.find("auth/secret").get("uuid")) == ("vms/b", ceph_secret_id)


def test_invalid_disk_inputs_are_rejected(stack):
    auth = {"username": "lab", "secretId": "0" * 32}
    disks_by_error = {
        "the target's IQN and the LUN": build_network_disk("iscsi", OPEN_IQN),
        "the Ceph pool and the image": build_network_disk("rbd", "web"),
        "exactly one server for `nbd`": build_network_disk("nbd", "a", []),
        "does nothing for `nbd`": build_network_disk("nbd", "b", auth=auth),
        "must be true for a disk on a web server": build_network_disk("http", "/a.raw"),
        "needs the `bus` `scsi` or `ide`": {"file": "/a", "wwn": "5000c50015ea71ad"},
        "can be `native` only with": {"file": "/b", "io": "native"},
        "the separate limits": {"file": "/c", "ioTune": {"totalIopsSec": 2, "readIopsSec": 1}},
    }
    output = deploy_program(
        stack, {"vm": declare_stopped_domain(disks=list(disks_by_error.values()))}, fails=True
    )
    assert [message for message in disks_by_error if message not in output] == [], output


@pytest.mark.parametrize(
    "disk",
    [
        {"volumeId": f"{DEFAULT_POOL_PATH}/base"},
        {"volumeId": "default/base"},
        {"file": f"{DEFAULT_POOL_PATH}/base", "format": "qcow2"},
    ],
    ids=["key", "name", "file"],
)
def test_backing_file_of_unlisted_overlay_is_not_attached_writable(disk, stack, hypervisor):
    create_command = ("qemu-img", "create", "-f", "qcow2")
    hypervisor.run_command(*create_command, f"{DEFAULT_POOL_PATH}/base", "1M")
    hypervisor.run_command(
        *create_command,
        "-F",
        "qcow2",
        "-b",
        f"{DEFAULT_POOL_PATH}/base",
        f"{DEFAULT_POOL_PATH}/overlay",
    )
    assert "is the backing file of the overlay" in deploy_program(
        stack, {"vm": declare_stopped_domain(disks=[disk])}, fails=True
    )
    deploy_program(stack, {"vm": declare_stopped_domain(disks=[disk | {"readOnly": True}])})
    stack.assert_clean()


def test_backing_file_of_rebased_volume_is_not_attached_writable(stack, hypervisor):
    for name in "base", "overlay":
        hypervisor.run_virsh("vol-create-as", "default", name, "1M", "--format=qcow2")
    base = f"{DEFAULT_POOL_PATH}/base"
    hypervisor.run_command(
        "qemu-img", "rebase", "-u", "-F", "qcow2", "-b", base, f"{DEFAULT_POOL_PATH}/overlay"
    )
    program = {"vm": declare_stopped_domain(disks=[{"volumeId": base}])}
    assert "is the backing file of the overlay" in deploy_program(stack, program, fails=True)
    deploy_program(
        stack, {"vm": declare_stopped_domain(disks=[{"volumeId": base, "readOnly": True}])}
    )
    stack.assert_clean()
