//! Bootstrap tokens and certificate keys. Neither shows its secret unless asked by name.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::codec::text::{checked_text, keywords, serde_as_text};
use crate::{Code, Problem, Secret, problem};

/// The group that kubeadm's RBAC rules allow to join nodes.
pub const DEFAULT_GROUP: &str = "system:bootstrappers:kubeadm:default-node-token";
const DEFAULT_TTL: Duration = Duration::from_hours(24);
pub const SECRET_TYPE: &str = "bootstrap.kubernetes.io/token";

const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
const ID_LENGTH: usize = 6;
const SECRET_LENGTH: usize = 16;

fn is_token_part(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| ALPHABET.contains(&byte))
}

checked_text!(
    /// The public half of a token.
    TokenId
);

impl TokenId {
    pub fn secret_name(&self) -> String {
        format!("bootstrap-token-{self}")
    }
}

impl FromStr for TokenId {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        if is_token_part(text, ID_LENGTH) {
            return Ok(Self(text.to_owned()));
        }
        Err(problem!(Usage, "a token ID is 6 lower-case letters or digits"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootstrapToken {
    id: TokenId,
    secret: Secret,
}

impl BootstrapToken {
    pub fn generate(random_byte: &mut impl FnMut() -> u8) -> Self {
        // Bytes past the last whole multiple of the alphabet would favour its first characters.
        let fair = 256 - 256 % ALPHABET.len();
        let mut characters = std::iter::repeat_with(|| usize::from(random_byte()))
            .filter(|&byte| byte < fair)
            .map(|byte| char::from(ALPHABET[byte % ALPHABET.len()]));
        let id = TokenId(characters.by_ref().take(ID_LENGTH).collect());
        Self { id, secret: Secret::new(characters.take(SECRET_LENGTH).collect::<String>()) }
    }

    pub fn id(&self) -> &TokenId {
        &self.id
    }

    /// The half after the dot, which is also the key that signs `cluster-info`.
    pub fn secret(&self) -> &str {
        self.secret.expose()
    }

    pub fn expose(&self) -> String {
        format!("{}.{}", self.id, self.secret())
    }
}

impl FromStr for BootstrapToken {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        match text.split_once('.') {
            Some((id, secret))
                if is_token_part(id, ID_LENGTH) && is_token_part(secret, SECRET_LENGTH) =>
            {
                Ok(Self { id: TokenId(id.to_owned()), secret: Secret::new(secret) })
            }
            _ => Err(Problem::new(
                Code::Usage,
                "the token is malformed: it must match [a-z0-9]{6}.[a-z0-9]{16}",
            )
            .next("copy it again, or on a control plane run: kubetide token create")),
        }
    }
}

serde_as_text!(BootstrapToken, expose);

/// The AES-256 key under which a cluster's CAs are uploaded for new control planes.
#[derive(Clone, PartialEq, Eq)]
pub struct CertificateKey([u8; 32]);

impl CertificateKey {
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn expose(&self) -> String {
        hex::encode(self.0)
    }
}

impl fmt::Debug for CertificateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CertificateKey(<secret>)")
    }
}

impl FromStr for CertificateKey {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| {
            problem!(Usage, "the certificate key is malformed: it must be 64 hex digits")
        })?;
        Ok(Self(bytes))
    }
}

serde_as_text!(CertificateKey, expose);

keywords!(TokenUsage {
    Authentication = "authentication",
    Signing = "signing",
} else "is not a token usage: use signing or authentication");

impl TokenUsage {
    pub(crate) fn secret_key(self) -> String {
        format!("usage-bootstrap-{self}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TokenLifetime {
    Ttl(Duration),
    Until(Timestamp),
    Forever,
}

impl TokenLifetime {
    /// As in `--ttl`, where zero means for ever.
    pub fn from_ttl(ttl: Duration) -> Self {
        if ttl.is_zero() { Self::Forever } else { Self::Ttl(ttl) }
    }

    pub fn expiry(self, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Ttl(ttl) if ttl.is_zero() => None,
            Self::Ttl(ttl) => Some(now.checked_add(ttl).unwrap_or(Timestamp::MAX)),
            Self::Until(time) => Some(time),
            Self::Forever => None,
        }
    }
}

/// A token to create. Without `token`, a random one is made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenSpec {
    pub token: Option<BootstrapToken>,
    pub description: Option<String>,
    pub lifetime: TokenLifetime,
    pub usages: Vec<TokenUsage>,
    pub groups: Vec<String>,
}

impl Default for TokenSpec {
    fn default() -> Self {
        Self {
            token: None,
            description: None,
            lifetime: TokenLifetime::Ttl(DEFAULT_TTL),
            usages: TokenUsage::ALL.to_vec(),
            groups: vec![DEFAULT_GROUP.to_owned()],
        }
    }
}

