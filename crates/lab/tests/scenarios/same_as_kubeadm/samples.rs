//! Directories of kubeadm configs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kubetide_lab::DEFAULT_RELEASE;

pub const OWN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/configs");

pub struct Sample {
    pub name: String,
    pub text: String,
}

impl Sample {
    pub fn all_in(directory: &Path) -> Result<Vec<Self>> {
        let mut samples = Vec::new();
        for path in entries(directory)? {
            if path.extension().is_some_and(|extension| extension == "yaml") {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                samples.push(Self { name, text: fs::read_to_string(&path)? });
            }
        }
        ensure!(!samples.is_empty(), "{} has no *.yaml", directory.display());
        Ok(samples)
    }

    pub fn for_release(&self, version: &str) -> Self {
        let [from, to] = [DEFAULT_RELEASE, version].map(|to| format!("kubernetesVersion: v{to}"));
        let mut text = self.text.replace(&from, &to);
        if version != DEFAULT_RELEASE {
            // kubeadm 1.33 does not know etcd 3.6, and gives it the flags of 3.5.
            text = text.replace("imageTag: 3.6.", "imageTag: 3.5.2");
        }
        Self { name: self.name.clone(), text }
    }

    pub fn is_meant_to_be_valid(&self, version: &str) -> bool {
        !self.name.starts_with("invalid-") && !self.says(&format!("invalid in {version}"))
    }

    pub fn wants_certificates(&self) -> bool {
        self.says("certificates")
    }

    pub fn is_for_init(&self) -> bool {
        self.text.contains("kind: InitConfiguration")
            || self.text.contains("kind: ClusterConfiguration")
    }

    pub fn is_v1beta3(&self) -> bool {
        self.text.contains("kubeadm.k8s.io/v1beta3")
    }

    /// Whether its `kubernetesVersion` is of a minor release such as `1.32`.
    pub fn names_minor(&self, minor: &str) -> bool {
        let versions = self.text.lines().filter_map(|line| line.strip_prefix("kubernetesVersion:"));
        let mut versions = versions.map(|text| text.trim_matches([' ', '"', '\'', 'v']));
        versions.any(|version| version.starts_with(&format!("{minor}.")))
    }

    fn says(&self, directive: &str) -> bool {
        self.text.lines().any(|line| line.strip_prefix("# lab: ") == Some(directive))
    }
}

/// Every file under a directory, at any depth.
pub fn files_under(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in entries(directory)? {
        files.extend(if path.is_dir() { files_under(&path)? } else { vec![path] });
    }
    Ok(files)
}

fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(directory).with_context(|| format!("cannot list {directory:?}"))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
