//! Live changes to a running domain. Its persistent definition is not modified.

use std::ffi::CString;

use anyhow::Result;
use virt::sys::{self, VIR_DOMAIN_AFFECT_LIVE as LIVE};

use super::call::call_libvirt;
use super::error::check_return_code;
use super::{DomainHandle, LibvirtErrorKind, has_error_kind};
use crate::xml::Element;

/// False if libvirt does not support the change on a running domain, or the guest does not complete it in time.
fn is_change_applied(result: Result<()>) -> Result<bool> {
    const REJECTIONS: [LibvirtErrorKind; 2] =
        [LibvirtErrorKind::OperationUnsupported, LibvirtErrorKind::OperationTimeout];
    match result {
        Err(error) if REJECTIONS.iter().any(|kind| has_error_kind(&error, *kind)) => Ok(false),
        result => result.map(|()| true),
    }
}

impl DomainHandle {
    pub fn attach_device(&self, device: &Element) -> Result<bool> {
        is_change_applied(call_libvirt("hot-plug the device", || self.0.attach_device_flags(&device.to_string(), LIVE)))
    }

    /// Returns immediately. The device is removed when the guest releases it.
    #[allow(unsafe_code, reason = "`virt` wraps only the call that waits")]
    pub fn request_device_detach(&self, alias: &str) -> Result<()> {
        let alias = CString::new(alias)?;
        // SAFETY: the domain and the string outlive the call.
        let detach = || unsafe { sys::virDomainDetachDeviceAlias(self.0.as_ptr(), alias.as_ptr(), LIVE) };
        call_libvirt("hot-unplug the device", || check_return_code(detach())).map(drop)
    }

    pub fn update_live_device(&self, device: &Element) -> Result<bool> {
        // The force flag opens a tray that the guest has locked, and has no effect on other devices.
        let flags = LIVE | sys::VIR_DOMAIN_DEVICE_MODIFY_FORCE;
        is_change_applied(call_libvirt("change the running guest's device", || {
            self.0.update_device_flags(&device.to_string(), flags)
        }))
    }

    pub fn set_live_vcpus(&self, count: u32) -> Result<bool> {
        is_change_applied(call_libvirt("set the vCPU count", || self.0.set_vcpus_flags(count, LIVE)))
    }

    /// Returns immediately. The guest's balloon driver applies the size asynchronously.
    pub fn set_live_memory(&self, bytes: u64) -> Result<()> {
        call_libvirt("change the memory", || self.0.set_memory_flags(bytes / 1024, LIVE))
    }

    /// `limits` are keyed by their element names in `<iotune>`. A value of zero removes the limit.
    #[allow(unsafe_code, reason = "`virt` does not wrap it")]
    pub fn set_disk_io_limits(&self, target: &str, limits: &[(String, u64)]) -> Result<()> {
        let target = CString::new(target)?;
        let build_parameter = |(name, value): &(String, u64)| {
            let mut field = [0; sys::VIR_TYPED_PARAM_FIELD_LENGTH as usize];
            field.iter_mut().rev().skip(1).rev().zip(name.bytes()).for_each(|(character, byte)| *character = byte as _);
            let value = sys::_virTypedParameter__bindgen_ty_1 { ul: *value };
            sys::virTypedParameter { field, type_: sys::VIR_TYPED_PARAM_ULLONG as _, value }
        };
        let mut parameters: Vec<_> = limits.iter().map(build_parameter).collect();
        let (count, list) = (parameters.len().try_into()?, parameters.as_mut_ptr());
        // SAFETY: the domain, the string and the `count` parameters outlive the call.
        let set_limits =
            || unsafe { sys::virDomainSetBlockIoTune(self.0.as_ptr(), target.as_ptr(), list, count, LIVE) };
        call_libvirt("set the disk's I/O limits", || check_return_code(set_limits())).map(drop)
    }
}
