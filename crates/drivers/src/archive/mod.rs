//! Backup archives.
