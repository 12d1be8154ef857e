import * as pulumi from "@pulumi/pulumi";
import * as libvirt from "pulumi-libvirt-native";

const debian = "https://cloud.debian.org/images/cloud/trixie/latest";
const config = new pulumi.Config();
// `cloneFrom` needs a full URI, such as qemu+ssh://ops@kvm1/system.
const host = config.require("host");
const backupHost = config.require("backupHost");
const today = config.get("date") ?? new Date().toISOString().slice(0, 10);
const backupCount = 7;

const image = new libvirt.Volume("debian", {
  host,
  source: config.get("imageUrl") ?? `${debian}/debian-13-genericcloud-amd64.qcow2`,
  checksum: config.get("sumsUrl") ?? `${debian}/SHA512SUMS`,
});
const root = new libvirt.Volume("db", { host, baseVolumeId: image.id, size: "20GiB" });
const seed = new libvirt.CloudInitDisk("db", {
  host,
  userData: `#cloud-config
hostname: db
ssh_authorized_keys:
  - ${config.require("sshKey")}
`,
});
const net = new libvirt.Network("backups", { host, addresses: ["10.20.0.0/24"] });
const db = new libvirt.Domain("db", {
  host,
  memory: "512MiB",
  disks: [{ volumeId: root.id }],
  networkInterfaces: [{ networkId: net.id, waitForIp: true }],
  cloudInitDiskId: seed.id,
});

// Set `snapshot` before an upgrade, and remove it afterwards. Setting `revert` undoes the upgrade.
const snapshotName = config.get("snapshot");
const snapshot =
  snapshotName === undefined
    ? undefined
    : new libvirt.DomainSnapshot(snapshotName, {
        host,
        domainId: db.id,
        name: snapshotName,
        description: "Before an upgrade",
        revertTrigger: config.get("revert"),
      });

const prefix = `${pulumi.getStack()}-db-`;

/** The dates of the complete backups. The host is asked, so a missed night leaves only a gap. */
async function listBackupDates(): Promise<string[]> {
  const { volumes } = await libvirt.listVolumes({ host: backupHost, pool: "default" });
  return volumes
    .filter((volume) => volume.name.startsWith(prefix) && !volume.incomplete)
    .flatMap((volume) => volume.name.slice(prefix.length).match(/^[\d-]{10}(?=\.qcow2$)/) ?? []);
}

function declareBackup(date: string, expiresNext: boolean): libvirt.Volume {
  const isNew = date === today;
  return new libvirt.Volume(
    `db-${date}`,
    {
      host: backupHost,
      name: `${prefix}${date}.qcow2`,
      // An older backup has no source, so no run can create it again from today's data.
      cloneFrom: isNew ? pulumi.interpolate`${host}#${root.id}` : undefined,
      // Lets the run that adds a backup delete this one, which would otherwise look like a rename.
      disposable: expiresNext,
    },
    { ignoreChanges: ["cloneFrom"], dependsOn: isNew ? [db] : [] },
  );
}

async function declareBackups(): Promise<pulumi.Output<string>[]> {
  const dates = [...new Set([...(await listBackupDates()), today])].sort().slice(-backupCount);
  if (dates.at(-1) !== today) {
    throw new Error(`there is a backup of ${dates.at(-1)}, and today is ${today}; check the clock`);
  }
  return dates.map((date, index) => declareBackup(date, index === dates.length - backupCount).id);
}

export const ip = db.ipAddress;
export const snapshotCreatedAt = snapshot?.createdAt;
export const backups = declareBackups();
