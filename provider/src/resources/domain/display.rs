//! The video adapter and the graphics (VNC or SPICE) server.

use std::net::IpAddr;

use property_schema::{Int, PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use super::{Domain, machine};
use crate::xml::Element;

/// The limit of the VNC protocol. libvirt rejects a longer password.
const MAX_VNC_PASSWORD_BYTES: usize = 8;

/// A VNC or SPICE server for the domain's graphical console.
#[derive(PropertyType)]
pub struct DomainGraphics {
    #[property(restart, keep, xml = "@type", default = "vnc", resets = "image", resets = "channel", resets = "gl")]
    r#type: Option<DomainGraphicsType>,
    /// The listen address on the hypervisor.
    #[property(restart, xml = "listen/@address", default = "127.0.0.1")]
    #[property(resets = "@listen", resets = "@socket", resets = "listen", sets = "listen/@type=address")]
    listen: Option<IpAddr>,
    /// The TCP port. The output `graphicsPort` has the port in use.
    #[property(restart, xml = "@port", resets = "@autoport", unset = "a free port from 5900, chosen at each start")]
    port: Option<Int<5900, 65535>>,
    /// The client password, of at most 8 bytes for VNC. Adding or removing it requires a restart.
    #[property(live, secret, xml = "@passwd")]
    pub password: Option<String>,
}

/// The protocol of the graphics server.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainGraphicsType {
    /// VNC.
    Vnc,
    /// SPICE, which not every build of QEMU has.
    Spice,
}

/// The display adapter.
#[derive(PropertyType)]
pub struct DomainVideo {
    #[property(restart, keep, xml = "model/@type", resets = "model", resets = "address", unset = "`vga` on x86")]
    model: Option<DomainVideoModel>,
    /// The number of monitors, for `virtio` and `qxl`.
    #[property(restart, xml = "model/@heads", implied = "1")]
    heads: Option<Int<1, 16>>,
}

/// The display adapter model.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainVideoModel {
    /// Standard VGA, for which every guest has a driver.
    Vga,
    /// A virtio GPU.
    Virtio,
    /// QXL, the paravirtual adapter for SPICE.
    Qxl,
    /// A frame buffer for UEFI guests.
    Bochs,
    /// A frame buffer that the firmware sets up.
    Ramfb,
    /// The legacy Cirrus Logic adapter.
    Cirrus,
    /// No adapter.
    None,
}

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    if let Some(graphics) = &domain.graphics
        && graphics.r#type != Some(DomainGraphicsType::Spice)
        && !domain.is_unresolved(Path::from(Domain::KEYS.graphics).with_field(DomainGraphics::KEYS.r#type))
        && graphics.password.as_ref().is_some_and(|password| password.len() > MAX_VNC_PASSWORD_BYTES)
    {
        errors.add_error(
            Path::from(Domain::KEYS.graphics).with_field(DomainGraphics::KEYS.password),
            "can have at most 8 bytes for VNC; shorten it, or set `type` to `spice`",
        );
    }
}

pub fn denormalize_xml(previous: &Element, view: &mut Element) {
    let is_new = !previous.has_path("uuid") || !previous.has_path("devices/graphics");
    if !is_new && !view.has_path("devices/graphics") {
        view.get_or_insert("devices")
            .remove_children(|device| device.name == "input" && device.get_attribute("type") == Some("tablet"));
    }
    let Some(graphics) = view.find_all_mut("devices/graphics").into_iter().next() else { return };
    if !graphics.has_path("@autoport") && ["vnc", "spice"].contains(&graphics.get_attribute("type").unwrap_or_default())
    {
        let is_fixed = graphics.get_value("@port").is_some_and(|port| port != "-1");
        graphics.set_value("@autoport", if is_fixed { "no" } else { "yes" });
    }
    // The hypervisor's default listen address may be a public one.
    if is_new && !graphics.has_path("listen") {
        graphics
            .append_child(Element::new("listen").with_value("@type", "address").with_value("@address", "127.0.0.1"));
    }
    // With a relative mouse instead of a tablet, the guest's pointer diverges from the client's.
    if is_new && !view.has_path("devices/controller[@model=none]") {
        view.set_value("devices/input[@type=tablet]/@bus", "usb");
        // Only x86 machines have a built-in keyboard and a default USB controller.
        if !machine::is_x86(view.get_value("os/type/@arch").unwrap_or_default()) {
            view.set_value("devices/input[@type=keyboard]/@bus", "usb");
            if !view.has_path("devices/controller[@type=usb]") {
                view.set_value("devices/controller[@type=usb]/@model", "qemu-xhci");
            }
        }
    }
}

/// Removes the devices that require SPICE if its server was removed. libvirt adds the SPICE audio backend implicitly.
pub fn remove_spice_devices(previous: &Element, edited: &mut Element) {
    const SERVER: &str = "devices/graphics[@type=spice]";
    if previous.has_path(SERVER) && !edited.has_path(SERVER) {
        edited
            .get_or_insert("devices")
            .remove_children(|device| matches!(device.get_attribute("type"), Some("spicevmc" | "spiceport")));
        for audio in edited.find_all_mut("devices/audio[@type=spice]") {
            audio.set_value("@type", "none");
        }
    }
}

pub fn get_graphics_port(live: &Element) -> Option<Int<0, 65535>> {
    live.get_value("devices/graphics/@port")?.parse().ok().map(Int)
}

pub fn remove_default_inputs(domain: &mut Domain) {
    domain.graphics.take_if(|graphics| graphics.r#type.is_none());
    if let Some(video) = &mut domain.video {
        video.model.take_if(|model| *model == DomainVideoModel::Vga);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_graphics_removes_dependent_devices() {
        let dependent_devices = "<audio id='1' type='spice'/><channel type='spicevmc'/><channel type='unix'/>\
            <redirdev type='spicevmc'/><input type='tablet'/>";
        let build_domain =
            |devices: &str| Element::parse(&format!("<domain><uuid/><devices>{devices}</devices></domain>")).unwrap();
        let (previous, mut edited) =
            (build_domain(&format!("<graphics type='spice'/>{dependent_devices}")), build_domain(dependent_devices));
        denormalize_xml(&previous, &mut edited);
        remove_spice_devices(&previous, &mut edited);
        assert_eq!(edited, build_domain("<audio id='1' type='none'/><channel type='unix'/>"));
    }
}
