//! The facts that a node's reconfiguration is planned from.

use kubetide_core::codec::{merge, yaml};
use kubetide_core::facts::PairPaths;
use kubetide_core::health::EtcdView;
use kubetide_core::kube::Kind;
use kubetide_core::kube::ObjectRef;
use kubetide_core::kube::{ApiAccess, paths};
use kubetide_core::planner::apply::reconfigure::ReconfigureFacts;
use kubetide_core::planner::etcd_storage::{self, QuotaFacts};
use kubetide_core::render::certs;
use kubetide_core::render::objects::KUBEADM_CONFIG;
use kubetide_core::render::objects::KUBELET_CONFIG;
use kubetide_core::state::Rollout;
use kubetide_core::state::set_aside_file;
use kubetide_core::step::Change;
use kubetide_core::step::ClusterStep;
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::etcd::LeaseId;
use kubetide_drivers::pki;
use serde_json::Value;
use serde_json::json;

use super::admin::ControlPlane;
use super::nodes;
use super::{this_host, this_node, unfinished};

pub async fn observe(change: &Change, lease: Option<LeaseId>) -> Result<ReconfigureFacts, Problem> {
    this_host::identity()
        .await?
        .ok_or_else(|| problem!(WrongRole, "this host is not in a cluster"))?;
    let (mut node, rollout) = (this_node::observe(None, lease).await?, unfinished::rollout()?);
    // A rollback needs nothing from an API that the change may have broken.
    if !node.object.is_known() && !rollout.as_ref().is_some_and(Rollout::is_unverified) {
        node.object = super::node(&ApiAccess::file(paths::KUBELET_CONF), &node.name).await;
    }
    let wanted = change.host.iter().flat_map(|it| it.files.keys());
    let earlier = rollout.iter().flat_map(|it| it.placed.files.keys().chain(it.before.keys()));
    for path in wanted.chain(earlier) {
        node.files.extend(this_node::saved(path)?);
        node.files.extend(this_node::saved(&set_aside_file(path))?);
    }
    let cluster = change.wanted.read()?;
    let pair = |name| PairPaths::new(&cluster.certificates_dir, name);
    let served = ["apiserver", "etcd/server", "etcd/peer"].map(|name| pair(name).certificate);
    for path in &served {
        node.files.extend(this_node::saved(path)?);
    }
    let read = |path| pki::certificate(node.text(&path)?).ok().map(|it| (path, it));
    let certificates = served.into_iter().filter_map(read).collect();
    let keys = certs::authorities(&cluster).into_iter().map(|ca| pair(ca.base_name()).key);
    Ok(ReconfigureFacts {
        node,
        rollout,
        certificates,
        ca_keys: keys.filter(|key| key.exists()).collect(),
    })
}

/// The change is carried into the stored text, whose fields from a newer kubeadm must stay.
pub async fn store_step(
    access: &ApiAccess,
    Change { stored, wanted, .. }: &Change,
) -> Result<ClusterStep, Problem> {
    let (api, mut patches) = (Api::connect(access).await?, Vec::new());
    for (name, key, old, new) in [
        (KUBELET_CONFIG, "kubelet", &stored.kubelet, &wanted.kubelet),
        (KUBEADM_CONFIG, "ClusterConfiguration", &stored.cluster, &wanted.cluster),
    ] {
        let reference = ObjectRef::system(Kind::ConfigMap, name);
        let current = nodes::document(&api.get(&reference).await?.unwrap_or_default(), key);
        let is_same_form = current["apiVersion"] == new["apiVersion"];
        let document: Value =
            if is_same_form { merge::carry(old, new, &current) } else { new.clone() };
        let patch = json!({"data": {key: yaml::to_string(&document)}});
        patches.extend((old != new).then_some((reference, patch)));
    }
    Ok(ClusterStep::Patch { what: "update the ConfigMaps".into(), patches })
}

/// Unset where no quota would do, or this host has no member.
pub async fn for_quota(
    etcd: &EtcdView,
    lease: Option<LeaseId>,
) -> Result<Option<QuotaFacts>, Problem> {
    let Some(plane) = ControlPlane::here().await? else { return Ok(None) };
    let stored = super::reports::cluster(paths::ADMIN_CONF.as_ref(), &[]).await?.stored;
    let Some(wanted) = etcd_storage::with_enough_quota(&stored, etcd) else { return Ok(None) };
    let change = Change { stored, wanted, host: None };
    let host = observe(&change, lease).await?;
    let store = plane.access.step(store_step(&plane.access, &change).await?);
    Ok(Some(QuotaFacts { change, host, store }))
}
