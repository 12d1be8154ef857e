import * as pulumi from "@pulumi/pulumi";
import * as libvirt from "pulumi-libvirt-native";

const debian = "https://cloud.debian.org/images/cloud/trixie/latest";
const config = new pulumi.Config();

const image = new libvirt.Volume("debian", {
  source: config.get("imageUrl") ?? `${debian}/debian-13-genericcloud-amd64.qcow2`,
  checksum: config.get("sumsUrl") ?? `${debian}/SHA512SUMS`,
});
const root = new libvirt.Volume("web", { baseVolumeId: image.id, size: "20GiB" });
const net = new libvirt.Network("lab", { addresses: ["10.17.0.0/24"] });
const seed = new libvirt.CloudInitDisk("web", {
  userData: `#cloud-config
hostname: web
ssh_authorized_keys:
  - ${config.require("sshKey")}
`,
});
const web = new libvirt.Domain("web", {
  vcpu: 2,
  memory: config.get("memory") ?? "2GiB",
  maxMemory: "4GiB", // The limit for live changes of memory.
  disks: [{ volumeId: root.id }],
  networkInterfaces: [{ networkId: net.id, waitForIp: true }],
  cloudInitDiskId: seed.id,
});

export const ip = web.ipAddress;
