"""Volumes and seeds in a real Ceph pool, where libvirt supports neither upload nor download."""

import gzip

import pytest

from lab import Stack, run_command
from lab.ceph import MONITOR, CephCluster
from lab.libvirt_versions import SYSTEM_VERSION
from lab.programs import (
    MIB,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    deploy_program,
    set_properties,
)
from lab.volumes import declare_volume, generate_random_bytes

IMAGE = generate_random_bytes(MIB) + bytes(6 * MIB) + generate_random_bytes(MIB + 512, seed=1)


@pytest.mark.no_dhcp_ping
@pytest.mark.slow
def test_volumes_and_seeds_are_uploaded_through_qemu(hypervisors, tmp_path):
    hypervisor = hypervisors(libvirt_version=SYSTEM_VERSION)
    cluster = CephCluster(hypervisor)
    stack = Stack(tmp_path / "stack", hypervisor.uri)
    (stack.project / "raw").write_bytes(IMAGE)
    (stack.project / "packed").write_bytes(gzip.compress(IMAGE, 1))
    run_command(
        "qemu-img", "convert", "-fraw", "-Oqcow2", stack.project / "raw", stack.project / "qcow2"
    )
    auth = {"username": "admin", "secretId": "${key.id}"}
    pool = "${ceph.name}"
    images = {
        "raw": declare_volume("raw", pool=pool, source="raw", size="16MiB"),
        "packed": declare_volume("packed", pool=pool, source="packed"),
        "qcow2": declare_volume("qcow2", pool=pool, source="qcow2"),
        "clone": declare_volume("clone", pool=pool, cloneFrom="${qcow2.id}"),
    }
    source = {"hosts": [MONITOR], "name": "vms", "auth": auth}
    seed = declare_resource("CloudInitDisk", name="seed", pool=pool, userData="#first")
    resources = images | {
        "key": declare_resource(
            "Secret", usage={"type": "ceph", "name": "ceph"}, value=cluster.key
        ),
        "ceph": declare_resource("Pool", name="ceph", type="rbd", source=source),
        "seed": seed,
    }
    deploy_program(stack, resources)
    expected = dict.fromkeys(images, IMAGE) | {"raw": IMAGE.ljust(16 * MIB, b"\0")}
    assert [name for name in images if cluster.read_image(name) != expected[name]] == []

    set_properties(seed, userData="#second")
    resources["net"] = declare_isolated_network()
    disks = [{"volumeId": "${raw.id}"}]
    resources["web"] = declare_booting_domain(name="web", disks=disks, cloudInitDiskId="${seed.id}")
    deploy_program(stack, resources)
    report = hypervisor.get_guest_report(hypervisor.wait_for_address("web"))
    assert report["cidata"]["user-data"] == "#second"
    assert {disk["name"]: disk["head"] for disk in report["disks"]}["vda"] == IMAGE[:64].hex()
    stack.assert_clean()

    stack.run_destroy()
    assert cluster.run_program("rbd", "list", "vms") == ""
    assert hypervisor.list_objects() == {"pool": ["default"]}
