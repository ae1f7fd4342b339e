//! Keys and X.509 certificates.

mod issue;
mod key;
mod read;
mod request;
mod served;
mod store;

pub use issue::{Issuer, request, self_signed};
pub use key::Key;
use kubetide_core::{Problem, problem};
pub(crate) use read::der_blocks;
pub use read::{
    certificate, certificates, has_pem, is_signed_by, observe_pair, only_keys, only_pinned, pins,
};
pub use request::asked_in;
pub use served::served_certificate;
pub use store::{replace_combined, replace_pair, write_like};

fn no_certificate() -> Problem {
    problem!(InvalidFile, "it holds no PEM certificate that can be read")
}

fn no_key() -> Problem {
    problem!(InvalidFile, "it holds no RSA or ECDSA private key that can be read")
}

/// Signing fails over a name or a validity period that was asked for.
fn failed<E: std::fmt::Display>(action: &'static str) -> impl FnOnce(E) -> Problem {
    move |error| problem!(InvalidConfig, "cannot {action}: {error}")
}

fn to_pem(label: &str, der: impl Into<Vec<u8>>) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), unix)
}
