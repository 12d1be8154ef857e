//! Commands of QEMU's monitor that libvirt has no call for.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use virt::domain::Domain;

use super::call::trace_call;
use super::error::LibvirtResultExt;
use super::migration::location::RunState;
use super::{DomainHandle, Host, ObjectHandle};

pub(super) fn execute_command(domain: &Domain, command: &'static str, arguments: Json) -> Result<Json> {
    let request = json!({"execute": command, "arguments": arguments}).to_string();
    // libvirt 11.3 rejects a command that has other than ASCII characters.
    let escape = |unit: u16| if unit < 0x80 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    let request: String = request.encode_utf16().map(escape).collect();
    let reply = trace_call(command, || domain.qemu_monitor_command(&request, 0))
        .add_context(&format!("send `{command}` to QEMU"))?;
    let mut reply: Json = serde_json::from_str(&reply)?;
    if let Some(reason) = reply["error"]["desc"].as_str() {
        bail!("QEMU rejected `{command}`: {reason}");
    }
    Ok(reply["return"].take())
}

/// The image in a block device of a QEMU.
pub struct OpenImage {
    /// The device's path in QEMU's object tree, which contains a disk's alias.
    pub device_path: String,
    node_name: String,
    pub snapshot_names: Vec<String>,
}

impl DomainHandle {
    /// Fails for a running domain whose memory was saved while it was paused. Its QEMU would abort at a write to a disk.
    pub fn require_writable_images(&self, host: &Host) -> Result<()> {
        ensure!(
            self.get_run_state()? == RunState::Running
                || execute_command(&self.0, "query-status", json!({}))?["status"] != "postmigrate",
            "the guest has been paused since its memory was saved, and QEMU has closed its disks; run `{}` first",
            host.format_virsh_command(&["resume", &self.get_name()?])
        );
        Ok(())
    }

    pub fn list_open_images(&self) -> Result<Vec<OpenImage>> {
        let devices = execute_command(&self.0, "query-block", json!({}))?;
        let read_image = |device: &Json| {
            let snapshots = device["inserted"]["image"]["snapshots"].as_array().into_iter().flatten();
            Some(OpenImage {
                device_path: String::deserialize(&device["qdev"]).ok()?,
                node_name: String::deserialize(&device["inserted"]["node-name"]).ok()?,
                snapshot_names: snapshots.filter_map(|snapshot| String::deserialize(&snapshot["name"]).ok()).collect(),
            })
        };
        Ok(devices.as_array().into_iter().flatten().filter_map(read_image).collect())
    }

    /// Creates the internal snapshot `name` in all `images` at one instant, or in none. libvirt does that for a running
    /// guest only together with its memory.
    pub fn create_image_snapshots(&self, images: &[OpenImage], name: &str) -> Result<()> {
        let build_action = |image: &OpenImage| json!({"type": "blockdev-snapshot-internal-sync", "data": {"device": image.node_name, "name": name}});
        let actions: Vec<_> = images.iter().map(build_action).collect();
        execute_command(&self.0, "transaction", json!({"actions": actions})).map(drop)
    }

    /// libvirt's own delete ignores failures, and refuses a guest whose other disks have changed.
    pub fn delete_image_snapshot(&self, image: &OpenImage, name: &str) -> Result<()> {
        let arguments = json!({"device": image.node_name, "name": name});
        execute_command(&self.0, "blockdev-snapshot-delete-internal-sync", arguments).map(drop)
    }
}
