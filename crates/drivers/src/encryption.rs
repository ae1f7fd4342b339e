//! The API server's configuration for encryption at rest.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::cipher::{self, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use crypto_secretbox::aead::Aead;
use crypto_secretbox::{KeyInit, XSalsa20Poly1305};
use kubetide_core::Secret;
use kubetide_core::codec::json::items;
use kubetide_core::codec::yaml;
use kubetide_core::config::encryption::EncryptionKey;

/// The same for files that differ only in layout and comments.
pub fn digest(config: &str) -> String {
    crate::crypto::sha256(yaml::parse(config).map_or(config.into(), |it| it.to_string()).as_bytes())
}

/// Whether an API server with this configuration could read the value that etcd has at `key`.
/// For KMS, only the key's name is compared.
pub fn can_read(config: &str, key: &str, stored: &[u8]) -> bool {
    let parts = Vec::from_iter(stored.splitn(6, |byte| *byte == b':'));
    let [b"k8s", b"enc", provider, _, name, data] = parts[..] else { return true };
    let (provider, name) = (String::from_utf8_lossy(provider), String::from_utf8_lossy(name));
    let config = yaml::parse(config).unwrap_or_default();
    let providers = items(&config["resources"]).flat_map(|it| items(&it["providers"]));
    let candidates =
        providers.map(|it| &it[&*provider]).flat_map(|it| items(&it["keys"]).chain([it]));
    candidates.filter(|it| it["name"] == *name).any(|entry| {
        let secret = BASE64_STANDARD
            .decode(entry["secret"].as_str().unwrap_or_default())
            .unwrap_or_default();
        match &*provider {
            "aescbc" => opens_cbc(&secret, data).is_some(),
            "aesgcm" => opens_gcm(&secret, key, data).is_some(),
            "secretbox" => opens_secretbox(&secret, data).is_some(),
            _ => true,
        }
    })
}

/// CBC has no tag, so the proof is the magic number that starts every stored object.
fn opens_cbc(secret: &[u8], data: &[u8]) -> Option<()> {
    let algorithm = match secret.len() {
        16 => &cipher::AES_128,
        24 => &cipher::AES_192,
        _ => &cipher::AES_256,
    };
    let key = UnboundCipherKey::new(algorithm, secret).ok()?;
    let (iv, text) = data.split_first_chunk::<16>()?;
    let (key, mut text) = (PaddedBlockDecryptingKey::cbc_pkcs7(key).ok()?, text.to_vec());
    let plain = key.decrypt(&mut text, DecryptionContext::Iv128(iv.into())).ok()?;
    (plain.starts_with(b"k8s\0") || plain.starts_with(b"{\"")).then_some(())
}

fn opens_gcm(secret: &[u8], etcd_key: &str, data: &[u8]) -> Option<()> {
    let sizes = [&aead::AES_128_GCM, &aead::AES_192_GCM, &aead::AES_256_GCM];
    let key = LessSafeKey::new(sizes.into_iter().find_map(|it| UnboundKey::new(it, secret).ok())?);
    let (nonce, text) = data.split_first_chunk()?;
    let nonce = Nonce::assume_unique_for_key(*nonce);
    key.open_in_place(nonce, Aad::from(etcd_key), &mut text.to_vec()).ok().map(drop)
}

fn opens_secretbox(secret: &[u8], data: &[u8]) -> Option<()> {
    let (nonce, text) = data.split_first_chunk::<24>()?;
    XSalsa20Poly1305::new_from_slice(secret).ok()?.decrypt(nonce.into(), text).ok().map(drop)
}

pub fn new_key() -> EncryptionKey {
    let name = format!("key-{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"));
    EncryptionKey {
        name,
        secret: Secret::new(BASE64_STANDARD.encode(crate::crypto::random::<32>())),
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::cipher::{EncryptionContext, PaddedBlockEncryptingKey};

    use super::*;

    const KEY: &str = "/registry/secrets/shop/till";

    fn config(provider: &str, name: &str, secret: u8) -> String {
        let secret = BASE64_STANDARD.encode([secret; 32]);
        format!(
            "resources: [{{providers: [{{{provider}: {{keys: [{{name: {name}, secret: '{secret}'}}]}}}}]}}]"
        )
    }

    #[test]
    fn only_the_key_that_wrote_a_secret_reads_it() {
        let [mut cbc, mut gcm] = [(); 2].map(|()| b"k8s\0 with: colons".to_vec());
        let key = UnboundCipherKey::new(&cipher::AES_256, &[1; 32]).unwrap();
        let key = PaddedBlockEncryptingKey::cbc_pkcs7(key).unwrap();
        key.less_safe_encrypt(&mut cbc, EncryptionContext::Iv128([b':'; 16].into())).unwrap();
        let key = LessSafeKey::new(UnboundKey::new(&aead::AES_256_GCM, &[1; 32]).unwrap());
        key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key([b':'; 12]),
            Aad::from(KEY),
            &mut gcm,
        )
        .unwrap();
        let sealed = XSalsa20Poly1305::new(&[1; 32].into())
            .encrypt(&[b':'; 24].into(), &b"k8s"[..])
            .unwrap();
        for (provider, iv, text) in
            [("aescbc", 16, cbc), ("aesgcm", 12, gcm), ("secretbox", 24, sealed)]
        {
            let stored =
                [format!("k8s:enc:{provider}:v1:one:{}", ":".repeat(iv)).into_bytes(), text]
                    .concat();
            let reads = |name, secret| can_read(&config(provider, name, secret), KEY, &stored);
            assert_eq!([reads("one", 1), reads("one", 2), reads("two", 1)], [true, false, false]);
        }
        assert!(can_read("", KEY, b"k8s\0 in the clear"));
    }

    #[test]
    fn a_comment_is_no_difference_and_a_key_is() {
        let (one, other) = (config("aescbc", "one", 1), config("aescbc", "one", 2));
        assert_eq!(digest(&one), digest(&format!("# ours\r\n{one}\r\n")));
        assert_ne!(digest(&one), digest(&other));
    }
}
