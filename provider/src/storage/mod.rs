//! Host-side volume logic: lookup, records, backing chains and usage. It does not depend on `framework` or `resources`.

pub mod access;
pub mod attachments;
pub mod backing_chain;
pub mod definition;
mod format;
pub mod incomplete_marker;
pub mod keyring;
pub mod lookup;
pub mod metadata_secret;
pub mod moves;
pub mod pool_constraints;
pub mod pool_type;
mod provenance;
pub mod record;
pub mod root_squash;
pub mod settings;
pub mod snapshot_journal;
pub mod snapshot_names;
pub mod stale_data;
pub mod usage;
pub mod volume_ids;
