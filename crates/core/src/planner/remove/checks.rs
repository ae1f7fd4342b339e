//! The reasons not to remove a node.

use std::net::IpAddr;

use super::{Remove, RemoveFacts, address};
use crate::base::words::some_of;
use crate::etcd::{Health, LockState, Probed, quorum};
use crate::facts::{Budget, Node, Pod};
use crate::node::drain::{self, pinned_work};
use crate::step::Overrides;
use crate::{Code, Problem, Refusal, problem};

/// The warnings, or a refusal.
pub(super) fn check(remove: &Remove, facts: &RemoveFacts) -> Result<Vec<String>, Problem> {
    let name = facts.label();
    let is_worker =
        facts.node().is_some() && !facts.is_control_plane() && facts.target.member.is_none();
    if let Some(reason) = facts.etcd.why_unknown().filter(|_| !is_worker) {
        return Err(problem!(EtcdUnreachable, "cannot tell whether {name} is an etcd member: {reason}")
        .next("run this on a control plane whose etcd is up; if quorum is lost for good: kubetide recover"));
    }
    let is_member_up = facts.member().is_some_and(|(.., probed)| probed.health == Health::Healthy);
    if let Some((_, status)) = facts.etcd.known().filter(|_| !is_worker) {
        quorum::check_quorum(status)?;
    }
    if let Some(reason) = facts.cluster.why_unknown().filter(|_| !remove.keep_node || is_member_up)
    {
        return Err(problem!(ApiDown, "cannot reach the Kubernetes API: {reason}")
            .next("a dead etcd member alone can be removed without it, with --keep-node"));
    }
    if remove.keep_node && is_worker {
        return Err(problem!(
            Usage,
            "{name} has no etcd member, so --keep-node leaves nothing to remove"
        ));
    }
    if remove.keep_node && is_member_up && facts.is_live() {
        return Err(problem!(
            Usage,
            "{name} is healthy, and --keep-node would strand its API server and pods"
        )
        .next("leave out --keep-node"));
    }
    let is_up = facts.is_live() || is_member_up;
    if remove.overrides.powered_off && is_up {
        return Err(problem!(Usage, "{name} is running, although --powered-off says otherwise")
            .next("check the name, or leave out --powered-off"));
    }
    let mut warnings = Vec::new();
    if facts.is_control_plane() {
        check_cluster_survives(facts, is_up)?;
        warnings.extend(check_endpoint(facts, is_up)?);
        warnings.extend(address::check(facts, is_up)?);
    }
    if let Some((cluster, node)) = facts
        .node()
        .filter(|_| !facts.is_live() && !remove.overrides.powered_off && !remove.keep_node)
    {
        check_unpinned(node, &cluster.traces.pods, facts.member().is_some())?;
    }
    Ok(warnings)
}

fn check_unpinned(node: &Node, pods: &[Pod], has_member: bool) -> Result<(), Problem> {
    let (name, pinned) = (&node.name, pinned_work(node, pods));
    if pinned.is_empty() {
        return Ok(());
    }
    let keep = if has_member {
        format!("; to remove only its etcd member: kubetide remove {} --keep-node", node.name)
    } else {
        String::new()
    };
    Err(problem!(
        DataAtRisk,
        "{name} does not answer, but may still be running {}",
        some_of(pinned)
    )
    .detail("deleting the Node would let them start elsewhere too, and two writers corrupt data")
    .next(format!("make sure that it is off, then pass --powered-off{keep}")))
}

/// Checks ahead of time whether the node's pods would block its removal.
pub fn check_pods(
    overrides: &Overrides,
    node: &Node,
    pods: &[Pod],
    budgets: &[Budget],
) -> Result<Vec<String>, Refusal> {
    match (node.is_silent, overrides.powered_off) {
        (true, true) => Ok(Vec::new()),
        (true, false) => Ok(check_unpinned(node, pods, false).map(|()| Vec::new())?),
        (false, _) => Ok(drain::predict(overrides, pods, budgets)?),
    }
}

fn check_cluster_survives(facts: &RemoveFacts, is_up: bool) -> Result<(), Problem> {
    let last = || {
        problem!(OutageRisk, "{} is the cluster's last working control plane", facts.label())
            .next("join another control plane first; to delete the cluster, run on that host: kubetide reset")
    };
    let status = facts.etcd.known().map(|(_, status)| status);
    if let Some((_, status, probed)) = facts.member() {
        if probed.member.learner {
            return Ok(());
        }
        if status.voters().count() == 1 {
            return Err(last().details(quorum::roster(status)));
        }
        // Whoever holds the lock is changing the member list, so a refusal would be premature.
        if matches!(status.lock, LockState::Taken(_)) {
            return Ok(());
        }
        quorum::check_removal(status, probed.member.id)?;
    }
    let own = facts.addresses();
    let has_healthy_voter = |address: &IpAddr| {
        let is_there =
            |probed: &Probed| probed.member.address().is_none_or(|other| other == *address);
        status.is_none_or(|status| {
            status.members.iter().any(|probed| probed.is_healthy_voter() && is_there(probed))
        })
    };
    let ready = facts.cluster.known().map(|cluster| &cluster.ready_apis);
    if is_up && !ready.is_some_and(|ready| ready.difference(&own).any(has_healthy_voter)) {
        return Err(last().detail("no other has both a ready API server and a healthy etcd member"));
    }
    Ok(())
}

fn check_endpoint(facts: &RemoveFacts, is_up: bool) -> Result<Option<String>, Problem> {
    let Some((endpoint, addresses)) =
        facts.cluster.known().and_then(|cluster| cluster.endpoint.as_ref())
    else {
        return Ok(None);
    };
    if addresses.is_empty() && is_up {
        return Err(problem!(
            EndpointUnresolved,
            "cannot tell whether the endpoint is {}: {} does not resolve here",
            facts.label(),
            endpoint.host
        )
        .next("run this on a control plane, or add the name to /etc/hosts"));
    }
    if addresses.is_empty() || !addresses.is_subset(&facts.addresses()) {
        return Ok(None);
    }
    let text = format!("the cluster's endpoint, {endpoint}, is the address of {}", facts.label());
    if is_up {
        return Err(Problem::new(Code::OutageRisk, text)
            .detail("every worker and every kubeconfig would lose the API")
            .next("first move it to a floating address or a load balancer: kubetide endpoint set ADDRESS"));
    }
    Ok(Some(format!(
        "{text}: it must move before workers can reach the API (kubetide endpoint set ADDRESS)"
    )))
}
