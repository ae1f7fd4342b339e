//! What the control planes really run with, to compare them by.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::future::{join_all, try_join_all};
use kubetide_core::config::DEFAULT_BIND_PORT;
use kubetide_core::etcd::{EtcdAccess, EtcdCredential, EtcdUrl};
use kubetide_core::facts::{Manifests, StaticPod};
use kubetide_core::health::drift::{ControlPlanes, ENCRYPTION};
use kubetide_core::health::{ClusterView, ServerView};
use kubetide_core::kube::{ApiAccess, Component, KUBE_SYSTEM, Kind};
use kubetide_core::{Problem, Secret};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::etcd::Etcd;
use kubetide_drivers::{encryption, files, pki};
use serde_json::Value;

use super::etcd::LONG_TIMEOUT;
use super::{nodes, probing_api, shared_keys, with_retries};

pub const ENCRYPTION_CONFIG: &str = "encryption configuration";

const POLICY_FILES: [(&str, &str); 5] = [
    ("admission configuration", "admission-control-config-file"),
    ("audit policy", "audit-policy-file"),
    ("authentication configuration", "authentication-config"),
    ("authorization configuration", "authorization-config"),
    ("OIDC CA", "oidc-ca-file"),
];

/// By their mirror pods.
pub async fn control_planes(api: &Api) -> Result<ControlPlanes, ApiError> {
    let read = async || try_join_all(Component::ALL.map(|it| nodes::mirror_pods(api, it))).await;
    let mut hosts = ControlPlanes::new();
    for (component, pods) in Component::ALL.into_iter().zip(with_retries(read).await?) {
        for pod in pods {
            if let Some(Ok(node)) = pod["spec"]["nodeName"].as_str().map(str::parse) {
                hosts.entry(node).or_default().insert(component, StaticPod::from_mirror(pod));
            }
        }
    }
    Ok(hosts)
}

/// The text of the file on this host that a flag of the API server names.
pub fn named_by(manifests: &Manifests, flag: &str) -> Option<(PathBuf, String)> {
    let pod = manifests.get(&Component::ApiServer)?;
    let path = pod.container_spec().on_host(Path::new(pod.flag(flag)?))?;
    Some((path.clone(), files::read(&path).ok()?))
}

/// A digest of each file that must be the same on every control plane, by what it is called.
pub fn shared_files(manifests: &Manifests) -> BTreeMap<String, String> {
    let text = |flag| named_by(manifests, flag).map(|(_, text)| text);
    let signing_key =
        text("service-account-signing-key-file").and_then(|it| pki::Key::parse(&it).ok());
    let front_proxy =
        text("requestheader-client-ca-file").and_then(|it| pki::certificate(&it).ok());
    let digests = [
        (ENCRYPTION_CONFIG, text(ENCRYPTION).map(|it| encryption::digest(&it))),
        ("service account signing key", signing_key.map(|key| key.key_id())),
        ("front proxy CA", front_proxy.map(|ca| ca.pin.to_string())),
    ];
    let policies =
        POLICY_FILES.map(|(what, flag)| (what, text(flag).map(|it| encryption::digest(&it))));
    digests
        .into_iter()
        .chain(policies)
        .filter_map(|(what, digest)| Some((what.into(), digest?)))
        .collect()
}

/// Unset until the host has the client certificate, which a join may bring.
pub fn external_etcd(manifests: &Manifests) -> Option<EtcdAccess> {
    let text = |flag| named_by(manifests, flag).map(|(_, text)| text);
    let servers = manifests.get(&Component::ApiServer)?.flag("etcd-servers")?;
    let credential = EtcdCredential::Text {
        ca: text("etcd-cafile")?,
        certificate: text("etcd-certfile")?,
        key: Secret::new(text("etcd-keyfile")?),
    };
    Some(EtcdAccess { credential, hints: EtcdUrl::list(servers).collect() })
}

/// This host's encryption configuration, if it cannot read the cluster's newest system Secrets.
pub async fn wrong_encryption_keys(
    manifests: &Manifests,
    api: &Api,
    etcd: &EtcdAccess,
) -> Result<Option<PathBuf>, Problem> {
    const SAMPLES: usize = 3;
    let Some((path, config)) = named_by(manifests, ENCRYPTION) else { return Ok(None) };
    let prefix = manifests.get(&Component::ApiServer).and_then(|pod| pod.flag("etcd-prefix"));
    let prefix = prefix.unwrap_or("registry").trim_matches('/');
    let describe = |secret: &Value| {
        let text = |field: &str| secret["metadata"][field].as_str().map(String::from);
        text("creationTimestamp").zip(text("name"))
    };
    let all = Kind::Secret.collection_path(Some(KUBE_SYSTEM));
    let mut secrets = with_retries(async || api.list_as(&all, describe).await).await?;
    secrets.sort();
    let (client, _) = Etcd::new(etcd).await?.confirmed_members(LONG_TIMEOUT).await?;
    for (_, name) in secrets.iter().rev().take(SAMPLES) {
        let key = format!("/{prefix}/secrets/{KUBE_SYSTEM}/{name}");
        if client.get(&key).await?.is_some_and(|it| !encryption::can_read(&config, &key, &it.value))
        {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// Adds what only `doctor` compares. What cannot be read is left out.
pub async fn add_to(view: &mut ClusterView) {
    let Some(access) = view.api.known().map(|api| api.access.clone()) else { return };
    let stored = async {
        let api = probing_api(&access).await.ok()?;
        let (hosts, map) =
            tokio::try_join!(control_planes(&api), nodes::kubeadm_config(&api)).ok()?;
        Some((hosts, nodes::cluster_config(&map, DEFAULT_BIND_PORT).ok()?))
    };
    let ready = view.servers.iter_mut().filter(|(_, server)| server.trouble.is_none());
    let keys =
        join_all(ready.map(|(address, server)| add_keys(access.clone().at(*address), server)));
    view.arguments = tokio::join!(stored, keys).0;
}

async fn add_keys(access: ApiAccess, server: &mut ServerView) {
    let Ok(api) = probing_api(&access).await else { return };
    // The selector matches none, and still takes the server through each of them.
    let none = format!(
        "{}?labelSelector=kubetide.dev%2Fnone",
        Kind::Secret.collection_path(Some(KUBE_SYSTEM))
    );
    let (secrets, ids) = tokio::join!(api.text(&none), shared_keys::signing_key_ids(&api));
    server.secrets_error =
        secrets.err().filter(ApiError::is_storage_failure).map(|it| it.to_string());
    server.signing_keys = ids.map(|mut ids| {
        ids.sort();
        ids.join(" ")
    });
}
