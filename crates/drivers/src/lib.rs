//! One module for each outside thing. Drivers look and act; they never decide what should happen.

pub mod delete;
pub mod files;
pub mod network;
pub mod packages;
pub mod program;
