//! Kubernetes versions.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use crate::codec::text::serde_as_text;
use crate::{Problem, problem};

/// A semantic version, shown with its `v`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KubernetesVersion {
    numbers: [u32; 3],
    /// Empty, or a pre-release from `-` and build metadata from `+`.
    suffix: String,
}

impl KubernetesVersion {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { numbers: [major, minor, patch], suffix: String::new() }
    }

    pub fn major(&self) -> u32 {
        self.numbers[0]
    }

    pub fn minor(&self) -> u32 {
        self.numbers[1]
    }

    pub fn patch(&self) -> u32 {
        self.numbers[2]
    }

    /// Without what a build has added after the numbers.
    #[must_use]
    pub fn release(&self) -> Self {
        Self { numbers: self.numbers, suffix: String::new() }
    }

    /// The major and the minor.
    pub fn series(&self) -> (u32, u32) {
        (self.major(), self.minor())
    }

    /// An image tag cannot hold `+`.
    pub fn image_tag(&self) -> String {
        self.to_string().replace('+', "_")
    }

    /// Orders as semver does: a release after its pre-releases, numbers before words.
    fn precedence(&self) -> impl Ord + '_ {
        let pre_release = self.suffix.split('+').next().and_then(|text| text.strip_prefix('-'));
        let parts = pre_release.into_iter().flat_map(|text| text.split('.'));
        let parts: Vec<_> = parts.map(|part| part.parse::<u64>().map_err(|_| part)).collect();
        (self.numbers, pre_release.is_none(), parts, &self.suffix)
    }
}

impl Ord for KubernetesVersion {
    fn cmp(&self, other: &Self) -> Ordering {
        self.precedence().cmp(&other.precedence())
    }
}

impl PartialOrd for KubernetesVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for KubernetesVersion {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let bare = text.strip_prefix('v').unwrap_or(text);
        let (numbers, suffix) = bare.split_at(bare.find(['-', '+']).unwrap_or(bare.len()));
        let numbers: Option<Vec<u32>> = numbers.split('.').map(|part| part.parse().ok()).collect();
        let suffix_is_valid = suffix.len() != 1
            && suffix.chars().all(|c| c.is_ascii_alphanumeric() || ".-+".contains(c));
        match numbers.and_then(|numbers| numbers.try_into().ok()) {
            Some(numbers) if suffix_is_valid => Ok(Self { numbers, suffix: suffix.to_owned() }),
            _ => Err(problem!(Usage, "{text:?} is not a version such as v1.34.3")),
        }
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(f, "v{major}.{minor}.{patch}{}", self.suffix)
    }
}

serde_as_text!(KubernetesVersion);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_order_as_semver() {
        let texts = ["v1.9.0", "v1.34.0-rc.2", "v1.34.0-rc.10", "v1.34.0", "v1.34.3+vendor.1"];
        let versions = texts.map(|text| text.parse::<KubernetesVersion>().unwrap());
        assert!(versions.is_sorted());
        assert_eq!(versions.map(|version| version.to_string()), texts);
        for bad in ["", "1.34", "v1.34.x", "1.34.3.1", "1.34.3-", "1.34.3-a b"] {
            assert!(bad.parse::<KubernetesVersion>().is_err(), "{bad}");
        }
    }
}
