//! Reading certificates.

use std::net::IpAddr;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::Secret;
use kubetide_core::config::KeyAlgorithm;
use kubetide_core::facts::{Certificate, KeyState, Pair};
use kubetide_core::kube::CaPin;
use rcgen::PublicKeyData;
use x509_parser::prelude::{GeneralName, X509Certificate};
use x509_parser::public_key::PublicKey;

use super::{Key, no_certificate, to_pem};

/// Every certificate in a PEM text; at least one.
pub fn certificates(pem: &str) -> Result<Vec<Certificate>, Problem> {
    der_blocks(pem)?.iter().map(|der| describe(&parse(der)?).ok_or_else(no_certificate)).collect()
}

/// The first of them.
pub fn certificate(pem: &str) -> Result<Certificate, Problem> {
    Ok(certificates(pem)?.swap_remove(0))
}

pub fn pins(pem: &str) -> Result<Vec<CaPin>, Problem> {
    Ok(certificates(pem)?.into_iter().map(|certificate| certificate.pin).collect())
}

/// The certificates of a bundle whose keys these pins name.
pub fn only_pinned(pem: &str, pins: &[CaPin]) -> Result<String, Problem> {
    let is_pinned = |der: &Vec<u8>| {
        parse(der).is_ok_and(|parsed| pins.contains(&CaPin::from_spki_der(parsed.public_key().raw)))
    };
    let pinned = der_blocks(pem)?.into_iter().filter(is_pinned);
    Ok(pinned.map(|der| to_pem("CERTIFICATE", der)).collect())
}

/// Without the certificates that the kubelet keeps in the same file.
pub fn only_keys(pem: &Secret) -> Secret {
    let blocks = pem::parse_many(pem.expose()).unwrap_or_default().into_iter();
    let keys = blocks.filter(|block| block.tag().ends_with("PRIVATE KEY"));
    Secret::new(keys.map(|block| to_pem(block.tag(), block.contents())).collect::<String>())
}

/// Whether the first certificate leads to one in `ca_pem`, through those that follow it.
pub fn is_signed_by(chain_pem: &str, ca_pem: &str) -> bool {
    let (Ok(chain), Ok(cas)) = (der_blocks(chain_pem), der_blocks(ca_pem)) else { return false };
    let signs = |issuer: &[u8], subject: &[u8]| match (parse(issuer), parse(subject)) {
        (Ok(issuer), Ok(subject)) => subject.verify_signature(Some(issuer.public_key())).is_ok(),
        _ => false,
    };
    for (index, link) in chain.iter().enumerate() {
        if cas.iter().any(|ca| signs(ca, link)) {
            return true;
        }
        // Anyone who has a leaf's key can sign with it.
        let is_ca = |der: &[u8]| parse(der).is_ok_and(|it| it.is_ca());
        if !chain.get(index + 1).is_some_and(|next| is_ca(next) && signs(next, link)) {
            break;
        }
    }
    false
}

/// `issuer_pem` is unset for a CA.
pub fn observe_pair(
    pem: &str,
    key_pem: Option<&str>,
    issuer_pem: Option<&str>,
) -> Result<Pair, Problem> {
    let certificate = certificate(pem)?;
    let key = match key_pem.map(Key::parse) {
        None => KeyState::Missing,
        Some(Err(error)) => KeyState::Unusable(error.to_string()),
        Some(Ok(key))
            if CaPin::from_spki_der(&key.pair.subject_public_key_info()) == certificate.pin =>
        {
            KeyState::Matches
        }
        Some(Ok(_)) => KeyState::Unusable("it is not its certificate's key".into()),
    };
    Ok(Pair { certificate, key, chains: issuer_pem.is_none_or(|issuer| is_signed_by(pem, issuer)) })
}

pub(crate) fn der_blocks(pem: &str) -> Result<Vec<Vec<u8>>, Problem> {
    let blocks = pem::parse_many(pem).map_err(|_| no_certificate())?;
    let certificates = blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE");
    let ders: Vec<_> = certificates.map(pem::Pem::into_contents).collect();
    if ders.is_empty() { Err(no_certificate()) } else { Ok(ders) }
}

pub(super) fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Problem> {
    Ok(x509_parser::parse_x509_certificate(der).map_err(|_| no_certificate())?.1)
}

pub(super) fn describe(certificate: &X509Certificate) -> Option<Certificate> {
    let (mut dns_names, mut ips) = (Vec::new(), Vec::new());
    let sans = certificate.subject_alternative_name().ok()?;
    for name in sans.iter().flat_map(|extension| &extension.value.general_names) {
        match name {
            GeneralName::DNSName(name) => dns_names.push((*name).to_owned()),
            GeneralName::IPAddress(bytes) => ips.push(match <[u8; 4]>::try_from(*bytes) {
                Ok(v4) => IpAddr::from(v4),
                Err(_) => IpAddr::from(<[u8; 16]>::try_from(*bytes).ok()?),
            }),
            _ => {}
        }
    }
    let common_name = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let validity = certificate.validity();
    let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
    Some(Certificate {
        pin: CaPin::from_spki_der(certificate.public_key().raw),
        common_name: common_name.unwrap_or_default().to_owned(),
        organizations: certificate
            .subject()
            .iter_organization()
            .filter_map(|it| it.as_str().ok())
            .map(String::from)
            .collect(),
        is_ca: certificate.is_ca(),
        algorithm: algorithm(certificate),
        not_before: time(validity.not_before.timestamp()),
        not_after: time(validity.not_after.timestamp()),
        dns_names,
        ips,
    })
}

/// Whether the text has a whole PEM block. An API server takes public keys in several forms.
pub fn has_pem(text: &str) -> bool {
    pem::parse_many(text).is_ok_and(|blocks| !blocks.is_empty())
}

fn algorithm(certificate: &X509Certificate) -> Option<KeyAlgorithm> {
    match certificate.public_key().parsed().ok()? {
        PublicKey::RSA(key) if key.key_size() > 3072 => Some(KeyAlgorithm::Rsa4096),
        PublicKey::RSA(key) if key.key_size() > 2048 => Some(KeyAlgorithm::Rsa3072),
        PublicKey::RSA(_) => Some(KeyAlgorithm::Rsa2048),
        PublicKey::EC(point) if point.key_size() > 256 => Some(KeyAlgorithm::EcdsaP384),
        PublicKey::EC(_) => Some(KeyAlgorithm::EcdsaP256),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaf_is_no_intermediate() {
        use kubetide_core::render::certs::CertSpec;

        use crate::pki::{Issuer, self_signed};

        let (now, day) = (Timestamp::now(), std::time::Duration::from_hours(24));
        let [ca_key, node_key] = [(); 2].map(|()| Key::generate(KeyAlgorithm::EcdsaP256).unwrap());
        let sign = |issuer: &str, key: &Key, user| {
            let issuer = Issuer::new(issuer, key.pem().expose()).unwrap();
            issuer.sign(&CertSpec::client(user, None), &node_key, now, day).unwrap()
        };
        let ca = self_signed("ca", &ca_key, now, day).unwrap();
        let node = sign(&ca, &ca_key, "node");
        assert!(is_signed_by(&node, &ca));
        assert!(!is_signed_by(&(sign(&node, &node_key, "admin") + &node), &ca));
    }
}
