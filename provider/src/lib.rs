//! A Pulumi provider for libvirt. `docs/architecture.md` explains how the modules fit together.

mod cli;
mod compat;
#[cfg(test)]
mod engine_tests;
mod framework;
mod functions;
mod image;
mod libvirt;
mod package;
mod publication;
mod resources;
mod snippets;
mod storage;
mod types;
mod xml;

pub use cli::discover::Discover;
pub use cli::doctor::Doctor;
pub use cli::snapshot_watchdog::run_snapshot_watchdog;
pub use libvirt::{disable_prompts, kill_process_group_on_exit};
pub use package::{LibvirtProvider, build_schema};
pub use resources::domain::snapshots::WATCHDOG_COMMAND;
