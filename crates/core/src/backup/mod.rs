//! Backups: what goes into an archive, how it describes itself, and what it is called.
//! docs/backup.md has the format.

mod completeness;
mod gather;
mod index;
mod metadata;
mod name;
mod rebuilt;
mod retention;
mod sources;

pub use completeness::Completeness;
pub use gather::{Found, Gathered, gather};
pub use index::{
    ConfigOrigin, Entry, Etcd, FORMAT_VERSION, FileOwner, Index, MAX_FILE_BYTES, MAX_INDEX_BYTES,
    Role, Snapshot, is_clean_absolute, is_clean_relative, mode_behind,
};
pub use metadata::Metadata;
pub use name::{Kind, Packing, Series, scratch_dir};
pub use rebuilt::cluster_configuration;
pub use retention::{Listing, Retention, newest};
pub use sources::{HostFacts, Sources};
