//! Optional QEMU features that libvirt's capabilities do not report, probed in a copy domain without a disk.

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::json;

use super::CopyDomain;
use crate::libvirt::host::get_or_try_init;
use crate::libvirt::{Host, KnownMessage};
use crate::xml::Element;

/// A feature counts as present if QEMU cannot be queried.
#[derive(Clone, Copy)]
pub struct QemuFeatures {
    pub has_9p: bool,
    pub has_http: bool,
    pub has_https: bool,
}

impl Host<'_> {
    /// Starts one paused QEMU per run.
    pub fn get_qemu_features(&self) -> Result<QemuFeatures> {
        get_or_try_init(&*self.get_cache::<Mutex<Option<QemuFeatures>>>()?, || {
            let copier = CopyDomain::start_paused_domain(self, Element::new("domain"), false).ok();
            let get_error = |command, arguments| copier.as_ref()?.execute_command(command, arguments).err();
            // An empty URL fails before any connection is made.
            let has_driver = |driver| {
                let node = json!({"driver": driver, "node-name": "pulumi-probe", "read-only": true, "url": ""});
                !get_error("blockdev-add", node).is_some_and(|error| CopyDomain::is_missing_driver_error(&error))
            };
            let error_of_9p = get_error("device-list-properties", json!({"typename": "virtio-9p-device"}));
            let has_9p = !error_of_9p.is_some_and(|error| KnownMessage::Virtio9pMissing.matches_error(&error));
            Ok(QemuFeatures { has_9p, has_http: has_driver("http"), has_https: has_driver("https") })
        })
    }
}

impl CopyDomain<'_> {
    /// Whether `error` reports that QEMU lacks the block driver for a disk.
    pub fn is_missing_driver_error(error: &anyhow::Error) -> bool {
        KnownMessage::BlockDriverMissing.matches_error(error)
    }
}
