//! The feature gate RootlessControlPlane: an account for each component, which owns its keys.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::config::ClusterConfig;
use crate::facts::{Accounts, Owner};
use crate::kube::{Component, paths};

/// The group of the two components that sign with the service accounts' key.
pub const KEY_READERS: &str = "kubeadm-sa-key-readers";
const ROOT: u32 = 0;

/// The name of its user, and of that user's group.
pub fn account(component: Component) -> &'static str {
    match component {
        Component::Etcd => "kubeadm-etcd",
        Component::ApiServer => "kubeadm-kas",
        Component::ControllerManager => "kubeadm-kcm",
        Component::Scheduler => "kubeadm-ks",
    }
}

pub fn users() -> [&'static str; 4] {
    Component::ALL.map(account)
}

pub fn groups() -> impl Iterator<Item = &'static str> {
    users().into_iter().chain([KEY_READERS])
}

pub fn reads_signing_key(component: Component) -> bool {
    matches!(component, Component::ApiServer | Component::ControllerManager)
}

pub fn confine(pod: &mut Value, component: Component, accounts: &Accounts) {
    let mut container = json!({"capabilities": {"drop": ["ALL"]}});
    if component == Component::ApiServer {
        // Its binary carries this capability, and does not start where that cannot be granted.
        container["capabilities"]["add"] = json!(["NET_BIND_SERVICE"]);
    } else {
        container["allowPrivilegeEscalation"] = false.into();
    }
    pod["spec"]["containers"][0]["securityContext"] = container;
    let context = &mut pod["spec"]["securityContext"];
    context["runAsUser"] = json!(accounts.users.get(account(component)));
    context["runAsGroup"] = json!(accounts.groups.get(account(component)));
    if reads_signing_key(component) {
        context["supplementalGroups"] = json!([accounts.groups.get(KEY_READERS)]);
    }
}

/// The files that the component must read, and their owners. In a plan made before the accounts
/// exist, root stands in for them.
pub fn owners(
    cluster: &ClusterConfig,
    component: Component,
    accounts: &Accounts,
) -> Vec<(PathBuf, Owner)> {
    let group = |name| accounts.groups.get(name).copied().unwrap_or(ROOT);
    let user = accounts.users.get(account(component)).copied().unwrap_or(ROOT);
    let own = Owner { user, group: group(account(component)), mode: 0o600 };
    let stacked = cluster.etcd.local();
    let mut names = match component {
        Component::Etcd => vec!["etcd/server.key", "etcd/peer.key"],
        Component::ApiServer => {
            vec![
                "sa.pub",
                "apiserver.key",
                "apiserver-kubelet-client.key",
                "front-proxy-client.key",
            ]
        }
        Component::ControllerManager => vec!["ca.key", paths::CONTROLLER_MANAGER_CONF],
        Component::Scheduler => vec![paths::SCHEDULER_CONF],
    };
    if component == Component::ApiServer && stacked.is_some() {
        names.push("apiserver-etcd-client.key");
    }
    let path = |name| cluster.certificates_dir.join(name);
    let mut owners = Vec::from_iter(names.into_iter().map(|name| (path(name), own)));
    if reads_signing_key(component) {
        owners.push((path("sa.key"), Owner { user: ROOT, group: group(KEY_READERS), mode: 0o640 }));
    }
    if let Some(etcd) = stacked.filter(|_| component == Component::Etcd) {
        owners.push((etcd.data_dir.clone(), Owner { mode: 0o700, ..own }));
    }
    owners
}
