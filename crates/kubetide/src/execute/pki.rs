//! Steps that make keys, certificates and kubeconfigs.

use std::path::Path;

use jiff::Timestamp;
use kubetide_core::config::KeyAlgorithm;
use kubetide_core::config::encryption::EncryptionConfig;
use kubetide_core::facts::PairPaths;
use kubetide_core::render::certs::CertSpec;
use kubetide_core::render::kubeconfig::{Credential, Kubeconfig};
use kubetide_core::step::{KeyPlace, KeyPolicy, PkiStep};
use kubetide_core::{Problem, problem};
use kubetide_drivers::encryption;
use kubetide_drivers::files;
use kubetide_drivers::pki::{self, Issuer, Key};

const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

pub fn make(step: &PkiStep) -> Result<(), Problem> {
    let now = Timestamp::now();
    match step {
        PkiStep::Authority { files, common_name, policy } => {
            let key = key_at(&files.key, policy.algorithm)?;
            let certificate = pki::self_signed(common_name, &key, now, policy.validity)?;
            Ok(files::write(&files.certificate, certificate, PUBLIC)?)
        }
        PkiStep::Certificate { files, issuer, spec, policy } => {
            let key = key_at(&files.key, policy.algorithm)?;
            let certificate = load(issuer)?.0.sign(spec, &key, now, policy.validity)?;
            Ok(files::write(&files.certificate, certificate, PUBLIC)?)
        }
        PkiStep::ServiceAccountKey { private, public, algorithm } => {
            Ok(files::write(public, key_at(private, *algorithm)?.public_pem(), PRIVATE)?)
        }
        PkiStep::EncryptionKey { path } if path.exists() => Ok(()),
        PkiStep::EncryptionKey { path } => {
            let config = EncryptionConfig::without_key().with_only(&encryption::new_key());
            Ok(files::write(path, config.text().expose(), PRIVATE)?)
        }
        PkiStep::Kubeconfig { spec, cluster_name, issuer, policy } => {
            let (credential, ca_pem) = issue_credential(&spec.spec, issuer, *policy)?;
            let user = &spec.spec.common_name;
            let kubeconfig =
                Kubeconfig::new(cluster_name, &spec.server.url(), &ca_pem, user, credential);
            Ok(files::write(&spec.path, kubeconfig.to_yaml().expose(), PRIVATE)?)
        }
        PkiStep::Request { path, key, spec, algorithm } => {
            let key = match key {
                KeyPlace::File(file) => key_at(file, *algorithm)?,
                KeyPlace::Kubeconfig { path, server, cluster_name } => {
                    let (url, user) = (server.url(), &spec.common_name);
                    let make =
                        |credential| Kubeconfig::new(cluster_name, &url, "", user, credential);
                    key_in_kubeconfig(path, *algorithm, make)?
                }
            };
            Ok(files::write(path, pki::request(spec, &key)?, PUBLIC)?)
        }
    }
}

/// A new key with its certificate, and the certificate of the CA that signed.
pub fn issue_credential(
    spec: &CertSpec,
    ca: &PairPaths,
    policy: KeyPolicy,
) -> Result<(Credential, String), Problem> {
    let ((signer, ca_pem), key) = (load(ca)?, Key::generate(policy.algorithm)?);
    let cert_pem = signer.sign(spec, &key, Timestamp::now(), policy.validity)?;
    Ok((Credential::Certificate { cert_pem, key_pem: key.pem().clone() }, ca_pem))
}

/// The key of the kubeconfig that is there, or else of the one that `make` builds around a new key.
fn key_in_kubeconfig(
    path: &Path,
    algorithm: KeyAlgorithm,
    make: impl FnOnce(Credential) -> Kubeconfig,
) -> Result<Key, Problem> {
    if let Some(text) = files::read_optional(path)? {
        let embedded = Kubeconfig::parse(&text)?.client_key_data();
        return embedded.and_then(|pem| Key::parse(pem.expose()).ok()).ok_or_else(|| {
            problem!(InvalidFile, "{} exists, and holds no key", path.display())
                .next("move it away, or choose another directory with --kubeconfig-dir")
        });
    }
    let key = Key::generate(algorithm)?;
    let kubeconfig =
        make(Credential::Certificate { cert_pem: String::new(), key_pem: key.pem().clone() });
    files::write(path, kubeconfig.to_yaml().expose(), PRIVATE)?;
    Ok(key)
}

/// The key is written before its certificate: a certificate alone would pass for an external CA's.
fn key_at(path: &Path, algorithm: KeyAlgorithm) -> Result<Key, Problem> {
    if let Some(text) = files::read_optional(path)? {
        return Key::parse(&text).map_err(|problem| problem.of(path.display()));
    }
    let key = Key::generate(algorithm)?;
    files::write(path, key.pem().expose(), PRIVATE)?;
    Ok(key)
}

pub(super) fn load(ca: &PairPaths) -> Result<(Issuer, String), Problem> {
    let pem = files::read(&ca.certificate)?;
    let issuer = Issuer::new(&pem, &files::read(&ca.key)?)
        .map_err(|error| problem!(InvalidFile, "{}: {error}", ca.certificate.display()))?;
    Ok((issuer, pem))
}
