//! Connections to libvirt and handles to its objects. The only user of `virt`.
//!
//! Every call here blocks.

mod backup;
mod block_commit;
mod block_copy;
mod block_job;
mod call;
mod connection;
pub mod directory;
mod domain;
mod download;
mod error;
mod events;
mod free_space;
mod host;
mod hot_plug;
mod interface;
mod known_messages;
mod lookup_result;
pub mod migration;
mod monitor;
mod network;
mod noninteractive;
mod object;
pub mod parallel;
pub mod readable_files;
mod retry;
mod secret;
mod snapshot;
mod storage;
mod typed_parameters;
mod upload;
pub mod versions;

pub use block_commit::BlockCommit;
pub use block_copy::{BlockCopyError, CopyDomain};
pub use block_job::CopyDepth;
pub use domain::{AddressSource, DomainHandle, NvramAction};
pub use error::{IgnoreNotFound, LibvirtErrorKind, get_errno, has_error_kind, is_permission_error};
pub use events::EventSubscription;
pub use host::{Host, HostIdentity, HostRegistry, get_or_try_init};
pub use known_messages::KnownMessage;
pub use lookup_result::{LookupResult, OBJECT_NOT_FOUND};
pub use monitor::OpenImage;
pub use network::{DhcpLease, NetworkHandle, NetworkSection, UpdateScope};
pub use noninteractive::{disable_prompts, kill_process_group_on_exit, read_client_configuration};
pub use object::ObjectHandle;
pub use retry::{RetryPolicy, retry_immediately, retry_operation};
pub use secret::SecretHandle;
pub use snapshot::RevertedState;
pub use storage::{ManagedVolume, PoolHandle, VolumeHandle};
