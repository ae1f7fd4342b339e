//! Where a cluster file has binaries, images and objects come from.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cluster_file::read_path;
use super::document::Field;
use crate::kube::{Checksum, ImageRef, KubernetesVersion, Url, is_dns_name, split_host_port};
use crate::{Problem, Secret, problem};

#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub bundle: Option<PathBuf>,
    /// Stands in for the sites of the projects' releases.
    pub mirror: Option<Url>,
    /// Unset, each host keeps what it has.
    pub registries: Option<Vec<Registry<PathBuf, Password>>>,
    /// For the bundle, beside those that the cluster and its manifests name.
    pub images: Vec<ImageRef>,
    pub manifests: Vec<ManifestSource>,
}

/// As the file names its CA and password, or by default with both read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registry<Ca = String, Key = Secret> {
    /// As in an image's name: a host, perhaps with a port.
    pub name: String,
    pub mirrors: Vec<Url>,
    pub ca: Option<Ca>,
    pub login: Option<(String, Key)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Password {
    File(PathBuf),
    Variable(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum ManifestSource {
    File(PathBuf),
    Url { url: Url, sha256: Checksum },
    Chart(Chart),
}

#[derive(Clone, PartialEq)]
pub struct Chart {
    /// Also the release's.
    pub name: String,
    /// `https://` or `oci://`.
    pub repo: String,
    pub version: String,
    pub namespace: String,
    pub values: Value,
}

/// Its values may be secrets.
impl fmt::Debug for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the chart {} {}", self.name, self.version)
    }
}

impl Chart {
    /// For `helm`, which reads the values from its standard input.
    pub fn helm_arguments(&self, kubernetes: &KubernetesVersion) -> Vec<String> {
        let Self { name, repo, version, namespace, .. } = self;
        let mut words = Vec::from(["template", "--include-crds", "--values=-"].map(String::from));
        words.extend([
            format!("--version={version}"),
            format!("--namespace={namespace}"),
            format!("--kube-version={kubernetes}"),
        ]);
        if repo.starts_with("oci://") {
            words.extend([name.clone(), format!("{}/{name}", repo.trim_end_matches('/'))]);
        } else {
            words.extend([format!("--repo={repo}"), name.clone(), name.clone()]);
        }
        words
    }
}

impl ManifestSource {
    /// What a bundle knows it by. A file is never in one.
    pub fn key(&self) -> Option<Checksum> {
        match self {
            Self::File(_) => None,
            Self::Url { sha256, .. } => Some(sha256.clone()),
            Self::Chart(Chart { name, repo, version, namespace, values }) => {
                Some(Checksum::of(json!([name, repo, version, namespace, values]).to_string()))
            }
        }
    }
}

impl fmt::Display for ManifestSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Url { url, .. } => url.fmt(f),
            Self::Chart(chart) => write!(f, "{chart:?}"),
        }
    }
}

pub(super) fn read(root: &Field, dir: &Path) -> Result<Sources, Problem> {
    let (bundle, registries) = (root.get("bundle"), root.get("registries"));
    let manifests = root.get("manifests").items();
    Ok(Sources {
        bundle: bundle.is_set().then(|| read_path(&bundle, dir)).transpose()?,
        mirror: root.get("mirror").parse()?,
        registries: registries.is_set().then(|| read_registries(&registries, dir)).transpose()?,
        images: root.get("images").parse_each()?,
        manifests: manifests
            .iter()
            .map(|entry| read_manifest(entry, dir))
            .collect::<Result<_, _>>()?,
    })
}

fn read_registries(list: &Field, dir: &Path) -> Result<Vec<Registry<PathBuf, Password>>, Problem> {
    let mut registries: Vec<Registry<_, _>> = Vec::new();
    for field in list.items() {
        let name = field.get("name").required_text()?.to_ascii_lowercase();
        field.get("name").ensure(
            split_host_port(&name).is_ok(),
            "must be a host, perhaps with a port, such as docker.io",
        )?;
        field
            .ensure(registries.iter().all(|other| other.name != name), "names a registry twice")?;
        let mirrors: Vec<Url> = field.get("mirrors").parse_each()?;
        let are_plain = mirrors.iter().all(|url| !url.expose().contains(['@', '?']));
        field
            .get("mirrors")
            .ensure(are_plain, "cannot hold credentials; give the mirror an entry of its own")?;

        let path =
            |key| field.get(key).is_set().then(|| read_path(&field.get(key), dir)).transpose();
        let login = match (
            field.get("username").text(),
            path("passwordFile")?,
            field.get("passwordVariable").text(),
        ) {
            (None, None, None) => None,
            (Some(user), Some(file), None) => Some((user.into(), Password::File(file))),
            (Some(user), None, Some(variable)) => {
                Some((user.into(), Password::Variable(variable.into())))
            }
            _ => {
                return Err(field.problem(
                    "needs username together with either passwordFile or passwordVariable",
                ));
            }
        };
        registries.push(Registry { name, mirrors, ca: path("caFile")?, login });
    }
    Ok(registries)
}

fn read_manifest(entry: &Field, dir: &Path) -> Result<ManifestSource, Problem> {
    if !entry.value.is_object() {
        let is_url = entry.text().is_some_and(|text| text.contains("://"));
        entry.ensure(!is_url, "must be a file; a URL is written {url: URL, sha256: CHECKSUM}")?;
        return Ok(ManifestSource::File(read_path(entry, dir)?));
    }
    let has = |keys: &[&str]| keys.iter().any(|key| entry.get(key).is_set());
    let is_chart = has(&["chart", "repo", "version", "namespace", "values"]);
    entry.ensure(
        is_chart != has(&["url", "sha256"]),
        "must have either url or chart, with the fields that go with it",
    )?;
    if !is_chart {
        let url: Url = entry.get("url").required()?;
        let sha256 = entry
            .get("sha256")
            .required()
            .map_err(|it| it.next(format!("to find it: curl -fsSL {url} | sha256sum")))?;
        return Ok(ManifestSource::Url { url, sha256 });
    }
    let name = |key| {
        entry.get(key).read(|text| match is_dns_name(text) {
            true => Ok(text.to_owned()),
            false => Err(problem!(InvalidConfig, "{text:?} is not a name in lower case")),
        })
    };
    let (repo, values) = (entry.get("repo").required_text()?, entry.get("values").value);
    let is_repo = ["https://", "http://", "oci://"].iter().any(|scheme| repo.starts_with(scheme));
    // It becomes an argument of a process.
    entry.get("repo").ensure(
        is_repo && !repo.contains('@'),
        "must be an https:// or oci:// URL, without credentials",
    )?;
    Ok(ManifestSource::Chart(Chart {
        name: name("chart")?.ok_or_else(|| entry.get("chart").problem("is required"))?,
        version: entry.get("version").required_text()?,
        namespace: name("namespace")?.unwrap_or("default".into()),
        values: if values.is_null() { json!({}) } else { values.clone() },
        repo,
    }))
}
