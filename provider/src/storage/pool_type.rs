//! The pool types, with their requirements and capabilities.

use anyhow::{Context, Result};
use property_schema::PropertyType;

use crate::xml::Element;

/// The storage backend of a pool.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum PoolType {
    /// A directory, with a file for each volume.
    Dir,
    /// A file system on a block device, which libvirt mounts.
    Fs,
    /// An NFS, CIFS or GlusterFS share, which libvirt mounts.
    Netfs,
    /// An LVM volume group.
    Logical,
    /// A whole disk, with a partition for each volume.
    Disk,
    /// The LUNs of an iSCSI target, to which the hypervisor's kernel logs in.
    Iscsi,
    /// The LUNs of an iSCSI target, to which each guest's QEMU logs in.
    IscsiDirect,
    /// The LUNs of one of the hypervisor's SCSI or Fibre Channel host bus adapters.
    Scsi,
    /// A Ceph pool, with an RBD image for each volume.
    Rbd,
    /// A ZFS pool or dataset, with a zvol for each volume.
    Zfs,
}

use PoolType::*;

impl PoolType {
    pub fn from_definition(definition: &Element) -> Option<Self> {
        Self::from_value(&definition.get_attribute("type")?.into())
    }

    pub fn require_supported_type(definition: &Element) -> Result<Self> {
        Self::from_definition(definition).with_context(|| {
            format!(
                "it is a pool of type `{}`, which Pool does not support. Manage it with `virsh`; a Volume can still \
                 name it as its `pool`",
                definition.get_attribute("type").unwrap_or_default()
            )
        })
    }

    pub fn is_file_based(self) -> bool {
        matches!(self, Dir | Fs | Netfs)
    }

    /// Whether its volumes are LUNs, which only the storage server can create and delete.
    pub fn has_fixed_luns(self) -> bool {
        matches!(self, Iscsi | IscsiDirect | Scsi)
    }

    /// Whether stopping the pool unmounts, deactivates or logs out, and so disconnects the disks of running guests.
    pub fn is_required_by_running_guests(self) -> bool {
        matches!(self, Fs | Netfs | Logical | Iscsi)
    }

    /// The usage type of its secret, and the `type` of its `<auth>`.
    pub fn get_auth_types(self) -> (&'static str, &'static str) {
        if self == Rbd { ("ceph", "ceph") } else { ("iscsi", "chap") }
    }

    pub fn get_default_path(self) -> Option<&'static str> {
        match self {
            Disk => Some("/dev"),
            Iscsi | Scsi => Some("/dev/disk/by-path"),
            _ => None,
        }
    }
}
