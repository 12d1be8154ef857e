//! The inputs of pulumi-libvirt 0.5.4 whose name or syntax differs in this provider.

use pulumi_provider::{PathSegment, ValidationFailure};

const XSLT_ADVICE: &str = "remove it, and what it added stays; for new machines, use `extraXml`";

/// Rows of resource, legacy property path without indices, and advice. `docs/switching-providers.md` has each row
/// verbatim.
const LEGACY_INPUTS: &[(&str, &str, &str)] = &[
    ("Domain", "memory", "write the MiB with their unit, as in `512MiB`"),
    ("Domain", "cloudinit", "write `cloudInitDiskId`"),
    ("Domain", "coreosIgnition", "write `ignitionId`, or `combustionId` for a Combustion"),
    ("Domain", "fwCfgName", "remove it; `ignitionId` and `combustionId` each know theirs"),
    ("Domain", "cmdlines", "write `cmdline`, as the one string that `virsh dumpxml` shows"),
    ("Domain", "bootDevices", "write `bootOrder`, as in `[\"hd\", \"network\"]`"),
    ("Domain", "firmware", "write `efi` in place of the path"),
    ("Domain", "nvram.file", "remove it; the machine keeps its NVRAM"),
    ("Domain", "qemuAgent", "remove it; the agent is asked whenever it answers"),
    ("Domain", "emulator", "remove it; the machine keeps its emulator"),
    ("Domain", "metadata", "remove it; for new metadata, use `extraXml`"),
    ("Domain", "xml", XSLT_ADVICE),
    ("Domain", "disks.scsi", "write `bus: \"scsi\"`"),
    ("Domain", "disks.url", "write `network`, with `protocol`, `hosts` and `name`"),
    ("Domain", "networkInterfaces.waitForLease", "write `waitForIp`"),
    ("Domain", "networkInterfaces.vepa", "write `macvtap`; the interface keeps its mode"),
    ("Domain", "networkInterfaces.passthrough", "write `macvtap`; the interface keeps its mode"),
    ("Domain", "consoles.type", "write here what `targetType` was: `serial` or `virtio`"),
    ("Domain", "consoles.targetType", "write `type`"),
    ("Domain", "consoles.targetPort", "remove it; consoles are numbered in order"),
    ("Domain", "consoles.sourcePath", "remove it; for a copy of the output, use `logFile`"),
    ("Domain", "consoles.sourceHost", "remove it; the console keeps its address"),
    ("Domain", "consoles.sourceService", "remove it; the console keeps its port"),
    ("Domain", "filesystems.accessmode", "write `accessMode`"),
    ("Domain", "filesystems.readonly", "write `readOnly`, which is false unless it is set"),
    ("Domain", "graphics.listenAddress", "write `listen` if `listenType` was `address`, and else remove it"),
    ("Domain", "graphics.listenType", "remove it; `listen` sets an address"),
    ("Domain", "graphics.autoport", "remove it; the port is automatic unless `port` is set"),
    ("Domain", "graphics.websocket", "remove it; the machine keeps its port"),
    ("Domain", "video.type", "write `model`"),
    ("Domain", "tpm.backendType", "remove it; a TPM with `device` is passed through"),
    ("Domain", "tpm.backendDevicePath", "write `device`"),
    ("Domain", "tpm.backendVersion", "write `version`"),
    ("Domain", "tpm.backendEncryptionSecret", "remove it; the TPM keeps its secret"),
    ("Domain", "tpm.backendPersistentState", "remove it; the TPM keeps that setting"),
    ("Network", "mode", "write `isolated` for `none`"),
    ("Network", "dns.hosts.hostname", "write `hostnames`, a list with all names of the address"),
    ("Network", "dns.srvs.port", "write a number"),
    ("Network", "dns.srvs.priority", "write a number"),
    ("Network", "dns.srvs.weight", "write a number"),
    ("Network", "dnsmasqOptions", "write a list of lines, as in `[\"dhcp-option=42,10.0.0.1\"]`"),
    ("Network", "xml", XSLT_ADVICE),
    ("Pool", "target", "write its `path` at the top"),
    ("Pool", "source.devices", "write a list of paths"),
    ("Pool", "allocation", "remove it"),
    ("Pool", "available", "remove it; the output is `availableBytes`"),
    ("Pool", "capacity", "remove it; the output is `capacityBytes`"),
    ("Pool", "xml", XSLT_ADVICE),
    ("Volume", "size", "write the bytes with their unit, as in `1073741824B` or `1GiB`"),
    ("Volume", "format", "write `raw` for `iso`"),
    ("Volume", "baseVolumeName", "write `baseVolumeId`, as `pool/name`"),
    ("Volume", "baseVolumePool", "write `baseVolumeId`, as `pool/name`"),
    ("Volume", "xml", XSLT_ADVICE),
];

/// Adds the advice to `failure` if its path is a legacy input.
pub fn add_legacy_advice(resource: &str, failure: &mut ValidationFailure) {
    let fields = failure.path.as_segments().iter().filter_map(|segment| match segment {
        PathSegment::Field(name) => Some(name.as_str()),
        PathSegment::Index(_) => None,
    });
    let path = fields.collect::<Vec<_>>().join(".");
    let Some((.., advice)) =
        LEGACY_INPUTS.iter().find(|(kind, legacy_path, _)| *kind == resource && *legacy_path == path)
    else {
        return;
    };
    if failure.reason.starts_with("is not an input") {
        failure.reason = format!("is an input of pulumi-libvirt 0.5; {advice}");
    } else if ["must be", "needs a unit"].iter().any(|prefix| failure.reason.starts_with(prefix)) {
        failure.reason += &format!(". Coming from pulumi-libvirt 0.5, {advice}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LibvirtProvider;
    use pulumi_provider::testing::map;
    use pulumi_provider::{NamingStrategy, Provider, run_without_engine};

    #[test]
    fn legacy_input_fails_with_advice() {
        let inputs =
            map!({"host": "kvm1", "cloudinit": "x", "disks": [{"file": "/a", "scsi": true}], "memory": "lots"});
        let package = LibvirtProvider::default();
        let domain = package.get_resource_type("libvirt:index/domain:Domain").unwrap();
        let checked = run_without_engine(|context| {
            domain.check_resource(context, None, inputs, NamingStrategy::Enforced("a".into()))
        })
        .unwrap();
        let reasons: Vec<_> =
            checked.failures.iter().map(|failure| failure.reason.rsplit("0.5").next().unwrap()).collect();
        let memory_advice = ", write the MiB with their unit, as in `512MiB`";
        assert_eq!(reasons, ["; write `cloudInitDiskId`", memory_advice, "; write `bus: \"scsi\"`"]);
    }

    #[test]
    fn guide_lists_every_legacy_input() {
        let guide = include_str!("../../../docs/switching-providers.md");
        for (resource, legacy_path, advice) in LEGACY_INPUTS {
            let row = format!("| {resource} | `{legacy_path}` | {advice} |");
            assert!(guide.contains(&row), "{row}");
        }
    }
}
