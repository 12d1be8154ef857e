//! The `<disk>` XML and the file permissions through which QEMU accesses a volume.

use std::iter::successors;

use anyhow::{Context, Result, ensure};

use super::lookup::ResolvedVolume;
use super::settings::SecretId;
use super::usage::FileInfo;
use super::{backing_chain, root_squash};
use crate::image::DiskFormat;
use crate::libvirt::{CopyDomain, Host, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle, VolumeHandle};
use crate::storage::pool_type::PoolType;
use crate::xml::Element;

/// The default ports of iSCSI and Ceph, which libvirt may add to a definition.
const DEFAULT_PORTS: [&str; 2] = ["3260", "6789"];

pub const READ: u16 = 0o4;
pub const WRITE: u16 = 0o2;
pub const EXECUTE: u16 = 0o1;

/// Whether the mode in a pool's or a volume's `definition` grants `permission` to all users, including QEMU's.
pub fn has_world_permission(definition: &Element, permission: u16) -> bool {
    let mode = definition.get_value("target/permissions/mode").and_then(|mode| u16::from_str_radix(mode, 8).ok());
    mode.is_some_and(|mode| mode & permission != 0)
}

/// Whether a guest can write to a `<disk>`.
pub fn is_writable(disk: &Element) -> bool {
    disk.get_attribute("device") != Some("cdrom") && !disk.has_path("readonly")
}

/// A raw `<disk>` for the file at `path`. Relabeling is disabled, since a change of owner could revoke the access of a
/// guest that has the file open.
pub fn build_raw_disk(path: &str) -> Element {
    disable_relabeling(
        Element::new("disk")
            .with_value("@type", "file")
            .with_value("driver/@type", "raw")
            .with_value("source/@file", path),
    )
}

/// Stops libvirt from changing the file's owner to QEMU's user, which it never reverts for a read-only disk.
pub fn disable_relabeling(disk: Element) -> Element {
    disk.with_value("source/seclabel[@model=dac]/@relabel", "no")
}

/// The `<disk>` and its nested `<backingStore>` elements, from top to bottom.
pub fn list_layers(disk: &Element) -> impl Iterator<Item = &Element> {
    successors(Some(disk), |layer| layer.find_all("backingStore").pop())
}

/// The format that a `<disk>` or a `<backingStore>` declares.
pub fn get_layer_format(layer: &Element) -> Option<&str> {
    layer.get_value("driver/@type").or(layer.get_value("format/@type"))
}

/// Sets the type and the source of a `<disk>` or a `<backingStore>` to the file or block device at `path`.
pub fn set_local_source(layer: &mut Element, path: &str) {
    let (source_type, xpath) =
        if path.starts_with("/dev/") { ("block", "source/@dev") } else { ("file", "source/@file") };
    layer.set_value("@type", source_type);
    layer.set_value(xpath, path);
}

/// The location of a disk's `<source>`: a path, or a URL for a network disk.
pub fn get_source_location(source: &Element) -> Option<String> {
    if let Some(path) = source.get_attribute("file").or(source.get_attribute("dev")) {
        return Some(path.to_owned());
    }
    let format_address = |server: &Element| {
        let name = server.get_attribute("name").or(server.get_attribute("socket")).unwrap_or_default();
        let port = server.get_attribute("port").filter(|port| !DEFAULT_PORTS.contains(port));
        port.map_or(name.to_owned(), |port| format!("{name}:{port}"))
    };
    let servers: Vec<_> = source.find_all("host").into_iter().map(format_address).collect();
    let name = source.get_attribute("name").unwrap_or_default().trim_start_matches('/');
    Some(format!("{}://{}/{name}", source.get_attribute("protocol")?, servers.join(",")))
}

/// The `<source>` of a volume. A file is referenced by its path, since the guest's AppArmor profile would omit a source
/// that is referenced by pool and volume name.
pub fn build_volume_source(volume: &Element, pool: &PoolHandle) -> Result<Option<Element>> {
    let (source, path) = (Element::new("source"), volume.get_value("target/path").unwrap_or_default());
    Ok(match volume.get_attribute("type") {
        Some("block") => Some(source.with_value("@dev", path)),
        Some("network") => pool.get_live_xml()?.and_then(|pool| build_network_source(volume.get_value("name")?, &pool)),
        _ => Some(source.with_value("@file", path)),
    })
}

/// The `<disk>` with which QEMU opens `volume` as `format`.
pub fn build_volume_disk(volume: &VolumeHandle, format: &str) -> Result<Element> {
    let definition = volume.get_xml()?.context(OBJECT_NOT_FOUND)?;
    let source =
        build_volume_source(&definition, &volume.get_pool()?)?.context("QEMU cannot open a volume of this pool")?;
    let mut disk = Element::new("disk").with_value("@type", definition.get_value("@type").unwrap_or("file"));
    disk.append_child(source);
    Ok(disk.with_value("driver/@type", format))
}

