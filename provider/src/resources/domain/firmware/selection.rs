//! Queries which firmware libvirt would select for a definition, without defining a domain.

use anyhow::Result;
use serde_json::Value as Json;

use crate::libvirt::Host;
use crate::xml::Element;

#[derive(Default)]
pub struct FirmwareSelection {
    pub loader_path: Option<String>,
    pub nvram_path: Option<String>,
    /// The UEFI variables are in a QEMU JSON file instead of flash memory, which libvirt supports from 12.1.
    pub uses_varstore: bool,
}

/// `None` if no installed firmware matches. The selection is empty if libvirt rejects the query for another reason,
/// such as access control.
pub fn query_firmware_selection(host: &Host, definition: &Element) -> Result<Option<FirmwareSelection>> {
    let mut probe = Element::new("domain")
        .with_value("@type", definition.get_attribute("type").unwrap_or("qemu"))
        .with_value("name", definition.get_value("name").filter(|name| !name.is_empty()).unwrap_or("pulumi-probe"))
        .with_value("memory", 1 << 20)
        .with_value("os/@firmware", "efi");
    let copied = [
        ("os", &["type", "firmware", "loader", "nvram"][..]),
        ("features", &["acpi", "smm"]),
        ("devices", &["emulator"]),
    ];
    for (parent, names) in copied {
        for element in names.iter().flat_map(|name| definition.find_all(&format!("{parent}/{name}"))) {
            probe.get_or_insert(parent).append_child(element.clone());
        }
    }
    match host.get_qemu_command_line(&probe) {
        Ok(command) => command.as_deref().map(parse_qemu_command).transpose(),
        Err(error) if host.was_connection_lost() => Err(error),
        Err(_) => Ok(Some(FirmwareSelection::default())),
    }
}

fn parse_qemu_command(command: &str) -> Result<FirmwareSelection> {
    let arguments = shell_words::split(command)?;
    let objects: Vec<Json> = arguments.iter().filter_map(|argument| serde_json::from_str(argument).ok()).collect();
    let find_file = |node_name: &str| {
        objects.iter().find(|node| node["node-name"] == node_name)?["filename"].as_str().map(str::to_owned)
    };
    Ok(FirmwareSelection {
        loader_path: find_file("libvirt-pflash0-storage"),
        nvram_path: find_file("libvirt-pflash1-storage"),
        uses_varstore: objects.iter().any(|device| device["jsonfile"].is_string()),
    })
}
