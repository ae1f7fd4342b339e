//! Gathers the evidence that the journal saves before each change.

use std::path::PathBuf;

use ipnet::IpNet;

use super::ResetFacts;
use crate::codec::yaml;
use crate::facts::{Sandbox, Tier};
use crate::network::{self, Sandboxes};
use crate::state::reset::{Evidence, MemberOutcome};
use crate::state::{Intent, Journal, Once};

impl Evidence {
    /// What is saved, and what can be seen now.
    pub(super) fn gather(facts: &ResetFacts, etcd: Option<MemberOutcome>) -> Self {
        let mut evidence = Self::saved(&facts.stored).cloned().unwrap_or_else(|| Self {
            membership: facts.membership.clone(),
            record_applies: facts.stored.record.is_some(),
            ..Self::default()
        });
        let ids = |kubelets: bool| {
            let pods = facts.listed().filter(|pod| pod.is_kubelets() == kubelets);
            pods.map(|pod| pod.id.0.clone()).collect()
        };
        // Without the runtime's list, another CRI client's sandbox would pass for a pod long gone.
        if facts.sandboxes.why_unknown().is_none() {
            let sandboxes = Sandboxes { kubelet: ids(true), foreign: ids(false) };
            evidence.network.merge(network::Evidence::gather(&facts.network, &sandboxes));
        }
        let pods = facts.listed().filter(|pod| pod.is_kubelets());
        evidence.pod_uids.extend(pods.filter_map(Sandbox::uid).cloned());
        evidence.network.note_pod_subnets(&facts.layout.pod_subnets);
        evidence.network.note_pod_subnets(&facts.pod_subnets);
        evidence.layout = facts.layout.clone();
        if let Some(runtime) = facts.runtime.known() {
            evidence.runtime_cni_dir = runtime.cni_config_dir.clone();
            evidence.cni_plugin_dirs = runtime.cni_plugin_dirs.clone();
        }
        evidence.etcd = etcd;
        evidence.abandoned_pods.extend(stuck_pods(facts).iter().map(ToString::to_string));
        let mut asked = facts.pods(Tier::OwnNetwork);
        asked.retain(|pod| evidence.asked_sandboxes.contains(&pod.id));
        evidence.abandoned_pods.extend(asked.iter().map(ToString::to_string));
        evidence
    }

    pub(super) fn journal(&self, facts: &ResetFacts) -> Journal {
        let intent = Intent::Reset(Box::new(self.clone()));
        let Some(saved @ Journal { intent: Intent::Reset(_), .. }) = facts.stored.journal.clone()
        else {
            return Journal::new(facts.now, intent);
        };
        let mut journal = Journal { intent, ..saved };
        if facts.kubelet_may_run() {
            // It came back, as after a reboot, and may have started new pods.
            journal.done.remove(&Once::PodNetworkAsked);
        }
        journal
    }
}

impl ResetFacts {
    /// Where the kubelet may have put kube-proxy's configuration, which outlasts the cluster.
    pub fn proxy_configs(&self) -> Vec<PathBuf> {
        const FILE: &str = "volumes/kubernetes.io~configmap/kube-proxy/config.conf";
        let is_proxy = |pod: &Sandbox| {
            pod.namespace == "kube-system"
                && pod.labels.get("k8s-app").is_some_and(|app| app == "kube-proxy")
        };
        let proxies = self.pods(Tier::HostNetwork).into_iter().filter(is_proxy);
        let uids = Vec::from_iter(proxies.filter_map(|pod| pod.uid().cloned()));
        let pods = self.kubelet_roots.iter().map(|root| root.join("pods"));
        pods.flat_map(|pods| uids.iter().map(move |uid| pods.join(uid).join(FILE))).collect()
    }

    pub fn note_proxy_config(&mut self, text: &str) {
        let config = yaml::parse(text).unwrap_or_default();
        let subnets = config["clusterCIDR"].as_str().unwrap_or_default().split(',');
        self.pod_subnets.extend(subnets.filter_map(|subnet| subnet.trim().parse::<IpNet>().ok()));
    }
}

/// The pods that are left although their network plugin has been asked to release them.
pub(super) fn stuck_pods(facts: &ResetFacts) -> Vec<Sandbox> {
    if facts.stored.has_done(Once::PodNetworkAsked) && !facts.kubelet_may_run() {
        facts.pods(Tier::OwnNetwork)
    } else {
        Vec::new()
    }
}
