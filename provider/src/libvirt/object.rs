//! The operations that domains, networks and pools have in common.

use anyhow::Result;

use super::Host;
use super::call::trace_call;
use super::error::{IgnoreNotFound, LibvirtResultExt};
use crate::xml::Element;

/// A libvirt object that has a UUID and a persistent definition, and can be started.
pub trait ObjectHandle: Sized + Sync {
    const KIND: &'static str;

    fn find_by_name(host: &Host, name: &str) -> Result<Option<Self>>;
    fn find_by_uuid(host: &Host, uuid: uuid::Uuid) -> Result<Option<Self>>;
    /// Stores `definition` as the persistent definition. libvirt rejects it if its name belongs to another UUID or,
    /// with `validate`, if it violates the schema. Without `validate`, libvirt drops unknown elements.
    fn define_xml_with_validation(host: &Host, definition: &Element, validate: bool) -> Result<Self>;

    fn get_uuid(&self) -> Result<uuid::Uuid>;
    fn get_name(&self) -> Result<String>;
    /// The definition that the next start will use, or `None` if the object no longer exists.
    fn get_persistent_xml(&self) -> Result<Option<Element>>;
    /// The definition of the running object, or `None` if the object no longer exists.
    fn get_live_xml(&self) -> Result<Option<Element>>;
    fn is_running(&self) -> Result<bool>;
    fn get_autostart(&self) -> Result<bool>;
    fn set_autostart(&self, autostart: bool) -> Result<()>;
    fn start_object(&self) -> Result<()>;
    /// Stops the object immediately. Succeeds if it is already stopped.
    fn force_stop_object(&self) -> Result<()>;
    fn undefine_object(&self, host: &Host) -> Result<()>;

    /// Whether the object was running at lookup, if the lookup reports that.
    fn get_cached_running_state(&self) -> Option<bool> {
        None
    }

    fn define_xml(host: &Host, definition: &Element) -> Result<Self> {
        Self::define_xml_with_validation(host, definition, false)
    }

    /// Makes no remote call.
    fn has_uuid_or_name(&self, uuid_or_name: &str) -> bool {
        self.get_name().is_ok_and(|name| name == uuid_or_name)
            || self.get_uuid().is_ok_and(|uuid| uuid_or_name.parse() == Ok(uuid))
    }

    fn find_by_uuid_or_name(host: &Host, uuid_or_name: &str) -> Result<Option<Self>> {
        match uuid_or_name.parse() {
            Ok(uuid) => Self::find_by_uuid(host, uuid),
            Err(_) => Self::find_by_name(host, uuid_or_name),
        }
    }
}

/// Implements the methods of [`ObjectHandle`] that have the same form in `virt` for all three object types.
macro_rules! impl_common_methods {
    ($kind:literal, $by_name:ident, $by_uuid:ident, persistent: $persistent_flags:expr, live: $live_flags:expr) => {
        const KIND: &'static str = $kind;

        fn find_by_name(host: &Host, name: &str) -> Result<Option<Self>> {
            Ok(host
                .call_libvirt(concat!("look up the ", $kind), |connect| connect.$by_name(name))
                .ignore_not_found()?
                .map(Self))
        }

        fn find_by_uuid(host: &Host, uuid: uuid::Uuid) -> Result<Option<Self>> {
            Ok(host
                .call_libvirt(concat!("look up the ", $kind), |connect| connect.$by_uuid(uuid))
                .ignore_not_found()?
                .map(Self))
        }

        fn get_uuid(&self) -> Result<uuid::Uuid> {
            self.0.uuid().add_context(concat!("read the UUID of the ", $kind))
        }

        fn get_name(&self) -> Result<String> {
            self.0.name().add_context(concat!("read the name of the ", $kind))
        }

        fn get_persistent_xml(&self) -> Result<Option<Element>> {
            $crate::libvirt::object::read_xml(concat!("read the persistent XML of the ", $kind), || {
                self.0.xml_desc($persistent_flags)
            })
        }

        fn get_live_xml(&self) -> Result<Option<Element>> {
            $crate::libvirt::object::read_xml(concat!("read the live XML of the ", $kind), || {
                self.0.xml_desc($live_flags)
            })
        }

        fn is_running(&self) -> Result<bool> {
            // A transient object ceases to exist when it stops.
            Ok(call_libvirt(concat!("read the state of the ", $kind), || self.0.is_active())
                .ignore_not_found()?
                .unwrap_or(false))
        }

        fn get_autostart(&self) -> Result<bool> {
            call_libvirt(concat!("read the autostart setting of the ", $kind), || self.0.autostart())
        }

        fn set_autostart(&self, autostart: bool) -> Result<()> {
            call_libvirt(concat!("set autostart on the ", $kind), || self.0.set_autostart(autostart))
        }

        fn force_stop_object(&self) -> Result<()> {
            match call_libvirt(concat!("stop the ", $kind), || self.0.destroy()) {
                Err(error) if self.is_running()? => Err(error),
                _ => Ok(()),
            }
        }
    };
}
pub(super) use impl_common_methods;

/// Parses the XML that `call` returns, in a span labelled `operation`. `None` if the object no longer exists.
pub(super) fn read_xml(
    operation: &'static str,
    call: impl FnOnce() -> Result<String, virt::error::Error>,
) -> Result<Option<Element>> {
    let xml = trace_call(operation, call).add_context("read the definition").ignore_not_found()?;
    let parsed = xml.as_deref().map(Element::parse).transpose()?;
    Ok(parsed.map(super::readable_files::decode_placeholder))
}
