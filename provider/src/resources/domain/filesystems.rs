//! Host directories that are shared with the guest through 9p or virtiofs.

use anyhow::{Result, ensure};
use property_schema::{PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use super::Domain;
use crate::libvirt::Host;
use crate::libvirt::versions::{READ_ONLY_VIRTIOFS, format_version};
use crate::types::{HostPath, define_validated_string};
use crate::xml::Element;

/// A shared directory. Linux mounts it with `mount -t 9p TAG DIR` or `mount -t virtiofs TAG DIR`.
#[derive(PropertyType)]
pub struct DomainFilesystem {
    /// The mount tag.
    #[property(restart, key, xml = "target/@dir")]
    target: MountTag,
    /// The directory on the hypervisor.
    #[property(restart, key, xml = "source/@dir")]
    source: HostPath,
    #[property(restart, xml = "@kind", default = "9p", resets = "driver", resets = "binary", resets = "@accessmode")]
    #[property(resets = "address")]
    driver: Option<DomainFilesystemDriver>,
    #[property(restart, xml = "@accessmode", unset = "`mapped` for 9p, and virtiofs has only `passthrough`")]
    access_mode: Option<DomainFilesystemAccessMode>,
    /// Whether the share is read-only for the guest. For virtiofs, this requires libvirt 11.
    #[property(restart, xml = "readonly?", unset = "false")]
    read_only: Option<bool>,
}

/// The protocol of a share.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainFilesystemDriver {
    /// Served by QEMU itself.
    #[property(text = "9p")]
    NineP,
    /// Faster than 9p, and served by virtiofsd, which must be installed on the hypervisor. It enables shared memory.
    Virtiofs,
}

/// How file ownership and permissions are mapped to the hypervisor.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainFilesystemAccessMode {
    /// Files belong to QEMU's user. The guest's owners and modes are stored in extended attributes.
    Mapped,
    /// Files have the same UID and GID as in the guest.
    Passthrough,
    /// As `passthrough`, but failures to set ownership are ignored.
    Squash,
}

define_validated_string!(MountTag, |tag| tag.len() <= 31, "must have at most 31 bytes");

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    let shares = domain.filesystems.as_deref().unwrap_or_default();
    errors.reject_duplicates(
        Domain::KEYS.filesystems,
        shares,
        |share| Some(&share.target),
        "`target`; each must be unique",
    );
    for (index, share) in
        shares.iter().enumerate().filter(|(_, share)| share.driver == Some(DomainFilesystemDriver::Virtiofs))
    {
        let path = Path::from(Domain::KEYS.filesystems).with_index(index);
        if share.access_mode.is_some_and(|mode| mode != DomainFilesystemAccessMode::Passthrough) {
            errors.add_error(
                path.with_field(DomainFilesystem::KEYS.access_mode),
                "can only be `passthrough` for virtiofs; remove it",
            );
        }
        if domain.memory_backing.as_ref().is_some_and(|backing| backing.shared == Some(false)) {
            errors.add_error(
                path.with_field(DomainFilesystem::KEYS.driver),
                "needs shared memory; remove `memoryBacking.shared`, or use `9p`",
            );
        }
    }
}

/// Fails if the host does not support a share that `view` has and `previous` lacks. Both are normalized.
pub fn validate_host_support(host: &Host, previous: &Element, view: &Element, desired: &Domain) -> Result<()> {
    let mut new_shares = view.find_all("devices/filesystem");
    new_shares.retain(|share| !previous.find_all("devices/filesystem").contains(share));
    // The host reports only on its default emulator.
    let is_default_emulator = !desired.has_extra_xml("devices/emulator");
    for share in new_shares {
        let target = share.get_value("target/@dir").unwrap_or_default();
        if share.get_attribute("kind") != Some("virtiofs") {
            ensure!(
                !is_default_emulator || host.get_qemu_features()?.has_9p,
                "filesystems: QEMU on {} is built without 9p, as on RHEL; set the `driver` of `{target}` to `virtiofs`",
                host.uri
            );
            continue;
        }
        ensure!(
            !share.has_path("readonly") || READ_ONLY_VIRTIOFS.contains(host.get_daemon_version()?),
            "filesystems: a read-only virtiofs share needs libvirt {}, and {} has {}; remove `readOnly` from `{target}`, or \
             set its `driver` to `9p`",
            format_version(READ_ONLY_VIRTIOFS.first),
            host.uri,
            format_version(host.get_daemon_version()?)
        );
    }
    Ok(())
}

pub fn normalize_xml(view: &mut Element) {
    for share in view.find_all_mut("devices/filesystem") {
        let is_virtiofs = share.has_path("driver[@type=virtiofs]");
        share.set_value(
            "@kind",
            if is_virtiofs { DomainFilesystemDriver::Virtiofs } else { DomainFilesystemDriver::NineP },
        );
    }
}

pub fn denormalize_xml(view: &mut Element) {
    let mut has_virtiofs = false;
    for share in view.find_all_mut("devices/filesystem") {
        let is_virtiofs = share.remove_attribute("kind").as_deref() == Some("virtiofs");
        has_virtiofs |= is_virtiofs;
        if is_virtiofs {
            share.set_value("driver/@type", "virtiofs");
        }
        if !share.has_path("@accessmode") {
            share.set_value("@accessmode", if is_virtiofs { "passthrough" } else { "mapped" });
        }
    }
    if has_virtiofs && !view.has_path("memoryBacking/access") && !view.has_path("cpu/numa/cell[@memAccess=shared]") {
        view.set_value("memoryBacking/access/@mode", "shared");
        // Otherwise the guest's memory would be backed by a file on the hypervisor's disk.
        if !view.has_path("memoryBacking/source") {
            view.set_value("memoryBacking/source/@type", "memfd");
        }
    }
}

pub fn remove_default_inputs(domain: &mut Domain) {
    for share in domain.filesystems.iter_mut().flatten() {
        let is_virtiofs = share.driver == Some(DomainFilesystemDriver::Virtiofs);
        share.access_mode.take_if(|mode| is_virtiofs || *mode == DomainFilesystemAccessMode::Mapped);
    }
}
