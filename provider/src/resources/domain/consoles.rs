//! Text consoles.
//!
//! libvirt stores serial consoles as `<serial>` and others as `<console>`, and duplicates the first serial one as a
//! `<console>` alias. The normalized view has one `<terminal>` per console.

use property_schema::PropertyType;

use crate::types::HostPath;
use crate::xml::Element;

/// A text console, backed by a pseudo-terminal on the hypervisor.
#[derive(PropertyType)]
pub struct DomainConsole {
    #[property(restart, key, xml = "@kind", default = "serial", resets = "target", resets = "address")]
    r#type: Option<DomainConsoleType>,
    /// The path of a log file on the hypervisor, to which the console output is appended.
    #[property(restart, anchor, xml = "log/@file", sets = "log/@append=on")]
    log_file: Option<HostPath>,
}

/// The console device type.
#[derive(Clone, Copy, PropertyType)]
pub enum DomainConsoleType {
    /// A serial port (`ttyS0`, `ttyS1`, … in Linux). It is available from the start of the boot.
    Serial,
    /// A virtio console (`hvc0`, `hvc1`, … in Linux).
    Virtio,
}

fn is_serial_alias(element: &Element) -> bool {
    element.name == "console" && element.get_value("target/@type") == Some("serial")
}

pub fn normalize_xml(devices: &mut Element) {
    for device in devices.iter_children_mut() {
        let kind = match device.name.as_str() {
            "serial" => DomainConsoleType::Serial,
            "console" if device.get_value("target/@type") == Some("virtio") => DomainConsoleType::Virtio,
            _ => continue,
        };
        device.name = "terminal".to_owned();
        device.set_value("@kind", kind);
    }
}

pub fn denormalize_xml(devices: &mut Element) {
    let terminals = devices.find_all("terminal");
    let is_serial = |terminal: &&Element| terminal.get_attribute("kind") != Some("virtio");
    let is_changed = terminals.iter().any(|terminal| !terminal.has_path("target"));
    // libvirt completes the alias from the serial port, or creates a serial port from the alias.
    let had_alias = devices.iter_children().any(is_serial_alias);
    let needs_alias = match is_changed {
        true => terminals.first().is_some_and(is_serial),
        false => had_alias && terminals.iter().any(is_serial),
    };
    devices.remove_children(is_serial_alias);
    for terminal in devices.find_all_mut("terminal") {
        let is_virtio = terminal.remove_attribute("kind").as_deref() == Some("virtio");
        terminal.name = if is_virtio { "console" } else { "serial" }.to_owned();
        if is_virtio {
            terminal.set_value("target/@type", "virtio");
        }
        if !terminal.has_path("@type") {
            terminal.set_value("@type", "pty");
        }
    }
    if needs_alias {
        let mut consoles =
            vec![Element::new("console").with_value("@type", "pty").with_value("target/@type", "serial")];
        consoles.extend(devices.find_all("console").into_iter().cloned());
        devices.replace_children(|device| device.name == "console", consoles);
    }
}
