"""A Debian VM that authorizes your SSH key."""

import pulumi
import pulumi_libvirt_native as libvirt

DEBIAN = "https://cloud.debian.org/images/cloud/trixie/latest"
config = pulumi.Config()

image = libvirt.Volume(
    "debian",
    source=config.get("imageUrl") or f"{DEBIAN}/debian-13-genericcloud-amd64.qcow2",
    checksum=config.get("sumsUrl") or f"{DEBIAN}/SHA512SUMS",
)
root = libvirt.Volume("web", base_volume_id=image.id, size="20GiB")
net = libvirt.Network("lab", addresses=["10.17.0.0/24"])
seed = libvirt.CloudInitDisk(
    "web",
    user_data=f"""#cloud-config
hostname: web
ssh_authorized_keys:
  - {config.require("sshKey")}
""",
)
web = libvirt.Domain(
    "web",
    vcpu=2,
    memory=config.get("memory") or "2GiB",
    max_memory="4GiB",  # The limit for live changes of memory.
    disks=[{"volume_id": root.id}],
    network_interfaces=[{"network_id": net.id, "wait_for_ip": True}],
    cloud_init_disk_id=seed.id,
)

pulumi.export("ip", web.ip_address)
