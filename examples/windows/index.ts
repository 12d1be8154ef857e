import * as pulumi from "@pulumi/pulumi";
import * as libvirt from "pulumi-libvirt-native";

const virtio = "https://fedorapeople.org/groups/virt/virtio-win/direct-downloads/stable-virtio";
const config = new pulumi.Config();

const installer = new libvirt.Volume("installer", { source: config.require("installer") });
const drivers = new libvirt.Volume("drivers", {
  source: config.get("driversUrl") ?? `${virtio}/virtio-win.iso`,
});
const system = new libvirt.Volume("windows", { size: "80GiB" });
const net = new libvirt.Network("windows", { addresses: ["10.22.0.0/24"] });

const windows = new libvirt.Domain("windows", {
  // UEFI with Secure Boot, a TPM, VNC, and a disk and a network card that need no extra driver.
  guestOs: "windows",
  memory: "4GiB",
  // Windows 11 requires two cores, and its editions use only one or two sockets.
  cpu: { topology: { sockets: 1, cores: 2, threads: 1 } },
  disks: [
    { volumeId: system.id },
    { volumeId: installer.id, device: "cdrom" },
    { volumeId: drivers.id, device: "cdrom" },
  ],
  networkInterfaces: [{ networkId: net.id }],
  // Installing updates can delay a shutdown.
  shutdownTimeout: "10m",
});

export const name = windows.name;
export const vncPort = windows.graphicsPort;
