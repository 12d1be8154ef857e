import * as pulumi from "@pulumi/pulumi";
import * as libvirt from "pulumi-libvirt-native";

const debian = "https://cloud.debian.org/images/cloud/trixie/latest";
const config = new pulumi.Config();
// Every resource gets this value, so changing it moves all of them.
const host = config.require("host");
const migration = config.getObject<libvirt.types.input.DomainMigrationArgs>("migration");
const addresses = { web: "10.19.0.11", db: "10.19.0.12" };

const image = new libvirt.Volume("debian", {
  host,
  source: config.get("imageUrl") ?? `${debian}/debian-13-genericcloud-amd64.qcow2`,
  checksum: config.get("sumsUrl") ?? `${debian}/SHA512SUMS`,
});
const net = new libvirt.Network("drain", { host, addresses: ["10.19.0.0/24"] });

function createGuest(name: string, address: string): libvirt.Domain {
  const root = new libvirt.Volume(name, { host, baseVolumeId: image.id, size: "20GiB" });
  const seed = new libvirt.CloudInitDisk(name, {
    host,
    userData: `#cloud-config
hostname: ${name}
ssh_authorized_keys:
  - ${config.require("sshKey")}
`,
  });
  return new libvirt.Domain(name, {
    host,
    migration,
    memory: "512MiB",
    disks: [{ volumeId: root.id }],
    networkInterfaces: [{ networkId: net.id, addresses: [address], waitForIp: true }],
    cloudInitDiskId: seed.id,
  });
}

export const ips = Object.fromEntries(
  Object.entries(addresses).map(([name, address]) => [name, createGuest(name, address).ipAddress]),
);
