"""A VM with an iSCSI disk and a block device."""

import pulumi
import pulumi_libvirt_native as libvirt

DEBIAN = "https://cloud.debian.org/images/cloud/trixie/latest"
config = pulumi.Config()

image = libvirt.Volume(
    "debian",
    source=config.get("imageUrl") or f"{DEBIAN}/debian-13-genericcloud-amd64.qcow2",
    checksum=config.get("sumsUrl") or f"{DEBIAN}/SHA512SUMS",
)
root = libvirt.Volume("db", base_volume_id=image.id, size="20GiB")
net = libvirt.Network("storage", addresses=["10.20.0.0/24"])
seed = libvirt.CloudInitDisk(
    "db", user_data=f"#cloud-config\nssh_authorized_keys:\n  - {config.require('sshKey')}\n"
)

# The hypervisor stores the CHAP password, and QEMU logs in to the target itself.
chap = libvirt.Secret(
    "chap",
    usage={"type": libvirt.SecretUsageType.ISCSI, "name": "db"},
    value=config.require_secret("chapPassword"),
)
unit: libvirt.DomainDiskNetworkArgsDict = {
    "protocol": libvirt.DomainDiskProtocol.ISCSI,
    "hosts": [{"name": config.require("portal")}],
    "name": config.require("unit"),
    "auth": {"username": config.require("chapUser"), "secret_id": chap.id},
}

db = libvirt.Domain(
    "db",
    memory="2GiB",
    disks=[
        {"volume_id": root.id},
        # By their serials, the guest finds these as /dev/disk/by-id/virtio-data and virtio-log.
        {"network": unit, "serial": "data"},
        {"block_device": config.require("blockDevice"), "serial": "log"},
    ],
    network_interfaces=[{"network_id": net.id, "wait_for_ip": True}],
    cloud_init_disk_id=seed.id,
)

pulumi.export("ip", db.ip_address)
