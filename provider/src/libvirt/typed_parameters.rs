//! An owned list of libvirt's typed parameters.

#![allow(unsafe_code, reason = "`virt` does not wrap these lists")]

use std::ffi::{CStr, CString, c_int};

use anyhow::Result;
use virt::sys;

use super::error::{LibvirtResultExt, check_return_code};

pub(super) struct TypedParameters {
    /// Null, or an array of `count` parameters that libvirt has allocated.
    pub pointer: sys::virTypedParameterPtr,
    pub count: c_int,
    capacity: c_int,
}

fn check_addition(code: c_int) -> Result<()> {
    check_return_code(code).add_context("add a parameter").map(drop)
}

impl TypedParameters {
    pub fn new() -> Self {
        Self { pointer: std::ptr::null_mut(), count: 0, capacity: 0 }
    }

    pub fn add_u32(&mut self, name: &CStr, value: u32) -> Result<()> {
        let Self { pointer, count, capacity } = self;
        // SAFETY: libvirt keeps the three fields consistent, and copies the name and the value.
        check_addition(unsafe { sys::virTypedParamsAddUInt(pointer, count, capacity, name.as_ptr(), value) })
    }

    pub fn add_u64(&mut self, name: &CStr, value: u64) -> Result<()> {
        let Self { pointer, count, capacity } = self;
        // SAFETY: libvirt keeps the three fields consistent, and copies the name and the value.
        check_addition(unsafe { sys::virTypedParamsAddULLong(pointer, count, capacity, name.as_ptr(), value) })
    }

    pub fn add_string(&mut self, name: &CStr, value: &str) -> Result<()> {
        let (Self { pointer, count, capacity }, value) = (self, CString::new(value)?);
        // SAFETY: libvirt keeps the three fields consistent, and copies the name and the value.
        check_addition(unsafe { sys::virTypedParamsAddString(pointer, count, capacity, name.as_ptr(), value.as_ptr()) })
    }

    pub fn get_u64(&self, name: &CStr) -> Option<u64> {
        let mut value = 0;
        // SAFETY: the list has `count` parameters.
        let match_count = unsafe { sys::virTypedParamsGetULLong(self.pointer, self.count, name.as_ptr(), &mut value) };
        (match_count == 1).then_some(value)
    }
}

impl Drop for TypedParameters {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of the list.
        unsafe { sys::virTypedParamsFree(self.pointer, self.count) }
    }
}
