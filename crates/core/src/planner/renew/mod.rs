//! `certs renew`.

mod inventory;

pub use inventory::{Inventory, Renewable, Standing, for_upgrade};
