//! `certs renew`: new certificates for this host, and then the restarts that put them to use.

mod inventory;
mod restart;

use std::collections::BTreeSet;
use std::time::Duration;

pub use inventory::{Inventory, Renewability, Renewable, for_upgrade};
use jiff::Timestamp;
pub use restart::CertificateUsers;
use serde::Serialize;

use crate::config::{ClusterConfig, Timeouts};
use crate::facts::Certificate;
use crate::kube::Component;
use crate::kube::token::BootstrapToken;
use crate::plan::{After, Plan, Task};
use crate::render::certs::Authority;
use crate::step::{KeyPolicy, RenewalStep, Step};
use crate::{Fact, Problem, Refusal, problem};

const PHASE: &str = "renew";

/// What a host without the CA's key does about its kubelet's credential.
pub const BY_TOKEN: &str = "on a control plane: kubetide token create; \
    then here: kubetide certs renew kubelet.conf --token TOKEN --restart";

#[derive(Clone, Debug)]
pub struct Renewal {
    pub wanted: Vec<Renewable>,
    /// The cluster's. Without it, each certificate keeps its own key type and lifetime.
    pub policy: Option<KeyPolicy>,
    /// With it, the cluster signs the kubelet's credential.
    pub token: Option<BootstrapToken>,
    pub restart: bool,
    /// As kubeadm does, which only warns.
    pub accepts_expired_ca: bool,
    pub timeouts: Timeouts,
    /// When an earlier attempt began. What it has renewed and restarted is not done again.
    pub since: Option<Timestamp>,
    /// As the command found it. A certificate has been renewed once it has another key than here.
    pub before: Inventory,
}

#[derive(Clone, Debug)]
pub struct RenewFacts {
    pub now: Timestamp,
    pub inventory: Inventory,
    /// Observed only for a restart.
    pub running: Fact<CertificateUsers>,
}

/// What becomes of a wanted certificate, unless the renewal is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Status {
    Renewed,
    Missing,
    External,
}

/// kubeadm's certificates. Those of an external etcd are not its business.
pub fn of_cluster(cluster: Option<&ClusterConfig>) -> Vec<Renewable> {
    let is_external = cluster.is_some_and(|cluster| cluster.etcd.local().is_none());
    let is_own = |which: &Renewable| !is_external || which.authority != Authority::Etcd;
    Renewable::KUBEADMS.into_iter().filter(is_own).collect()
}

impl Renewal {
    pub fn status(&self, which: Renewable) -> Status {
        match self.before.standing(which) {
            _ if self.token_for(which).is_some() => Status::Renewed,
            Renewability::Fit { .. } => Status::Renewed,
            Renewability::External => Status::External,
            Renewability::Missing | Renewability::Unfit(_) => Status::Missing,
        }
    }

    /// Those of the wanted ones that this host can renew.
    pub fn targets(&self) -> impl Iterator<Item = Renewable> {
        self.wanted.iter().copied().filter(|which| self.status(*which) == Status::Renewed)
    }

    pub fn renews_kubelets(&self) -> bool {
        self.targets().any(|which| which == Renewable::KUBELET)
    }

    /// The static pods that run with any of them.
    pub fn users(&self) -> BTreeSet<Component> {
        self.targets().filter_map(|which| which.user).collect()
    }

    /// After this, all of the targets on disk had been written.
    pub fn written(&self, inventory: &Inventory) -> Option<Timestamp> {
        let last = self
            .targets()
            .filter_map(|which| inventory.certificate(which))
            .map(Certificate::issued)
            .max()?;
        last.checked_add(Duration::from_secs(2)).ok()
    }

    fn token_for(&self, which: Renewable) -> Option<&BootstrapToken> {
        self.token.as_ref().filter(|_| which == Renewable::KUBELET)
    }

    fn policy_for(&self, old: &Certificate) -> KeyPolicy {
        self.policy.unwrap_or_else(|| KeyPolicy::like(old))
    }

    fn step(&self, which: Renewable) -> Option<Step> {
        let limit = self.timeouts.kubernetes_api_call;
        Some(match self.token_for(which).cloned() {
            Some(token) => RenewalStep::Request { token, limit }.into(),
            None => self.before.sign(which, self.policy_for(self.before.certificate(which)?)),
        })
    }
}