/// Like [`build_volume_disk`], for a volume that `secret` encrypts if it is set.
pub fn build_encrypted_disk(volume: &VolumeHandle, format: DiskFormat, secret: Option<SecretId>) -> Result<Element> {
    let mut disk = build_volume_disk(volume, &format.to_string())?;
    secret.into_iter().for_each(|secret| disk.get_or_insert("source").append_child(build_luks_encryption(secret)));
    Ok(disk)
}

/// The `<disk>` for the first `length` bytes of the raw `volume`.
pub fn build_slice_disk(volume: &VolumeHandle, length: u64) -> Result<Element> {
    let disk = build_volume_disk(volume, "raw")?.with_value("source/slices/slice[@type=storage]/@offset", 0);
    Ok(disk.with_value("source/slices/slice/@size", length))
}

fn build_network_source(name: &str, pool: &Element) -> Option<Element> {
    let pool_type = PoolType::from_definition(pool)?;
    let (protocol, name) = match pool_type {
        PoolType::Rbd => ("rbd", format!("{}/{name}", pool.get_value("source/name")?)),
        // libvirt names a LUN `unit:0:0:1`.
        _ => ("iscsi", format!("{}/{}", pool.get_value("source/device/@path")?, name.rsplit(':').next()?)),
    };
    let mut source = Element::new("source").with_value("@protocol", protocol).with_value("@name", name);
    for child in ["source/host", "source/initiator", "source/auth"].into_iter().flat_map(|xpath| pool.find_all(xpath)) {
        source.append_child(child.clone());
    }
    if source.has_path("auth") {
        source.remove_path("auth/@type");
        source.set_value("auth/secret/@type", pool_type.get_auth_types().0);
    }
    Some(source)
}

pub fn build_luks_encryption(secret: SecretId) -> Element {
    Element::new("encryption")
        .with_value("@format", "luks")
        .with_value("secret/@type", "passphrase")
        .with_value("secret/@uuid", secret)
}

impl ResolvedVolume {
    /// Sets this volume as the source of `disk`, and sets the disk's format if it declares none.
    pub fn set_as_disk_source(&self, host: &Host, disk: &mut Element) -> Result<()> {
        let format = match disk.get_value("driver/@type") {
            Some(declared) => self.verify_declared_format(host, declared).map(|()| declared.to_owned())?,
            None => self.get_verified_format(host)?,
        };
        self.write_disk_source(disk, &format)
    }

    /// The `<disk>` that opens this volume in the verified `format`.
    pub fn build_disk(&self, format: &str) -> Result<Element> {
        let mut disk = Element::new("disk");
        self.write_disk_source(&mut disk, format).map(|()| disk)
    }

    /// Sets this volume as the source of `disk`, in the verified `format`.
    pub fn write_disk_source(&self, disk: &mut Element, format: &str) -> Result<()> {
        let mut source = self.source.clone().with_context(|| {
            format!("the volume `{}` is in a type of pool that cannot be attached; use `extraXml`", self.get_key())
        })?;
        ensure!(
            self.secret.is_some() || !self.has_luks_header() || format == "raw",
            "the volume `{}` is encrypted, and no secret is known to open it. Import it as a Volume, and set its \
             `encryption`",
            self.get_key()
        );
        self.secret.into_iter().for_each(|secret| source.append_child(build_luks_encryption(secret)));
        disk.remove_path("source");
        disk.append_child(source);
        disk.set_value("@type", self.definition.get_attribute("type").unwrap_or("file"));
        disk.set_value("driver/@type", format);
        Ok(())
    }

    /// Resizes the volume to `bytes`. No guest may have it open.
    pub fn resize_offline(&self, host: &Host, format: &str, bytes: u64) -> Result<()> {
        // libvirt's storage driver loses a volume's secret, and would resize a raw volume by a guest-written header.
        let allocated_bytes = FileInfo::from_definition(&self.definition).allocated_bytes;
        // It also rejects a size below the allocation, and QEMU may then need an overlay's backing chain.
        let needs_chain = allocated_bytes > bytes && self.definition.has_path("backingStore/path");
        if !self.has_luks_header()
            && self.get_probed_format() == format
            && !needs_chain
            && !root_squash::is_root_squashed(host, &self.pool)?
        {
            return self.handle.resize_volume(host, bytes);
        }
        let mut disk = Element::new("disk").with_value("driver/@type", format);
        self.set_as_disk_source(host, &mut disk)?;
        backing_chain::grant_block_copy_access(host, &mut disk)?;
        CopyDomain::resize_disk(host, disk, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rbd_source_inherits_pool_monitors_and_credentials() {
        let pool = "<pool type='rbd'><source><name>vms</name><host name='a' port='6789'/><host name='b' port='3300'/>\
            <auth type='ceph' username='libvirt'><secret usage='key'/></auth></source></pool>";
        let source = build_network_source("web", &Element::parse(pool).unwrap()).unwrap();
        let expected = "<source protocol='rbd' name='vms/web'><host name='a' port='6789'/><host name='b' port='3300'/>\
            <auth username='libvirt'><secret type='ceph' usage='key'/></auth></source>";
        assert!(source.is_equivalent(&Element::parse(expected).unwrap()), "{source}");
        assert_eq!(get_source_location(&source).unwrap(), "rbd://a,b:3300/vms/web");
    }
}
