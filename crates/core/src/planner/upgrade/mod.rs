//! Upgrading one node.
