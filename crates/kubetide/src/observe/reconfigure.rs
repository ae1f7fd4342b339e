//! The facts that a node's reconfiguration is planned from.

use kubetide_core::config::LiveConfig;
use kubetide_core::facts::PairPaths;
use kubetide_core::kube::{ApiAccess, paths};
use kubetide_core::planner::apply::reconfigure::ReconfigureFacts;
use kubetide_core::render::certs;
use kubetide_core::state::Rollout;
use kubetide_core::{Problem, problem};
use kubetide_drivers::etcd::LeaseId;
use kubetide_drivers::pki;

use super::{this_host, this_node, unfinished};

pub async fn observe(
    config: &LiveConfig,
    lease: Option<LeaseId>,
) -> Result<ReconfigureFacts, Problem> {
    this_host::identity()
        .await?
        .ok_or_else(|| problem!(WrongRole, "this host is not in a cluster"))?;
    let (mut node, rollout) = (this_node::observe(None, lease).await?, unfinished::rollout()?);
    // A rollback needs nothing from an API that the change may have broken.
    if !node.object.is_known() && !rollout.as_ref().is_some_and(Rollout::is_unverified) {
        node.object = super::node(&ApiAccess::file(paths::KUBELET_CONF), &node.name).await;
    }
    let cluster = config.read()?;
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
