//! Versions of libvirt and QEMU, and the table of all rules that depend on the daemon's version.
//!
//! A rule belongs here only if the host's capabilities do not report it.

use anyhow::Result;
use virt::connect::Connect;

use super::Host;
use super::error::LibvirtResultExt;

/// Major, minor and patch.
pub type Version = [u32; 3];

/// The daemon versions that a rule applies to.
#[derive(Clone, Copy)]
pub struct VersionRange {
    pub first: Version,
    /// Exclusive.
    end: Version,
}

impl VersionRange {
    const fn from_bounds(first: Version, end: Version) -> Self {
        Self { first, end }
    }

    const fn from_start(first: Version) -> Self {
        Self::from_bounds(first, [u32::MAX; 3])
    }

    const fn from_end(end: Version) -> Self {
        Self::from_bounds([0; 3], end)
    }

    pub fn contains(self, version: Version) -> bool {
        (self.first..self.end).contains(&version)
    }
}

/// The daemon versions that the provider accepts. 7.7 is the first that validates network and pool definitions.
pub const SUPPORTED: VersionRange = VersionRange::from_start([7, 7, 0]);

/// A block copy can make each write of the guest wait for its destination.
pub const SYNCHRONOUS_BLOCK_COPY: VersionRange = VersionRange::from_start([8, 0, 0]);

/// With firmware autoselection, an undefine deletes the default NVRAM path of the domain's name, not the defined one.
pub const UNDEFINE_IGNORES_NVRAM_PATH: VersionRange = VersionRange::from_end([8, 1, 0]);

/// Firmware autoselection ignores `<nvram>` without a `<loader>`, and does not set `<loader secure='yes'>` itself.
pub const AUTOSELECTION_NEEDS_LOADER: VersionRange = VersionRange::from_end([8, 6, 0]);

/// An undefine accepts the flag that deletes the TPM state. Earlier versions always delete it.
pub const UNDEFINE_TPM_FLAG: VersionRange = VersionRange::from_start([8, 9, 0]);

/// The watchdog `itco` exists, and every q35 machine gets one.
pub const ITCO_WATCHDOG: VersionRange = VersionRange::from_start([9, 1, 0]);

/// Firmware is selected at each start, so the persistent definition has no NVRAM path.
pub const FIRMWARE_SELECTED_AT_START: VersionRange = VersionRange::from_end([9, 2, 0]);

/// Only an i440fx machine can have the watchdog `ib700`.
pub const IB700_NEEDS_I440FX: VersionRange = VersionRange::from_start([9, 3, 0]);

/// A hole in an upload can leak one of the connection's `max_client_requests` slots. When none is left, the daemon
/// stops reading from that connection.
pub const UPLOAD_HANGS_ON_HOLES: VersionRange = VersionRange::from_bounds([9, 6, 0], [10, 1, 0]);

/// A failed write in an upload, as to a full file system, can crash or hang the daemon.
pub const FAILED_UPLOAD_CRASHES_DAEMON: VersionRange = VersionRange::from_bounds([9, 6, 0], [12, 7, 0]);

/// A network that fails to start deletes the interface that has its bridge's name.
pub const FAILED_START_DELETES_BRIDGE: VersionRange = VersionRange::from_start([10, 8, 0]);

/// An update of a running interface attaches its tap device only if the bridge's name changes.
pub const UPDATE_SKIPS_SAME_BRIDGE: VersionRange = VersionRange::from_start([10, 8, 0]);

/// A range of QEMU's versions: it allocates the zeros that it copies to a disk without `discard`.
pub const QEMU_ALLOCATES_ZEROS: VersionRange = VersionRange::from_start([9, 1, 0]);

/// A live migration can make such a QEMU keep the holes of a raw file.
pub const MIGRATION_KEEPS_HOLES: VersionRange = VersionRange::from_start([10, 9, 0]);

/// An interface on a Linux bridge of the host can have a VLAN tag.
pub const TAGS_ON_BRIDGES: VersionRange = VersionRange::from_start([11, 0, 0]);

/// A virtiofs share can be read-only.
pub const READ_ONLY_VIRTIOFS: VersionRange = VersionRange::from_start([11, 0, 0]);

pub fn format_version([major, minor, patch]: Version) -> String {
    format!("{major}.{minor}.{patch}")
}

fn decode_version(number: u32) -> Version {
    [number / 1_000_000, number / 1000 % 1000, number % 1000]
}

/// The version of the libvirt client library in this process.
pub fn get_client_version() -> Result<Version> {
    Connect::version().add_context("read the version of libvirt's library").map(decode_version)
}

pub(super) fn query_daemon_version(connect: &Connect) -> Result<Version, virt::error::Error> {
    connect.lib_version().map(decode_version)
}

impl Host<'_> {
    /// The hypervisor type, such as `QEMU`.
    pub fn get_hypervisor_type(&self) -> Result<String> {
        self.call_libvirt("read the hypervisor type", |connect| connect.driver_type())
    }

    pub fn get_hypervisor_version(&self) -> Result<Version> {
        self.call_libvirt("read the hypervisor's version", |connect| connect.hyp_version()).map(decode_version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_changes_between_the_two_releases_at_its_boundary() {
        // A release that the rule applies to, and the adjacent one that it does not apply to.
        let boundaries = [
            (SUPPORTED, 7_007_000, 7_006_000),
            (SYNCHRONOUS_BLOCK_COPY, 8_000_000, 7_010_000),
            (UNDEFINE_IGNORES_NVRAM_PATH, 8_000_000, 8_001_000),
            (AUTOSELECTION_NEEDS_LOADER, 8_005_000, 8_006_000),
            (UNDEFINE_TPM_FLAG, 8_009_000, 8_008_000),
            (QEMU_ALLOCATES_ZEROS, 9_001_000, 9_000_000),
            (MIGRATION_KEEPS_HOLES, 10_009_000, 10_008_000),
            (FIRMWARE_SELECTED_AT_START, 9_001_000, 9_002_000),
            (UPLOAD_HANGS_ON_HOLES, 9_006_000, 9_005_000),
            (UPLOAD_HANGS_ON_HOLES, 10_000_000, 10_001_000),
            (FAILED_UPLOAD_CRASHES_DAEMON, 9_006_000, 9_005_000),
            (FAILED_UPLOAD_CRASHES_DAEMON, 12_006_000, 12_007_000),
            (FAILED_START_DELETES_BRIDGE, 10_008_000, 10_007_000),
            (UPDATE_SKIPS_SAME_BRIDGE, 10_008_000, 10_007_000),
            (ITCO_WATCHDOG, 9_001_000, 9_000_000),
            (IB700_NEEDS_I440FX, 9_003_000, 9_002_000),
            (TAGS_ON_BRIDGES, 11_000_000, 10_010_000),
            (READ_ONLY_VIRTIOFS, 11_000_000, 10_010_000),
        ];
        for (index, (rule, inside, outside)) in boundaries.into_iter().enumerate() {
            let actual = [inside, inside + 1, outside, outside + 1].map(|number| rule.contains(decode_version(number)));
            assert_eq!(actual, [true, true, false, false], "row {index}");
        }
    }
}