impl TokenSpec {
    pub fn validate(&self) -> Result<(), Problem> {
        if !self.groups.is_empty() && !self.usages.contains(&TokenUsage::Authentication) {
            return Err(problem!(Usage, "a token with groups needs the usage 'authentication'"));
        }
        match self.groups.iter().find(|group| !is_bootstrap_group(group)) {
            Some(group) => Err(problem!(Usage, "{group:?} is not a valid token group")
                .detail("a group matches system:bootstrappers:[a-z0-9:-]{0,255}[a-z0-9]")),
            None => Ok(()),
        }
    }
}

fn is_bootstrap_group(group: &str) -> bool {
    group.strip_prefix("system:bootstrappers:").is_some_and(|name| {
        (1..=256).contains(&name.len())
            && !name.ends_with([':', '-'])
            && name.bytes().all(|byte| ALPHABET.contains(&byte) || b":-".contains(&byte))
    })
}

/// A token as the cluster holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedToken {
    pub token: BootstrapToken,
    pub description: Option<String>,
    pub expires: Option<Timestamp>,
    pub usages: Vec<TokenUsage>,
    pub groups: Vec<String>,
}

impl ListedToken {
    pub fn from_secret(secret: &Value) -> Result<Self, Problem> {
        let name = secret["metadata"]["name"].as_str().unwrap_or_default();
        let invalid =
            |why| problem!(InvalidFile, "Secret {name:?} is not a bootstrap token: {why}");
        let field = |key: &str| {
            let bytes = BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned()).filter(|text| !text.is_empty())
        };
        let token = (field("token-id").zip(field("token-secret")))
            .and_then(|(id, secret)| format!("{id}.{secret}").parse::<BootstrapToken>().ok())
            .ok_or_else(|| invalid("token-id or token-secret is missing or malformed"))?;
        if name != token.id.secret_name() {
            return Err(invalid("its name does not match its token-id"));
        }
        let expires = field("expiration").map(|time| time.parse()).transpose();
        let groups = field("auth-extra-groups").unwrap_or_default();
        Ok(Self {
            token,
            description: field("description"),
            expires: expires.map_err(|_| invalid("its expiration is not an RFC 3339 time"))?,
            usages: (TokenUsage::ALL.into_iter())
                .filter(|usage| field(&usage.secret_key()).as_deref() == Some("true"))
                .collect(),
            groups: groups.split_terminator(',').map(str::to_owned).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_stay_out_of_errors_and_debug_output() {
        for bad in ["abcdef.0123456789abcde", "ABCDEF.0123456789abcdef", "abcdef:0123456789abcdef"]
        {
            let problem = bad.parse::<BootstrapToken>().unwrap_err();
            assert!(!problem.to_string().contains("0123"), "{problem}");
        }
        let token: BootstrapToken = "abcdef.0123456789abcdef".parse().unwrap();
        assert!(!format!("{token:?}").contains("0123"));
        assert_eq!(format!("{:?}", CertificateKey([7; 32])), "CertificateKey(<secret>)");
    }

    #[test]
    fn generation_skips_the_bytes_that_would_bias_it() {
        let mut bytes = [251, 252, 253, 254, 255, 0].into_iter().cycle();
        let token = BootstrapToken::generate(&mut || bytes.next().unwrap());
        assert_eq!(token.expose(), "z0z0z0.z0z0z0z0z0z0z0z0");
    }

    #[test]
    fn a_token_reads_back_and_one_wrong_character_spoils_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let token = BootstrapToken::generate(&mut || random.u8(..));
            let key = CertificateKey(std::array::from_fn(|_| random.u8(..)));
            assert_eq!(token.expose().parse().as_ref(), Ok(&token));
            assert_eq!(key.expose().parse().as_ref(), Ok(&key));
            let mut spoil = |mut text: String| {
                let place = random.usize(..text.len());
                text.replace_range(
                    place..=place,
                    ["", "G", " ", "é", "..", "00"][random.usize(..6)],
                );
                text
            };
            assert!(spoil(token.expose()).parse::<BootstrapToken>().is_err());
            assert!(spoil(key.expose()).parse::<CertificateKey>().is_err());
        }
    }

    #[test]
    fn groups_need_the_prefix_and_authentication() {
        let spec = TokenSpec::default;
        assert_eq!(spec().validate(), Ok(()));
        assert!(TokenSpec { groups: vec!["system:masters".into()], ..spec() }.validate().is_err());
        assert!(TokenSpec { usages: vec![TokenUsage::Signing], ..spec() }.validate().is_err());
    }
}
