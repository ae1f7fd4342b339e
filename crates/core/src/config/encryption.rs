//! `encryptSecrets`, and the API server's configuration for encryption at rest.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Arg, ClusterConfig};
use crate::codec::yaml;
use crate::kube::{Kind, paths};
use crate::{Problem, Secret, problem};

pub const FLAG: &str = "encryption-provider-config";
const KEYED: [&str; 3] = ["secretbox", "aesgcm", "aescbc"];
/// What can be written again under a new key.
const KINDS: [Kind; 2] = [Kind::Secret, Kind::ConfigMap];

impl ClusterConfig {
    /// The file that `encryptSecrets` has given the API server.
    pub fn own_encryption(&self) -> Option<PathBuf> {
        let own = self.certificates_dir.join(paths::ENCRYPTION_FILE);
        Arg::last(&self.api_server.extra_args, FLAG)
            .filter(|path| *own == **path)
            .map(PathBuf::from)
    }

    pub(super) fn encrypt_secrets(&mut self) -> Result<(), Problem> {
        let (args, own) =
            (&mut self.api_server.extra_args, self.certificates_dir.join(paths::ENCRYPTION_FILE));
        match Arg::last(args, FLAG) {
            None => args.push(Arg::new(FLAG, own.display())),
            Some(path) if *own == *path => {}
            Some(_) => {
                return Err(problem!(InvalidConfig, "the API server has an --{FLAG} of its own")
                    .next("keep that, and leave out encryptSecrets"));
            }
        }
        Ok(())
    }
}

/// An EncryptionConfiguration with one list of providers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EncryptionConfig(Secret);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EncryptionKey {
    pub name: String,
    /// 32 bytes in base64, which suit every provider.
    pub secret: Secret,
}

impl EncryptionConfig {
    /// It encrypts nothing. secretbox, unlike aesgcm, needs no new key after so many writes.
    pub fn without_key() -> Self {
        let providers = json!([{"identity": {}}, {"secretbox": {"keys": []}}]);
        Self::of(&json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": providers}],
        }))
    }

    /// Refuses one whose key kubetide could not replace.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let config = Self(Secret::new(text));
        let document = config.document();
        let [entry] = document["resources"].as_array().map_or(&[][..], Vec::as_slice) else {
            return Err(problem!(Unsupported, "it does not have exactly one list of providers"));
        };
        let providers = entry["providers"].as_array().map_or(&[][..], Vec::as_slice);
        if providers.iter().any(|it| it["kms"].is_object())
            || providers.first().and_then(kind_of).is_none()
        {
            return Err(problem!(Unsupported, "it uses KMS, or its first provider has no key"));
        }
        if entry["resources"].as_array().map(Vec::len) != Some(config.kinds().len()) {
            return Err(problem!(Unsupported, "it encrypts more than secrets and configmaps"));
        }
        Ok(config)
    }

    pub fn kinds(&self) -> Vec<Kind> {
        let named =
            self.document()["resources"][0]["resources"].as_array().cloned().unwrap_or_default();
        KINDS.into_iter().filter(|kind| named.contains(&kind.resource().into())).collect()
    }

    pub fn text(&self) -> &Secret {
        &self.0
    }

    /// It reads what `key` has encrypted, and writes as before.
    #[must_use]
    pub fn reading(&self, key: &EncryptionKey) -> Self {
        self.edited(|providers, place, kind| {
            providers[place][kind]["keys"]
                .as_array_mut()
                .into_iter()
                .for_each(|keys| keys.push(json!(key)))
        })
    }

    #[must_use]
    pub fn writing(&self, key: &EncryptionKey) -> Self {
        self.edited(|providers, place, kind| {
            providers[place][kind]["keys"]
                .as_array_mut()
                .into_iter()
                .for_each(|keys| keys.insert(0, json!(key)));
            providers[..=place].rotate_right(1);
        })
    }

    #[must_use]
    pub fn with_only(&self, key: &EncryptionKey) -> Self {
        self.edited(|providers, _, kind| {
            providers.retain(|it| kind_of(it).is_none());
            providers.insert(0, json!({kind: {"keys": [key]}}));
        })
    }

    /// `edit` also gets the place and the kind of the first provider that has keys.
    fn edited(&self, edit: impl FnOnce(&mut Vec<Value>, usize, &str)) -> Self {
        let mut document = self.document();
        if let Some(providers) =
            document.pointer_mut("/resources/0/providers").and_then(Value::as_array_mut)
            && let Some((place, kind)) =
                providers.iter().enumerate().find_map(|(place, it)| Some((place, kind_of(it)?)))
        {
            edit(providers, place, kind);
        }
        Self::of(&document)
    }

    fn document(&self) -> Value {
        yaml::parse(self.0.expose()).unwrap_or_default()
    }

    fn of(document: &Value) -> Self {
        Self(Secret::new(yaml::to_string(document)))
    }
}

fn kind_of(provider: &Value) -> Option<&'static str> {
    KEYED.into_iter().find(|kind| provider[kind]["keys"].is_array())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: &str) -> EncryptionKey {
        EncryptionKey { name: name.into(), secret: Secret::new("c2VjcmV0") }
    }

    fn order(config: &EncryptionConfig) -> String {
        let text = config.document()["resources"][0]["providers"].to_string();
        Vec::from_iter(text.split('"').filter(|it| ["identity", "old", "new"].contains(it)))
            .join(" ")
    }

    #[test]
    fn a_key_is_read_before_it_is_written_and_the_old_one_goes_last() {
        let (plain, old, new) = (EncryptionConfig::without_key(), &key("old"), &key("new"));
        assert_eq!(
            [plain.reading(old), plain.writing(old)].each_ref().map(order),
            ["identity old", "old identity"]
        );
        let config = EncryptionConfig::parse(plain.with_only(old).text().expose()).unwrap();
        assert_eq!(
            [config.reading(new), config.writing(new), config.with_only(new)].each_ref().map(order),
            ["old new identity", "new old identity", "new identity"]
        );
    }

    #[test]
    fn what_could_not_be_written_again_is_refused() {
        let sound = EncryptionConfig::without_key().with_only(&key("old"));
        for (from, to) in [("- secrets", "- '*.*'"), ("identity", "kms"), ("secretbox", "identity")]
        {
            assert!(
                EncryptionConfig::parse(&sound.text().expose().replace(from, to)).is_err(),
                "{to}"
            );
        }
    }
}
