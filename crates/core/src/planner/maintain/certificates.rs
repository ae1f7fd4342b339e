//! Which certificates are due, and the renewals that `certs renew` does not do.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::PHASE;
use crate::config::Timeouts;
use crate::config::maintenance::Maintenance;
use crate::facts::{Certificate, Pair, PairPaths};
use crate::kube::{ApiAccess, NodeName};
use crate::plan::{After, Plan};
use crate::planner::certs::renew::{Inventory, Renewability, Renewable};
use crate::render::certs::Authority;
use crate::step::AgentStep;
use crate::step::{FileStep, RenewalStep, RolloutStep, Step};

/// The name of the certificate that the kubelet serves, if it has signed that itself.
pub const SERVING: &str = "kubelet.crt";
/// A ConfigMap holds no more. The rest follow as these are collected.
const MOST_OFFERS: usize = 400;

#[derive(Clone, Debug, Default)]
pub struct CertificateFacts {
    pub now: Timestamp,
    pub inventory: Inventory,
    pub serving: Option<(PairPaths, Certificate)>,
    /// Of the cluster's certificates, if that has been read.
    pub validity: Option<Duration>,
    pub kubelet_health_url: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Due {
    /// For `certs renew --restart`.
    pub leaves: Vec<Renewable>,
    pub serving: bool,
    /// The kubelet's credential has expired, and this host cannot sign another.
    pub collects: bool,
}

impl Due {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.leaves
            .iter()
            .map(|it| it.name)
            .chain(self.serving.then_some(SERVING))
            .map(String::from)
            .collect()
    }
}

/// Whether at most one part in `parts` of its life is left. `validity` caps that life, since
/// kubeadm long gave each certificate the start of its CA.
fn is_in_last(
    parts: i32,
    certificate: &Certificate,
    validity: Option<Duration>,
    now: Timestamp,
) -> bool {
    let span = certificate.issued().duration_until(certificate.not_after);
    let life =
        validity.and_then(|it| SignedDuration::try_from(it).ok()).map_or(span, |it| it.min(span));
    now < certificate.not_before || now.duration_until(certificate.not_after) <= life / parts
}

/// `renewing` is what an earlier run did not finish. Outside the window, only what cannot wait is due.
pub fn due(settings: &Maintenance, facts: &CertificateFacts, renewing: &BTreeSet<String>) -> Due {
    const URGENT: i32 = 12;
    let CertificateFacts { now, inventory, validity, .. } = facts;
    let parts = if settings.may_restart_at(*now) { 3 } else { URGENT };
    let ours = |which: Renewable| match inventory.standing(which) {
        Renewability::Fit { leaf, .. } if leaf.chains => Some(&leaf.certificate),
        _ => None,
    };
    let is_due = |which: Renewable, parts, validity| {
        ours(which).is_some_and(|it| {
            renewing.contains(which.name) || is_in_last(parts, it, validity, *now)
        })
    };
    // All at once, so that nothing restarts twice.
    let mut leaves =
        Vec::from_iter(Renewable::KUBEADMS.into_iter().filter(|it| ours(*it).is_some()));
    if !leaves.iter().any(|which| is_due(*which, parts, *validity)) {
        leaves.clear();
    }
    // A kubelet that runs renews its own before that.
    leaves.extend(is_due(Renewable::KUBELET, URGENT, None).then_some(Renewable::KUBELET));
    let is_external = matches!(inventory.standing(Renewable::KUBELET), Renewability::External);
    Due {
        leaves,
        serving: renewing.contains(SERVING)
            || facts.serving.as_ref().is_some_and(|(_, it)| is_in_last(parts, it, None, *now)),
        collects: is_external
            && inventory.certificate(Renewable::KUBELET).is_some_and(|it| it.not_after < *now),
    }
}

/// A kubelet that starts without its serving certificate signs itself another.
pub fn for_kubelet(due: &Due, facts: &CertificateFacts, node: &NodeName) -> Plan {
    let files =
        facts.serving.iter().filter(|_| due.serving).flat_map(|(it, _)| [&it.certificate, &it.key]);
    let discards = files.map(|path| Step::from(FileStep::Discard { path: path.clone() }));
    let collect = due.collects.then(|| RenewalStep::Collect { node: node.clone() }.into());
    let (health_url, limit) =
        (facts.kubelet_health_url.clone(), Timeouts::default().kubelet_health_check);
    let restart = (due.serving || due.collects)
        .then(|| RolloutStep::RestartKubelet { health_url, node: None, limit }.into());
    let mut plan = Plan::default();
    plan.in_sequence(&After::START, PHASE, collect.into_iter().chain(discards).chain(restart));
    plan
}

pub fn for_agent(admin: &ApiAccess, ca_file: &Path, server: SocketAddr) -> Plan {
    let issue =
        AgentStep::IssueCredential { admin: admin.clone(), ca_file: ca_file.into(), server };
    let mut plan = Plan::default();
    plan.in_sequence(&After::START, PHASE, [issue, AgentStep::Start].map(Step::Agent));
    plan
}

/// A certificate from a Node's annotation.
#[derive(Clone, Debug)]
pub struct Published {
    pub node: NodeName,
    pub pem: String,
    pub pair: Pair,
}

/// Signs again for the workers whose credential expired while they were off. Only the holder of
/// the old key can use the result, and only as the node that it already was.
pub fn for_workers(
    api: &ApiAccess,
    facts: &CertificateFacts,
    published: &[Published],
    offered: &BTreeMap<NodeName, Certificate>,
) -> Plan {
    let has_lapsed =
        |Published { node, pair: Pair { certificate, chains, .. }, .. }: &&Published| {
            let is_own = certificate.common_name == format!("system:node:{node}")
                && certificate.organizations == ["system:nodes"];
            *chains && is_own && !certificate.is_ca && certificate.not_after < facts.now
        };
    let lapsed = Vec::from_iter(published.iter().filter(has_lapsed).take(MOST_OFFERS));
    let is_waiting = |it: &Published| {
        offered.get(&it.node).is_some_and(|new| {
            new.pin == it.pair.certificate.pin && !is_in_last(3, new, None, facts.now)
        })
    };
    let added = lapsed
        .iter()
        .filter(|it| !is_waiting(it))
        .map(|it| (it.node.clone(), Some(it.pem.clone())));
    let collected = offered.keys().filter(|node| lapsed.iter().all(|it| it.node != **node));
    let certificates = BTreeMap::from_iter(added.chain(collected.map(|node| (node.clone(), None))));
    let (is_due, issuer) = (!certificates.is_empty(), facts.inventory.files_of(Authority::Cluster));
    let mut plan = Plan::default();
    plan.in_sequence(
        &After::START,
        PHASE,
        is_due.then(|| RenewalStep::Offer { api: api.clone(), issuer, certificates }.into()),
    );
    plan
}
