//! Where backups are kept: on this machine, or in an S3 bucket.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::kube::Url;
use crate::{Problem, Secret, problem};

const SCHEME: &str = "s3://";

/// An archive, or a directory of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    pub bucket: Option<Box<Bucket>>,
    /// In a bucket, a key or a prefix.
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub name: String,
    pub server: BucketServer,
}

/// What is unset comes from the usual `AWS_` variables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BucketServer {
    pub endpoint: Option<Url>,
    pub region: Option<String>,
    pub access: BucketAccess,
}

/// The contents of `caFile` and `credentialsFile`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BucketAccess {
    pub ca: Option<String>,
    pub key: Option<AccessKey>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AccessKey {
    pub id: String,
    pub secret: Secret,
}

impl Location {
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self { bucket: None, path: path.into() }
    }

    pub fn as_local(&self) -> Option<&Path> {
        self.bucket.is_none().then_some(&self.path)
    }

    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        Self { bucket: self.bucket.clone(), path: self.path.join(name) }
    }

    #[must_use]
    pub fn parent(&self) -> Self {
        Self { bucket: self.bucket.clone(), path: self.path.parent().unwrap_or(&self.path).into() }
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    #[must_use]
    pub fn served_by(mut self, server: &BucketServer) -> Self {
        self.bucket.iter_mut().for_each(|bucket| bucket.server = server.clone());
        self
    }
}

impl FromStr for Location {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let Some(rest) = text.strip_prefix(SCHEME) else { return Ok(Self::local(text)) };
        let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+=".contains(c));
        // The text is not quoted: it may have a password in it.
        if name.is_empty()
            || !is_plain(rest)
            || key.split('/').any(|part| [".", ".."].contains(&part))
        {
            return Err(problem!(
                Usage,
                "it is not {SCHEME}BUCKET/PATH, in letters, digits and / . _ - + ="
            ));
        }
        let bucket = Bucket { name: name.into(), server: BucketServer::default() };
        Ok(Self {
            bucket: Some(Box::new(bucket)),
            path: key.split('/').filter(|it| !it.is_empty()).collect(),
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.bucket {
            Some(bucket) => write!(f, "{SCHEME}{}/{}", bucket.name, self.path.display()),
            None => self.path.display().fmt(f),
        }
    }
}

impl FromStr for AccessKey {
    type Err = Problem;

    /// As in `~/.aws/credentials`, or in a file of environment variables.
    fn from_str(text: &str) -> Result<Self, Problem> {
        let values = |wanted: &'static str| {
            text.lines().filter_map(|line| line.split_once('=')).filter_map(move |(name, value)| {
                let name = name.trim().trim_start_matches("export ").trim();
                name.eq_ignore_ascii_case(wanted).then(|| value.trim().trim_matches(['"', '\'']))
            })
        };
        let only = |name| match Vec::from_iter(values(name))[..] {
            [] | [""] => Err(problem!(InvalidConfig, "it has no line {name} = VALUE")),
            [value] => Ok(value.to_owned()),
            _ => Err(problem!(InvalidConfig, "it has several keys")
                .next("give the backups' key a file of its own")),
        };
        if values("aws_session_token").next().is_some() {
            return Err(problem!(InvalidConfig, "it has a session token, which would expire")
                .next("use a key that lasts"));
        }
        Ok(Self {
            id: only("aws_access_key_id")?,
            secret: Secret::new(only("aws_secret_access_key")?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_a_bucket_and_a_clean_key() {
        let shown = |text: &str| text.parse::<Location>().map(|it| it.join("a.tar").to_string());
        assert_eq!(shown("s3://ops").unwrap(), "s3://ops/a.tar");
        assert_eq!(shown("s3://ops//k8s/prod/").unwrap(), "s3://ops/k8s/prod/a.tar");
        for bad in ["s3://", "s3://me:hunter2@ops/k8s", "s3://ops/../other", "s3://ops/k8s?x"] {
            assert!(!shown(bad).unwrap_err().summary.contains("hunter2"));
        }
    }

    #[test]
    fn a_key_is_read_however_it_is_saved() {
        let expected = AccessKey { id: "AKIA".into(), secret: Secret::new("s/3=") };
        let profile = "[default]\r\n# aws_access_key_id = old\r\naws_access_key_id = AKIA \r\naws_secret_access_key=s/3=";
        let shell = "export AWS_SECRET_ACCESS_KEY='s/3='\nexport AWS_ACCESS_KEY_ID=\"AKIA\"\n";
        assert_eq!(
            [profile, shell].map(|text| text.parse::<AccessKey>().unwrap()),
            [expected.clone(), expected]
        );
        for bad in [
            "",
            "AKIA:s/3=",
            &format!("{profile}\n{shell}"),
            &format!("{shell}AWS_SESSION_TOKEN=t"),
        ] {
            assert!(!bad.parse::<AccessKey>().unwrap_err().summary.contains("s/3="));
        }
    }
}
