//! Randomness, and the two small protocols that rest on a shared secret.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{constant_time, digest, hmac};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use kubetide_core::kube::Checksum;
use kubetide_core::kube::token::{BootstrapToken, CertificateKey, TokenId};
use kubetide_core::state::prepared::Stamp;

use crate::files::{self, FileError};

/// Must run before the first TLS connection.
pub fn install() {
    // It fails only if a provider is installed already, which is then this same one.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
}

/// The generator takes 40 ms to seed, which would otherwise delay the first key or connection.
pub fn seed_in_background() {
    std::thread::spawn(random::<1>);
}

pub fn random<const LENGTH: usize>() -> [u8; LENGTH] {
    let mut bytes = [0; LENGTH];
    aws_lc_rs::rand::fill(&mut bytes).expect("aws-lc aborts rather than fail to give random bytes");
    bytes
}

/// As `sha256sum` prints it.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

pub fn new_token() -> BootstrapToken {
    BootstrapToken::generate(&mut || random::<1>()[0])
}

pub fn new_certificate_key() -> CertificateKey {
    CertificateKey::from_bytes(random())
}

/// A certificate key that the holder of the CA's key can derive again, so that uploading the CAs
/// again does not invalidate a join command that was printed earlier.
pub fn derived_certificate_key(ca_key: &str, owner: &TokenId) -> CertificateKey {
    let key = hmac::Key::new(hmac::HMAC_SHA256, ca_key.trim().as_bytes());
    let tag = hmac::sign(&key, format!("kubetide certificate key {owner}").as_bytes());
    CertificateKey::from_bytes(std::array::from_fn(|index| tag.as_ref()[index]))
}

/// Decrypts one value of the Secret `kubeadm-certs`, as the API returns it.
pub fn open_shared(key: &CertificateKey, base64: &str) -> Option<String> {
    String::from_utf8(open(key, &STANDARD.decode(base64).ok()?)?).ok()
}

/// Whether `jws` is the detached signature that the token's holder would make of `content`.
pub fn is_signed_by(token: &BootstrapToken, content: &str, jws: &str) -> bool {
    let header = URL_SAFE_NO_PAD.encode(format!(r#"{{"alg":"HS256","kid":"{}"}}"#, token.id()));
    let key = hmac::Key::new(hmac::HMAC_SHA256, token.secret().as_bytes());
    let tag = hmac::sign(&key, format!("{header}.{}", URL_SAFE_NO_PAD.encode(content)).as_bytes());
    let expected = format!("{header}..{}", URL_SAFE_NO_PAD.encode(tag));
    constant_time::verify_slices_are_equal(expected.as_bytes(), jws.as_bytes()).is_ok()
}

/// Encrypts as kubeadm does: the nonce, the ciphertext, the tag.
pub fn seal(key: &CertificateKey, plain: &[u8]) -> Option<Vec<u8>> {
    let nonce = random::<NONCE_LEN>();
    let mut sealed = plain.to_vec();
    cipher(key)?
        .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
        .ok()?;
    Some([&nonce[..], &sealed].concat())
}

/// `None` if it was encrypted with another key.
fn open(key: &CertificateKey, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, rest) = sealed.split_first_chunk::<NONCE_LEN>()?;
    let mut buffer = rest.to_vec();
    let plain =
        cipher(key)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut buffer);
    plain.ok().map(|plain| plain.to_vec())
}

fn cipher(key: &CertificateKey) -> Option<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, key.bytes()).ok().map(LessSafeKey::new)
}

/// Passes bytes on, and measures them.
pub(crate) struct Measured<W> {
    out: W,
    hash: digest::Context,
    size: u64,
}

impl<W: Write> Measured<W> {
    pub fn new(out: W) -> Self {
        Self { out, hash: digest::Context::new(&digest::SHA256), size: 0 }
    }

    pub fn finish(self) -> Stamp {
        Stamp { size: self.size, sha256: Checksum::from_digest(self.hash.finish().as_ref()) }
    }
}

impl<W: Write> Write for Measured<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hash.update(&bytes[..written]);
        self.size += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

pub(crate) fn copy_measured(from: impl Read, to: impl Write) -> io::Result<Stamp> {
    let mut to = Measured::new(to);
    io::copy(&mut BufReader::with_capacity(files::BUFFER, from), &mut to)?;
    Ok(to.finish())
}

pub fn measure(path: &Path) -> Result<Stamp, FileError> {
    File::open(path)
        .and_then(|file| copy_measured(file, io::sink()))
        .map_err(files::failed("read", path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_its_own_token_and_content_only() {
        const JWS: &str =
            "eyJhbGciOiJIUzI1NiIsImtpZCI6ImFiY2RlZiJ9..jGfh3cAKffhbjQqP1x03VRxdhcDip6Xp1PFxbB0P9vg";
        let token = |text: &str| text.parse().unwrap();
        assert!(is_signed_by(&token("abcdef.0123456789abcdef"), "hello\n", JWS));
        assert!(!is_signed_by(&token("abcdef.0123456789abcdef"), "hello", JWS));
        assert!(!is_signed_by(&token("abcdef.1123456789abcdef"), "hello\n", JWS));
    }

    #[test]
    fn only_the_same_key_opens_what_was_sealed() {
        let key = new_certificate_key();
        let sealed = seal(&key, b"pem").unwrap();
        assert_eq!(open(&key, &sealed).as_deref(), Some(&b"pem"[..]));
        assert_eq!(open(&new_certificate_key(), &sealed), None);
        assert_eq!(open(&key, &sealed[..5]), None);
    }
}
