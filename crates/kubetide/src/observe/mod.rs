//! Observes the host and the cluster, and changes neither.

pub mod address;
pub mod admin;
pub mod agent;
pub mod api_clients;
pub mod backup;
pub mod certs;
pub mod cluster_view;
pub mod discovery;
pub mod drift;
pub mod endpoint;
pub mod etcd;
pub mod host_view;
pub mod init;
pub mod join;
pub mod join_credentials;
mod join_etcd;
pub mod listed_objects;
pub mod local_endpoint;
pub mod maintenance;
pub mod nodes;
pub mod prepare;
pub mod reconfigure;
pub mod recovery;
pub mod remove;
pub mod reports;
pub mod reset;
pub mod rotation;
pub mod setup;
mod shared_keys;
pub mod split_brain;
pub mod static_pods;
pub mod this_host;
pub mod this_node;
pub mod unfinished;
pub mod upgrade;
mod vip_environment;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use kubetide_core::facts::{Files, Node, Runtime, Unit};
use kubetide_core::kube::{ApiAccess, Component, CriSocket, HostPort, NodeName, ObjectRef, paths};
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::state::{Membership, Stored};
use kubetide_core::{Code, Fact, Problem, Secret};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{files, pki, state, systemd};

/// For an observation whose failure only means that the planner waits, or does without.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// The record and the journal, if they still describe this host, and the evidence for that.
/// `ca_file` is where the CA would be if no record names the place.
pub fn stored(ca_file: &Path) -> Result<(Stored, Membership), Problem> {
    let on_disk = state::load()?;
    let recorded = on_disk.record.as_ref().map(|record| record.ca_file.clone());
    let marks = membership(recorded.as_deref().unwrap_or(ca_file))?;
    let stored = on_disk.still_true_of(&marks);
    let marks = if stored == Stored::default() { membership(ca_file)? } else { marks };
    Ok((stored, marks))
}

/// For a caller that knows of no other place for the CA than the usual one.
fn usual_stored() -> Result<(Stored, Membership), Problem> {
    stored(Path::new(paths::DEFAULT_CA_CERT))
}

fn membership(ca_file: &Path) -> Result<Membership, Problem> {
    Ok(Membership {
        ca: files::read_optional(ca_file)?.and_then(|pem| pki::pins(&pem).ok()).unwrap_or_default(),
        has_kubelet_conf: files::exists(Path::new(paths::KUBELET_CONF))?,
        has_manifests: Component::ALL.iter().any(|component| component.manifest_path().exists()),
        kubelet_keys_created: kubelet_keys_created(),
    })
}

pub fn kubelet_keys_created() -> Option<Timestamp> {
    std::fs::metadata(paths::KUBELET_PKI_DIR)
        .and_then(|directory| directory.created())
        .ok()?
        .try_into()
        .ok()
}

fn read_files(paths: impl IntoIterator<Item = PathBuf>) -> Result<Files, Problem> {
    let mut found = Files::default();
    for path in paths {
        if let Some(text) = files::read_optional(&path)? {
            found.0.insert(path, Secret::new(text));
        }
    }
    Ok(found)
}

fn is_visible_file(path: &Path) -> bool {
    path.is_file() && path.file_name().is_some_and(|it| !it.as_encoded_bytes().starts_with(b"."))
}

/// Unknown for the problem's summary alone, without its details and its advice.
fn fact<T>(result: Result<T, Problem>) -> Fact<T> {
    Fact::from_result(result.map_err(|problem| problem.summary))
}

/// Asks all at once, and keeps the answers of those that have one.
async fn gather<T, C: FromIterator<T>>(
    asked: impl Iterator<Item: Future<Output = Option<T>>>,
) -> C {
    join_all(asked).await.into_iter().flatten().collect()
}

async fn kubelet_unit() -> Fact<Unit> {
    Fact::from_lookup(systemd::unit(systemd::KUBELET).await)
}

async fn runtime_with_sandbox_image(socket: &CriSocket) -> Fact<Runtime> {
    Fact::from_result(async { Cri::new(socket)?.describe_with_sandbox_image().await }.await)
}

/// Retries, since an etcd election or a departing control plane makes the API fail briefly.
pub async fn with_retries<T>(
    mut read: impl AsyncFnMut() -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    const PAUSES: [Duration; 3] =
        [Duration::from_millis(300), Duration::from_secs(1), Duration::from_secs(2)];
    for pause in PAUSES {
        match read().await {
            Err(error) if !error.is_permanent() && !error.is(401) && !error.is(403) => {
                tokio::time::sleep(error.retry_after().unwrap_or(pause)).await
            }
            outcome => return outcome,
        }
    }
    read().await
}

pub async fn node(access: &ApiAccess, name: &NodeName) -> Fact<Node> {
    let reference = ObjectRef::node(name);
    let object = with_retries(async || Api::connect(access).await?.get(&reference).await);
    Fact::from_lookup(object.await).and_then(|object| {
        Node::from_object(&object)
            .map_or_else(|| Fact::Unknown("it is not a Node".into()), Fact::Known)
    })
}

/// A client that soon gives up on each request.
async fn probing_api(access: &ApiAccess) -> Result<Api, ApiError> {
    Ok(Api::connect(access).await?.within(PROBE_TIMEOUT))
}

/// The API server's client, if it is ready.
pub async fn ready_api(access: &ApiAccess) -> Result<Api, Problem> {
    let api = Api::connect(access).await?;
    api.clone().within(PROBE_TIMEOUT).text("/readyz").await.map_err(not_ready)?;
    Ok(api)
}

/// `/readyz` answers 500 while the API server is not ready, which is not a rejection.
fn not_ready(error: ApiError) -> Problem {
    if error.is(500) { Problem::new(Code::ApiDown, error.to_string()) } else { error.into() }
}

/// The addresses that an endpoint stands for.
pub async fn resolve(endpoint: &HostPort) -> Fact<BTreeSet<IpAddr>> {
    match tokio::time::timeout(PROBE_TIMEOUT, tokio::net::lookup_host(endpoint.to_string())).await {
        Ok(Ok(found)) => Fact::Known(found.map(|address| address.ip()).collect()),
        Ok(Err(_)) => Fact::Absent,
        Err(_) => Fact::Unknown("the resolver does not answer".into()),
    }
}

/// The server that a kubeconfig names.
pub fn server_of(kubeconfig: &Path) -> Option<HostPort> {
    HostPort::from_url(read_kubeconfig(kubeconfig).ok()?.server()).ok()
}

pub fn read_kubeconfig(path: &Path) -> Result<Kubeconfig, Problem> {
    Kubeconfig::parse(&files::read(path)?)
}