pub fn plan(renewal: &Renewal, facts: &RenewFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    plan.warnings = check(renewal, facts.now)?;
    let is_due = |which: &Renewable| {
        let [old, new] = [&renewal.before, &facts.inventory].map(|it| it.certificate(*which));
        let is_resumed = |it: &Certificate| {
            renewal.since.is_some_and(|since| {
                (since.as_second()..=facts.now.as_second()).contains(&it.issued().as_second())
            })
        };
        old.map(|it| &it.pin) == new.map(|it| &it.pin) && !new.is_some_and(is_resumed)
    };
    let due = renewal.targets().filter(is_due);
    plan.then(&After::START, due.filter_map(|it| Some(Task::new(PHASE, renewal.step(it)?))));
    // With new certificates, etcd and the API may answer where they did not.
    plan.replan();
    if renewal.restart && (renewal.renews_kubelets() || !renewal.users().is_empty()) {
        restart::extend(&mut plan, renewal, facts)?;
    }
    Ok(plan)
}

/// Returns the warnings.
fn check(renewal: &Renewal, now: Timestamp) -> Result<Vec<String>, Refusal> {
    let (inventory, mut problems, mut warnings) = (&renewal.before, Vec::new(), Vec::new());
    for &which in renewal.wanted.iter().filter(|which| renewal.token_for(**which).is_none()) {
        let (path, issuer) = (inventory.path_of(which), inventory.files_of(which.authority));
        let (path, ca_path) = (path.display(), issuer.certificate.display());
        let has_expired = inventory.certificate(which).is_some_and(|it| it.not_after < now);
        match inventory.standing(which) {
            Renewability::Missing => {}
            Renewability::Unfit(problem) => problems.push(problem),
            Renewability::External if renewal.wanted == [Renewable::KUBELET] => {
                let problem = problem!(CaKeyMissing, "cannot renew {path} without the CA's key");
                problems.push(problem.next(BY_TOKEN));
            }
            Renewability::External if has_expired && which == Renewable::KUBELET => {
                warnings.push(format!("{path} has expired. To renew it, {BY_TOKEN}"));
            }
            Renewability::External => warnings.extend(has_expired.then(|| {
                format!("{path} has expired: have it signed again where its CA's key is")
            })),
            Renewability::Fit { leaf, ca } => {
                match expired_ca(inventory, which.authority, now) {
                    Some(problem) if renewal.accepts_expired_ca => {
                        warnings.push(problem.to_string())
                    }
                    Some(problem) => problems.push(problem),
                    None if ends_within(
                        ca,
                        renewal.policy_for(&leaf.certificate).validity,
                        now,
                    ) =>
                    {
                        warnings.push(format!(
                            "{ca_path} expires at {}, and what it signs stops working then",
                            ca.not_after
                        ))
                    }
                    None => {}
                }
                warnings.extend((!leaf.chains).then(|| {
                    format!("{path} is from another CA, and the new one is from {ca_path}")
                }));
            }
        }
    }
    if renewal.token.is_some() && !inventory.leaf(Renewable::KUBELET).is_known() {
        let path = inventory.path_of(Renewable::KUBELET);
        let problem =
            problem!(InvalidFile, "it has no client certificate to renew").of(path.display());
        problems.push(problem.next("reset this host, and join it again"));
    }
    if problems.is_empty() { Ok(once_each(warnings)) } else { Err(once_each(problems).into()) }
}

/// With its key and its name kept, a reissued CA still validates all that it has signed.
pub fn expired_ca(inventory: &Inventory, authority: Authority, now: Timestamp) -> Option<Problem> {
    let end = inventory.authority(authority).known()?.certificate.not_after;
    let files = inventory.files_of(authority);
    let certificate = files.certificate.display();
    let problem = problem!(CertificateExpired, "the CA {certificate} expired at {end}")
        .detail("nothing that it signs is accepted");
    (end < now).then(|| match inventory.is_external(authority) {
        true => problem.next("put a new certificate for the same key in its place, on every node"),
        false => problem.next("replace it, from a workstation: kubetide rotate ca -f FILE"),
    })
}

fn ends_within(certificate: &Certificate, span: Duration, now: Timestamp) -> bool {
    now.duration_until(certificate.not_after).unsigned_abs() < span
}

/// A CA's trouble is found for each certificate that it signs.
fn once_each<T: PartialEq>(items: Vec<T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
