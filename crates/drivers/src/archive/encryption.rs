//! Archives in age's format.
#![expect(deprecated, reason = "age prefers its post-quantum keys, and operators have the others")]

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use age::{DecryptError, Decryptor, Encryptor, IdentityFile, pq, ssh, x25519};
use kubetide_core::codec::yaml;
use kubetide_core::config::maintenance::Recipient;
use kubetide_core::state::prepared::Stamp;
use kubetide_core::{Problem, problem};

use super::tar_reader::{corrupt, unreadable};
use super::write::create_private;
use crate::crypto::{self, Measured};
use crate::files::{self, BUFFER, failed};

const MAGIC: &[u8] = b"age-encryption.org/";

/// Private keys.
pub struct Identities(Vec<Box<dyn age::Identity + Send + Sync>>);

impl Identities {
    /// From a file of `age-keygen`'s or `ssh-keygen`'s.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let bytes = files::read_bounded(path)?;
        yaml::text_of(&bytes)
            .and_then(|text| Self::parse(&text))
            .map_err(|it| it.of(path.display()))
    }

    fn parse(text: &str) -> Result<Self, Problem> {
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let text = String::from_iter(lines.map(|line| format!("{line}\n")));
        match ssh::Identity::from_buffer(text.as_bytes(), None) {
            Ok(key @ ssh::Identity::Unencrypted(_)) => Ok(Self(vec![Box::new(key)])),
            Ok(_) => Err(problem!(
                Unsupported,
                "the key has a passphrase, or is neither ed25519 nor RSA"
            )
            .next("take the passphrase off a copy of it: ssh-keygen -p -f COPY")),
            Err(_) => {
                let keys = IdentityFile::from_buffer(text.as_bytes())
                    .ok()
                    .and_then(|it| it.into_identities().ok());
                keys.filter(|keys| !keys.is_empty()).map(Self).ok_or_else(|| {
                    problem!(InvalidFile, "it has no private key of age's or SSH's")
                        .next("name the file that age-keygen wrote, not the public key")
                })
            }
        }
    }
}

pub fn is_encrypted(path: &Path) -> bool {
    let start = Some(path)
        .filter(|it| it.is_file())
        .and_then(|it| files::part(&File::open(it).ok()?, 0, MAGIC.len()));
    start.as_deref() == Some(MAGIC)
}

pub fn check(recipients: &[Recipient]) -> Result<(), Problem> {
    if recipients.is_empty() { Ok(()) } else { encryptor(recipients).map(drop) }
}

/// A host has no private key, so it adds a recipient of its own with which to read the archive
/// back. That key is never written down.
fn encryptor(recipients: &[Recipient]) -> Result<(Encryptor, Identities), Problem> {
    fn boxed(key: impl age::Recipient + 'static) -> Box<dyn age::Recipient> {
        Box::new(key)
    }
    let parse = |recipient: &Recipient| {
        let text = recipient.as_str();
        let key = (text.parse::<x25519::Recipient>().ok().map(boxed))
            .or_else(|| text.parse::<pq::Recipient>().ok().map(boxed))
            .or_else(|| text.parse::<ssh::Recipient>().ok().map(boxed));
        key.ok_or_else(|| {
            problem!(InvalidConfig, "the recipient {recipient:.24}... is not a whole key")
                .next("copy it again")
        })
    };
    let mut keys = recipients.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    // age does not mix the two kinds.
    let own: Box<dyn age::Identity + Send + Sync> =
        if recipients.iter().any(|it| it.as_str().starts_with("age1pq1")) {
            let key = pq::Identity::generate();
            keys.push(boxed(key.to_public()));
            Box::new(key)
        } else {
            let key = x25519::Identity::generate();
            keys.push(boxed(key.to_public()));
            Box::new(key)
        };
    let encryptor = Encryptor::with_recipients(keys.iter().map(AsRef::as_ref)).map_err(|_| {
        problem!(InvalidConfig, "post-quantum recipients cannot be mixed with others")
    })?;
    Ok((encryptor, Identities(vec![own])))
}

