import * as pulumi from "@pulumi/pulumi";
import * as libvirt from "pulumi-libvirt-native";

const debian = "https://cloud.debian.org/images/cloud/trixie/latest";
const config = new pulumi.Config();
const nodes = { node1: "10.18.0.11", node2: "10.18.0.12", node3: "10.18.0.13" };
const domain = "cluster.internal";

const image = new libvirt.Volume("debian", {
  source: config.get("imageUrl") ?? `${debian}/debian-13-genericcloud-amd64.qcow2`,
  checksum: config.get("sumsUrl") ?? `${debian}/SHA512SUMS`,
});
const net = new libvirt.Network("cluster", {
  addresses: ["10.18.0.0/24"],
  domain,
  // Other guests get addresses above those of the nodes.
  dhcp: { ranges: [{ start: "10.18.0.100", end: "10.18.0.199" }] },
  dns: { localOnly: true, hosts: [{ ip: nodes.node1, hostnames: [`api.${domain}`] }] },
});

function node(name: string, address: string): libvirt.Domain {
  const root = new libvirt.Volume(name, { baseVolumeId: image.id, size: "20GiB" });
  const seed = new libvirt.CloudInitDisk(name, {
    userData: `#cloud-config
hostname: ${name}
ssh_authorized_keys:
  - ${config.require("sshKey")}
`,
  });
  return new libvirt.Domain(name, {
    memory: "1GiB",
    autostart: true,
    disks: [{ volumeId: root.id }],
    // The address and the name are reserved before the first boot, and released with the node.
    networkInterfaces: [{ networkId: net.id, addresses: [address], hostname: name, waitForIp: true }],
    cloudInitDiskId: seed.id,
  });
}

export const ips = Object.fromEntries(
  Object.entries(nodes).map(([name, address]) => [name, node(name, address).ipAddress]),
);
