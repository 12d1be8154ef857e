//! The subcommands that run without the Pulumi engine.

pub mod discover;
pub mod doctor;
pub mod snapshot_watchdog;
