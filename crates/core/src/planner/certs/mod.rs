//! `certs renew` and `certs generate-csr`.

pub mod generate_csr;
pub mod renew;
