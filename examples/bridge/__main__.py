"""VMs on an existing host bridge."""

import pulumi
import pulumi_libvirt_native as libvirt

DEBIAN = "https://cloud.debian.org/images/cloud/trixie/latest"
config = pulumi.Config()

# An external DHCP server assigns the addresses, so libvirt must query the guest agent.
USER_DATA = f"""#cloud-config
ssh_authorized_keys:
  - {config.require("sshKey")}
packages: [qemu-guest-agent]
runcmd:
  - systemctl start --no-block qemu-guest-agent
"""

image = libvirt.Volume(
    "debian",
    source=config.get("imageUrl") or f"{DEBIAN}/debian-13-genericcloud-amd64.qcow2",
    checksum=config.get("sumsUrl") or f"{DEBIAN}/SHA512SUMS",
)

for name in config.get_object("names") or ["app", "db"]:
    root = libvirt.Volume(name, base_volume_id=image.id, size="20GiB")
    seed = libvirt.CloudInitDisk(name, user_data=f"{USER_DATA}hostname: {name}\n")
    machine = libvirt.Domain(
        name,
        memory="1GiB",
        disks=[{"volume_id": root.id}],
        network_interfaces=[{"bridge": config.get("bridge") or "br0", "wait_for_ip": True}],
        cloud_init_disk_id=seed.id,
    )
    pulumi.export(name, machine.ip_address)
