//! Freezes or pauses a guest for a snapshot, and ends that whatever happens to the run.
//!
//! libvirt thaws a guest by itself only for an external snapshot. So a marker in the live definition records the
//! suspension, and a watchdog process ends it if the plugin exits first or loses its connection.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::tree::SnapshotTree;
use crate::libvirt::{DomainHandle, Host, IgnoreNotFound, ObjectHandle};
use crate::storage::snapshot_names::generate_token;
use crate::xml::Element;

/// The plugin's hidden subcommand that runs the watchdog.
pub const WATCHDOG_COMMAND: &str = "snapshot-watchdog";
const NAMESPACE: (&str, &str) = ("pulumi-suspension", "urn:pulumi-resource-libvirt:suspension");
pub const MARKER_XPATH: &str = "metadata/pulumi-suspension:suspension";

#[derive(Clone, Copy, PartialEq)]
pub enum Suspension {
    Freeze,
    Pause,
}

impl Suspension {
    fn from_marker(live: &Element) -> Option<Self> {
        let is_paused = live.find_all(MARKER_XPATH).pop()?.get_attribute("paused") == Some("true");
        Some(if is_paused { Self::Pause } else { Self::Freeze })
    }

    fn begin_suspension(self, domain: &DomainHandle) -> Result<()> {
        match self {
            Self::Freeze => domain.freeze_file_systems(),
            Self::Pause => domain.pause_domain(),
        }
    }

    /// Succeeds if the guest is not suspended, or has stopped.
    fn end_suspension(self, domain: &DomainHandle) -> Result<()> {
        let result = match self {
            // An agent that lacks these commands fails them, and answers others only while nothing is frozen.
            Self::Freeze => domain.thaw_file_systems().or_else(|error| domain.ping_agent().map_err(|_| error)),
            Self::Pause => domain.resume_domain().ignore_inactive().map(drop),
        };
        match result {
            Err(error) if domain.is_running()? => Err(error),
            _ => domain.set_live_only_metadata(NAMESPACE, None).ignore_inactive().map(drop),
        }
    }

    fn describe_remedy(self, tree: &SnapshotTree) -> String {
        let (state, command) = if self == Self::Freeze { ("frozen", "domfsthaw") } else { ("paused", "resume") };
        let command = tree.host.format_virsh_command(&[command, tree.get_domain_name()]);
        format!("The guest may still be {state}; if it stays so, run `{command}`")
    }
}

/// What the watchdog reads from its standard input. The URI may be secret, so it is no argument.
#[derive(Serialize, Deserialize)]
pub struct WatchdogRequest {
    pub uri: String,
    domain_id: String,
    marker_id: String,
}

impl WatchdogRequest {
    /// Blocks until the plugin exits or closes `input`.
    pub fn from_input(input: impl Read) -> Result<Self> {
        Ok(serde_json::from_reader(input)?)
    }

    /// Ends the suspension, unless another run has done so.
    pub fn end_suspension(&self, host: &Host) -> Result<()> {
        let Some(domain) = DomainHandle::find_by_uuid_or_name(host, &self.domain_id)? else { return Ok(()) };
        let is_same_marker = |live: &Element| live.get_value(&format!("{MARKER_XPATH}/@id")) == Some(&self.marker_id);
        let suspension = domain.get_live_xml()?.filter(is_same_marker).as_ref().and_then(Suspension::from_marker);
        suspension.map_or(Ok(()), |suspension| suspension.end_suspension(&domain))
    }

    fn start_watchdog(&self) -> Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        // Pulumi kills the plugin's process group, and waits for its output streams to close.
        command
            .arg(WATCHDOG_COMMAND)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut watchdog = command.spawn().context("could not start the process that would thaw the guest")?;
        watchdog.stdin.as_mut().context("the watchdog has no input")?.write_all(&serde_json::to_vec(self)?)?;
        Ok(watchdog)
    }
}

/// Runs `capture` during the `suspension` of the guest. It receives the result of starting that.
pub fn run_suspended(
    tree: &SnapshotTree,
    suspension: Suspension,
    capture: impl FnOnce(Result<()>) -> Result<()>,
) -> Result<()> {
    let request =
        WatchdogRequest { uri: tree.host.uri.to_string(), domain_id: tree.get_id()?, marker_id: generate_token() };
    let marker = Element::new("suspension").with_value("@id", &request.marker_id);
    let mut watchdog = request.start_watchdog()?;
    let result = tree
        .domain
        .set_live_only_metadata(NAMESPACE, Some(&marker.with_value("@paused", suspension == Suspension::Pause)))
        .and_then(|()| capture(suspension.begin_suspension(&tree.domain)));
    if let Err(error) = suspension.end_suspension(&tree.domain) {
        // Closing its input starts the watchdog's attempts.
        std::thread::spawn(move || watchdog.wait());
        return Err(anyhow!("{:#}\n{}", result.err().unwrap_or(error), suspension.describe_remedy(tree)));
    }
    watchdog.kill().and_then(|()| watchdog.wait())?;
    result
}

/// Ends the suspension that an interrupted run has left. A broken guest agent must not prevent a revert.
pub fn end_leftover_suspension(tree: &SnapshotTree) -> Result<()> {
    let Some(suspension) = tree.live.as_ref().and_then(Suspension::from_marker) else { return Ok(()) };
    match suspension.end_suspension(&tree.domain) {
        Err(error) if !tree.host.was_connection_lost() => {
            tree.host.context.log_warning(&format!("{error:#}\n{}", suspension.describe_remedy(tree)));
            Ok(())
        }
        result => result,
    }
}
