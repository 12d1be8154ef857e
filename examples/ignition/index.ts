import * as pulumi from "@pulumi/pulumi";
import * as libvirt from "pulumi-libvirt-native";

// The current release and its digest: https://builds.coreos.fedoraproject.org/streams/stable.json
const release = "44.20260829.3.1";
const digest = "sha256:a0aa13c4c88519c9c3ee6a16101f84c9f4184fc4eb1e687779b31177e540c12e";
const builds = "https://builds.coreos.fedoraproject.org/prod/streams/stable/builds";
const coreos = `${builds}/${release}/x86_64/fedora-coreos-${release}-qemu.x86_64.qcow2.xz`;
const config = new pulumi.Config();

const tag = "share";
const mountUnit = `[Mount]
What=${tag}
Where=/var/mnt/share
Type=9p
Options=trans=virtio,version=9p2000.L,ro

[Install]
WantedBy=multi-user.target
`;
const setup = new libvirt.Ignition("node", {
  content: JSON.stringify({
    ignition: { version: "3.3.0" },
    passwd: { users: [{ name: "core", sshAuthorizedKeys: [config.require("sshKey")] }] },
    systemd: { units: [{ name: "var-mnt-share.mount", enabled: true, contents: mountUnit }] },
  }),
});

// The image is decompressed during the upload.
const image = new libvirt.Volume("coreos", {
  source: config.get("imageUrl") ?? coreos,
  checksum: config.get("checksum") ?? digest,
});
const root = new libvirt.Volume("node", { baseVolumeId: image.id, size: "20GiB" });
const net = new libvirt.Network("coreos", { addresses: ["10.21.0.0/24"] });
const node = new libvirt.Domain("node", {
  memory: "2GiB",
  disks: [{ volumeId: root.id }],
  networkInterfaces: [{ networkId: net.id, waitForIp: true }],
  filesystems: [{ driver: "9p", source: config.require("folder"), target: tag, readOnly: true }],
  ignitionId: setup.id,
});

export const ip = node.ipAddress;
