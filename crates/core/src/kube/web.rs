//! The address of something to download, and the checksum that it must have.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::codec::text::checked_text;
use crate::{Problem, problem, serde_as_text};

/// It is shown without its query and its user, which may be secrets.
#[derive(Clone, PartialEq, Eq)]
pub struct Url(String);

impl Url {
    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn is_https(&self) -> bool {
        self.0.starts_with("https://")
    }

    /// The host, with its port if it has one, and the path without the slashes at its ends.
    pub fn parts(&self) -> (&str, &str) {
        let rest = self.0.split_once("://").unwrap_or_default().1;
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        (authority.rsplit('@').next().unwrap_or_default(), path.trim_end_matches('/'))
    }

    /// Of a registry's mirror: what comes before a repository's name. People write it with and
    /// without the API's `/v2`.
    pub fn repository_prefix(&self) -> &str {
        match self.parts().1 {
            "v2" => "",
            path => path.strip_prefix("v2/").unwrap_or(path),
        }
    }

    /// `https://HOST/PATH`, or with a mirror `MIRROR/HOST/PATH`.
    pub(crate) fn of(mirror: Option<&Self>, host_and_path: &str) -> Self {
        Self(format!(
            "{}/{host_and_path}",
            mirror.map_or("https:/", |it| it.0.trim_end_matches('/'))
        ))
    }
}

impl FromStr for Url {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let url = Self(text.to_owned());
        let is_web = url.is_https() || text.starts_with("http://");
        if is_web && !url.parts().0.is_empty() && text.chars().all(|c| c.is_ascii_graphic()) {
            return Ok(url);
        }
        Err(problem!(Usage, "it is not an https:// or http:// URL"))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((host, path), secure) = (self.parts(), if self.is_https() { "s" } else { "" });
        write!(f, "http{secure}://{host}{}{path}", if path.is_empty() { "" } else { "/" })
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

serde_as_text!(Url, expose);

checked_text!(
    /// A SHA-256, as `sha256sum` prints it.
    Checksum
);

impl Checksum {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::from_digest(&Sha256::digest(bytes))
    }

    pub fn from_digest(digest: &[u8]) -> Self {
        Self(hex::encode(digest))
    }

    /// From a published file: one checksum alone, or a line for each file, perhaps amid a signature.
    pub fn published_for(file_name: &str, text: &str) -> Option<Self> {
        let named = text.lines().find_map(|line| {
            let (checksum, name) = line.split_once(' ')?;
            (name.trim().rsplit(['/', '*']).next() == Some(file_name)).then_some(checksum)
        });
        named.unwrap_or(text.trim()).parse().ok()
    }
}

impl FromStr for Checksum {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        match hex::decode(text.strip_prefix("sha256:").unwrap_or(text)) {
            Ok(digest) if digest.len() == 32 => Ok(Self::from_digest(&digest)),
            _ => Err(problem!(Usage, "a SHA-256 is 64 hex digits")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_projects_checksum_file_is_read() {
        let (own, other) = (Checksum::of("a"), Checksum::of("b"));
        let signed = format!(
            "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{other}  runc.arm64\n{own}  runc.amd64\n"
        );
        for text in [format!("{own}"), format!("{own}\r\n"), format!("{own} *runc.amd64\n"), signed]
        {
            assert_eq!(Checksum::published_for("runc.amd64", &text).as_ref(), Some(&own), "{text}");
        }
        for text in [format!("{other}  runc.arm64"), "<html>".into()] {
            assert_eq!(Checksum::published_for("runc.amd64", &text), None);
        }
    }

    #[test]
    fn a_url_is_shown_without_its_secrets() {
        let url: Url = "https://me:secret@host:8443/a/b?signature=secret".parse().unwrap();
        assert_eq!(format!("{url} {url:?}"), "https://host:8443/a/b https://host:8443/a/b");
    }

    #[test]
    fn a_mirror_has_one_prefix_however_it_is_written() {
        for (path, prefix) in
            [("", ""), ("/v2/", ""), ("/hub", "hub"), ("/v2/hub/", "hub"), ("/v2cache", "v2cache")]
        {
            assert_eq!(
                format!("https://m.example{path}").parse::<Url>().unwrap().repository_prefix(),
                prefix
            );
        }
    }
}
