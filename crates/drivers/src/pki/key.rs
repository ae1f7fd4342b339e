//! Private keys, kept together with their text.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::{AsDer, EcPrivateKeyRfc5915Der};
use aws_lc_rs::signature::{self, EcdsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kubetide_core::config::KeyAlgorithm;
use kubetide_core::{Problem, Secret};
use rcgen::{KeyPair, PublicKeyData, RsaKeySize};
use x509_parser::der_parser::der::parse_der_sequence;

use super::{failed, no_key, to_pem};

/// rcgen would write a loaded PKCS#1 or SEC1 key back under the PKCS#8 label, which Go then
/// rejects. So the text is never made from the parsed key.
pub struct Key {
    pub(super) pair: KeyPair,
    pem: Secret,
}

impl Key {
    /// In the forms that kubeadm writes: PKCS#1 for RSA and SEC1 for ECDSA.
    pub fn generate(algorithm: KeyAlgorithm) -> Result<Self, Problem> {
        const ACTION: &str = "generate a key";
        let rsa = |size| {
            let pair =
                KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size).map_err(failed(ACTION))?;
            let (_, pkcs8) = parse_der_sequence(pair.serialized_der()).map_err(failed(ACTION))?;
            let inner = pkcs8.as_sequence().ok().and_then(|fields| fields.get(2)?.as_slice().ok());
            Ok::<_, Problem>(to_pem("RSA PRIVATE KEY", inner.ok_or_else(no_key)?))
        };
        let ecdsa = |curve| {
            let pair = EcdsaKeyPair::generate(curve).map_err(failed(ACTION))?;
            let sec1: EcPrivateKeyRfc5915Der =
                pair.private_key().as_der().map_err(failed(ACTION))?;
            Ok(to_pem("EC PRIVATE KEY", sec1.as_ref()))
        };
        Self::parse(&match algorithm {
            KeyAlgorithm::Rsa2048 => rsa(RsaKeySize::_2048),
            KeyAlgorithm::Rsa3072 => rsa(RsaKeySize::_3072),
            KeyAlgorithm::Rsa4096 => rsa(RsaKeySize::_4096),
            KeyAlgorithm::EcdsaP256 => ecdsa(&signature::ECDSA_P256_SHA256_ASN1_SIGNING),
            KeyAlgorithm::EcdsaP384 => ecdsa(&signature::ECDSA_P384_SHA384_ASN1_SIGNING),
        }?)
    }

    /// Takes the first key in the text; `openssl ecparam` puts its parameters before it.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let blocks = pem::parse_many(text).map_err(|_| no_key())?;
        let block = blocks.iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
        let pair = block.and_then(|block| KeyPair::try_from(block.contents()).ok());
        Ok(Self { pair: pair.ok_or_else(no_key)?, pem: Secret::new(text) })
    }

    pub fn pem(&self) -> &Secret {
        &self.pem
    }

    /// The key ID under which an API server publishes the public key.
    pub fn key_id(&self) -> String {
        URL_SAFE_NO_PAD.encode(digest(&SHA256, &self.pair.subject_public_key_info()))
    }

    pub fn public_pem(&self) -> String {
        to_pem("PUBLIC KEY", self.pair.subject_public_key_info())
    }
}
