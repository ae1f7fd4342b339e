//! A floating address that is never left on a dead API server.

mod adoption;
mod announce;
mod bgp;
pub mod routed;
