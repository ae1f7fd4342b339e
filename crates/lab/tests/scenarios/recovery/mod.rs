//! Backups and lost quorum.