/// Writes `to` durably, and checks that it decrypts to `from`.
pub fn encrypt(from: &Path, to: &Path, recipients: &[Recipient]) -> Result<(), Problem> {
    let (encryptor, own) = encryptor(recipients)?;
    let write = || {
        let mut out = encryptor.wrap_output(create_private(to)?)?;
        let plain = crypto::copy_measured(File::open(from)?, &mut out)?;
        out.finish()?.sync_all().map(|()| plain)
    };
    let plain = write().map_err(failed("write", to))?;
    if decrypt_into(to, &own, io::sink(), to)? != plain {
        return Err(corrupt("it does not decrypt to what was encrypted").of(to.display()));
    }
    Ok(())
}

pub fn decrypt(from: &Path, identities: &Identities, to: &Path) -> Result<(), Problem> {
    decrypt_into(from, identities, create_private(to).map_err(failed("write", to))?, to).map(drop)
}

fn decrypt_into(
    from: &Path,
    identities: &Identities,
    out: impl Write,
    name: &Path,
) -> Result<Stamp, Problem> {
    let file = BufReader::with_capacity(BUFFER, File::open(from).map_err(unreadable)?);
    let keys = identities.0.iter().map(|key| key.as_ref() as &dyn age::Identity);
    let mut plain = Decryptor::new_buffered(file).and_then(|it| it.decrypt(keys)).map_err(
        |error| match error {
            DecryptError::NoMatchingKeys => {
                problem!(CredentialRejected, "it was not encrypted for this key")
                    .next("pass the private key of one of backup.recipients as --identity")
            }
            DecryptError::Io(error) => unreadable(error),
            other => corrupt(other),
        },
    )?;
    let (mut out, mut buffer) = (Measured::new(out), vec![0; BUFFER]);
    while let length @ 1.. = plain.read(&mut buffer).map_err(unreadable)? {
        out.write_all(&buffer[..length]).map_err(failed("write", name))?;
    }
    Ok(out.finish())
}

#[cfg(test)]
mod tests {
    use age::secrecy::ExposeSecret;
    use kubetide_core::Code;

    use super::*;

    #[test]
    fn only_a_whole_file_and_its_key_decrypt() {
        let (classic, new) = (x25519::Identity::generate(), pq::Identity::generate());
        let pairs = [
            (classic.to_public().to_string(), classic.to_string()),
            (new.to_public().to_string(), new.to_string()),
        ];
        let recipients = pairs.each_ref().map(|(public, _)| public.parse::<Recipient>().unwrap());
        let keys = pairs.map(|(_, key)| {
            Identities::parse(&format!("# mine\r\n {} \r\n", key.expose_secret())).unwrap()
        });
        assert!(check(&recipients).unwrap_err().summary.contains("cannot be mixed"));
        for own in [0, 1] {
            let dir = tempfile::tempdir().unwrap();
            let [plain, sealed, opened, other, cut] =
                ["a", "b", "c", "d", "e"].map(|it| dir.path().join(it));
            std::fs::write(&plain, vec![7; 200_000]).unwrap();
            encrypt(&plain, &sealed, &recipients[own..=own]).unwrap();
            assert!(is_encrypted(&sealed) && !is_encrypted(&plain));
            decrypt(&sealed, &keys[own], &opened).unwrap();
            assert_eq!(crypto::measure(&opened).unwrap(), crypto::measure(&plain).unwrap());
            assert_eq!(
                decrypt(&sealed, &keys[1 - own], &other).unwrap_err().code,
                Code::CredentialRejected
            );
            File::options().write(true).open(&sealed).unwrap().set_len(150_000).unwrap();
            assert_eq!(decrypt(&sealed, &keys[own], &cut).unwrap_err().code, Code::InvalidArchive);
        }
    }
}
