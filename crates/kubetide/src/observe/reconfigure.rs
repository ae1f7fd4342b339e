//! The facts that a node's reconfiguration is planned from.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use kubetide_core::config::LiveConfig;
use kubetide_core::facts::PairPaths;
use kubetide_core::planner::reconfigure::ReconfigureFacts;
use kubetide_core::render::certs;
use kubetide_core::render::manifests::Component;
use kubetide_core::state::{Rollout, SavedFile};
use kubetide_core::step::ApiAccess;
use kubetide_core::{Fact, Problem, Secret, paths};
use kubetide_drivers::api::Api;
use kubetide_drivers::{files, pki, state};

use super::{admin, agent, patiently, this_host};

/// None if kubeadm has reset the host since.
pub fn rollout() -> Result<Option<Rollout>, Problem> {
    Ok(state::load_rollout()?.filter(|it| it.kubelet_keys_created == super::kubelet_keys_created()))
}

pub async fn observe(config: &LiveConfig) -> Result<ReconfigureFacts, Problem> {
    let identity = this_host::identity().await?;
    let (name, ca_file) = identity.ok_or_else(|| Problem::new("this host is in no cluster"))?;
    let (layout, clues) = this_host::layout(&super::stored(&ca_file)?.0).await?;
    let mut facts = ReconfigureFacts {
        name,
        socket: layout.socket(),
        api: admin::local_api(),
        kubelet_config: clues.kubelet_config_file().into(),
        kubelet_keys_created: super::kubelet_keys_created(),
        rollout: rollout()?,
        files: Default::default(),
        certificates: Default::default(),
        ca_keys: Default::default(),
        node: Fact::Absent,
        agents: None,
    };
    let cluster = config.read()?;
    let pair = |name| PairPaths::new(&cluster.certificates_dir, name);
    let served = ["apiserver", "etcd/server", "etcd/peer"].map(|name| pair(name).certificate);
    let manifests = Component::ALL.map(Component::manifest_path);
    for path in served.iter().chain(&manifests).chain([&facts.kubelet_config]) {
        facts.files.extend(saved(path)?);
    }
    facts.certificates.extend(served.into_iter().filter_map(|path| {
        let read = pki::certificates(facts.files.get(&path)?.contents.expose());
        Some((path, read.ok()?.swap_remove(0)))
    }));
    let keys = certs::authorities(&cluster).into_iter().map(|ca| pair(ca.base_name()).key);
    facts.ca_keys.extend(keys.filter(|key| key.exists()));

    // Going back needs nothing from an API that the change may have broken.
    if !facts.rollout.as_ref().is_some_and(Rollout::is_on_trial) {
        facts.node = super::node(&ApiAccess::file(paths::KUBELET_CONF), &facts.name).await;
        if let Some(address) = facts.api {
            let api = Api::connect(&ApiAccess::file(paths::ADMIN_CONF).at(address)).await?;
            facts.agents = patiently(async || agent::lease(&api).await).await?;
        }
    }
    Ok(facts)
}

pub(super) fn saved(path: &Path) -> Result<Option<(PathBuf, SavedFile)>, Problem> {
    let mode = std::fs::metadata(path).map_or(0o600, |it| it.permissions().mode() & 0o777);
    let text = files::read_optional(path)?;
    Ok(text.map(|text| (path.into(), SavedFile { mode, contents: Secret::new(text) })))
}
