//! Reading what a cluster file refers to: its objects, and its registries' CAs and passwords.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::Secret;
use kubetide_core::bundle::Content;
use kubetide_core::codec::yaml::{self, Limits};
use kubetide_core::config::sources::{Chart, ManifestSource, Password, Registry};
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::kube::KubernetesVersion;
use kubetide_core::{Problem, problem};
use kubetide_drivers::download::Cache;
use kubetide_drivers::program::{self, ProgramError};
use kubetide_drivers::{bundle, files, pki};

use super::Supply;
use crate::output::{Activity, Progress};

const HELM_LIMIT: Duration = Duration::from_mins(5);

/// An entry of `manifests`, as text and as objects.
pub struct Rendered {
    pub text: Vec<u8>,
    pub objects: Vec<Manifest>,
}

/// With a bundle, a URL and a chart come from that alone.
pub async fn render(
    source: &ManifestSource,
    version: &KubernetesVersion,
    bundled: Option<&Supply>,
    progress: &Progress,
) -> Result<Rendered, Problem> {
    let fetch = async |activity: &Activity<'_>| match (source, bundled.zip(source.key())) {
        (_, Some((supply, key))) => {
            let (located, mut text) = (
                supply
                    .fetch(&Content::Manifests(key), activity)
                    .await
                    .map_err(|it| it.of(source))?,
                Vec::new(),
            );
            let read = bundle::read(&located)?
                .take(Limits::OBJECTS.bytes as u64 + 1)
                .read_to_end(&mut text);
            read.map(|_| text)
                .map_err(|error| problem!(Io, "cannot read {}: {error}", located.path.display()))
        }
        (ManifestSource::File(path), _) => Ok(files::read_within(Limits::OBJECTS, path)?),
        (ManifestSource::Url { url, sha256 }, _) => {
            let path =
                Cache::of_user().file(url, sha256, &|so_far| activity.waiting(so_far)).await?;
            Ok(files::read_within(Limits::OBJECTS, &path)?)
        }
        (ManifestSource::Chart(chart), _) => helm(chart, version).await,
    };
    let text = progress.step("read-manifests", "check", format!("read {source}"), fetch).await?;
    let mut objects = Manifest::parse_all(&source.to_string(), &text)?;
    if let (ManifestSource::Chart(chart), Some(key)) = (source, source.key()) {
        objects = Manifest::of_chart(objects, &chart.namespace, key.as_str());
    }
    Ok(Rendered { text, objects })
}

async fn helm(chart: &Chart, version: &KubernetesVersion) -> Result<Vec<u8>, Problem> {
    let arguments = chart.helm_arguments(version);
    let argv = Vec::from_iter(["helm"].into_iter().chain(arguments.iter().map(String::as_str)));
    match program::run(&argv, &chart.values.to_string(), HELM_LIMIT).await {
        Ok(text) => Ok(text.into_bytes()),
        Err(ProgramError::Missing { .. }) => {
            Err(problem!(NotFound, "{chart:?} is rendered by helm, which is not installed")
                .next("install helm on this machine"))
        }
        Err(error) => Err(error.into()),
    }
}

pub fn registries(
    named: Option<&[Registry<PathBuf, Password>]>,
) -> Result<Option<Vec<Registry>>, Problem> {
    let read = |Registry { name, mirrors, ca, login }: &Registry<PathBuf, Password>| {
        let named = |problem: Problem| problem.of(format!("registries: {name}"));
        let login = login.as_ref().map(|(user, source)| Ok((user.clone(), password(source)?)));
        let (ca, login) = (
            ca.as_deref().map(authority).transpose().map_err(named)?,
            login.transpose().map_err(named)?,
        );
        Ok(Registry { name: name.clone(), mirrors: mirrors.clone(), ca, login })
    };
    named.map(|all| all.iter().map(read).collect()).transpose()
}

fn authority(path: &Path) -> Result<String, Problem> {
    let text = text_of(path)?;
    // It becomes a file that anyone on the hosts may read.
    if text.contains("PRIVATE KEY") || !pki::pins(&text).is_ok_and(|pins| !pins.is_empty()) {
        return Err(problem!(
            InvalidFile,
            "{} must hold certificates as PEM, and no key",
            path.display()
        ));
    }
    Ok(text)
}

fn password(source: &Password) -> Result<Secret, Problem> {
    let (text, place) = match source {
        Password::File(path) => (text_of(path)?, path.display().to_string()),
        Password::Variable(name) => {
            (std::env::var(name).unwrap_or_default(), format!("the variable {name}"))
        }
    };
    match text.trim_end_matches(['\r', '\n']) {
        "" => Err(problem!(InvalidConfig, "{place} has no password")),
        password => Ok(Secret::new(password)),
    }
}

pub fn text_of(path: &Path) -> Result<String, Problem> {
    yaml::text_of(&files::read_bounded(path)?).map_err(|problem| problem.of(path.display()))
}
