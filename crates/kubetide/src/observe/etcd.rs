//! Observing etcd.

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::etcd::{EtcdAccess, EtcdCredential, EtcdPod, EtcdUrl, MemberStatus};
use kubetide_core::facts::{PairPaths, StaticPod};
use kubetide_core::kube::{ApiAccess, KubernetesVersion};
use kubetide_core::render::kubeconfig::{Credential, Kubeconfig};
use kubetide_core::{Problem, Secret};
use kubetide_drivers::etcd::{self, Etcd, EtcdError, LeaseId};
use kubetide_drivers::files;
use serde_json::Value;

use super::{admin, this_host};

/// A dead member delays every status check by this long, so it is short.
pub(super) const SHORT_TIMEOUT: Duration = Duration::from_millis(1500);
/// Before a refusal, a slow member gets longer than an election takes.
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(4);

/// This control plane's own etcd keys, if it is in the kubeconfig's cluster and they can be read.
pub async fn by_own_keys(kubeconfig: &Path) -> Option<EtcdAccess> {
    let stacked = this_host::member().await.ok()??;
    let on_disk = etcd::read_data_dir(stacked.data_dir.as_deref()?).ok()?;
    let access = stacked.access(on_disk.as_ref(), None);
    (admin::trusts(kubeconfig, &stacked.pki_dir.join("ca.crt")) && Etcd::new(&access).await.is_ok())
        .then_some(access)
}

/// The name of a member's pod, access to etcd through etcdctl in it, and that member's client URL.
pub(super) fn etcd_pod(object: &Value, api: &ApiAccess) -> Option<(String, EtcdAccess, EtcdUrl)> {
    let name = object["metadata"]["name"].as_str()?.to_owned();
    let pod = StaticPod::from_mirror(object.clone());
    let path = |flag| pod.flag(flag).map(PathBuf::from);
    let described = EtcdPod {
        api: api.clone(),
        name: name.clone(),
        ca: path("trusted-ca-file")?,
        client: PairPaths { certificate: path("cert-file")?, key: path("key-file")? },
        data_dir: path("data-dir")?,
    };
    let url = EtcdUrl::list(pod.flag("advertise-client-urls")?).next()?;
    let credential = EtcdCredential::Pod(Box::new(described));
    Some((name, EtcdAccess { credential, hints: [url.clone()].into() }, url))
}

/// The members' status with the short timeout, and again with the long one if that is not enough.
pub async fn status_until(
    etcd: &Etcd,
    lease: Option<LeaseId>,
    is_enough: impl Fn(&MemberStatus) -> bool,
) -> Result<MemberStatus, EtcdError> {
    match etcd.status(SHORT_TIMEOUT, lease).await {
        Ok(status) if status.confirmed && is_enough(&status) => Ok(status),
        _ => etcd.status(LONG_TIMEOUT, lease).await,
    }
}

/// As one member reports them.
pub struct Versions {
    pub server: KubernetesVersion,
    /// The one that all members have agreed on, once they have.
    pub cluster: Option<KubernetesVersion>,
}

pub async fn versions(
    url: &str,
    ca: &str,
    certificate: &str,
    key_pem: Secret,
) -> Result<Versions, Problem> {
    let credential = Credential::Certificate { cert_pem: certificate.into(), key_pem };
    let kubeconfig = Kubeconfig::new("etcd", url, ca, "client", credential);
    let api = super::probing_api(&ApiAccess::text(kubeconfig.to_yaml())).await?;
    let reply = api.get_at("/version").await?.unwrap_or_default();
    let version = |field: &str| reply[field].as_str().unwrap_or_default().parse();
    Ok(Versions { server: version("etcdserver")?, cluster: version("etcdcluster").ok() })
}

/// That of a member with this manifest.
pub fn quota_in(pod: Option<&StaticPod>) -> u64 {
    const DEFAULT: u64 = 2 << 30;
    pod.and_then(|pod| pod.flag("quota-backend-bytes")?.parse().ok())
        .filter(|bytes| *bytes > 0)
        .unwrap_or(DEFAULT)
}

/// That of a running member. While etcd is full, its mirror pod cannot follow its manifest.
pub(super) async fn quota_at(access: &EtcdAccess, url: &EtcdUrl) -> Option<u64> {
    let EtcdCredential::Files { ca, client } = &access.credential else { return None };
    let (cert_pem, key_pem) =
        (files::read(&client.certificate).ok()?, Secret::new(files::read(&client.key).ok()?));
    let config = Kubeconfig::new(
        "etcd",
        &url.0,
        &files::read(ca).ok()?,
        "etcd",
        Credential::Certificate { cert_pem, key_pem },
    );
    let metrics = super::probing_api(&ApiAccess::text(config.to_yaml()))
        .await
        .ok()?
        .text("/metrics")
        .await
        .ok()?;
    let bytes = metrics.lines().find_map(|line| {
        line.strip_prefix("etcd_server_quota_backend_bytes ")?.parse::<f64>().ok()
    })?;
    (bytes > 0.0).then_some(bytes as u64)
}

pub(super) async fn restored_from(access: &EtcdAccess) -> Option<Timestamp> {
    Etcd::new(access)
        .await
        .ok()?
        .confirmed_members(LONG_TIMEOUT)
        .await
        .ok()?
        .0
        .recovery_record()
        .await
        .ok()??
        .archive
}
