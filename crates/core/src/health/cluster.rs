//! The findings about a cluster.

use super::{ApiView, ClusterView, EtcdView, Finding, Id, Remedy, host};
use crate::etcd::{Health, LockState, Probed, quorum};
use crate::facts::{Node, Runs};
use crate::names::NodeName;
use crate::words::{bytes, count, list, some_of};
use crate::{Fact, Problem, checks};

pub(super) fn examine(view: &ClusterView, own: Option<&NodeName>) -> Vec<Finding> {
    let mut findings = servers(view);
    match &view.etcd {
        Fact::Known(etcd) => {
            findings.extend(members(etcd, view.api.known()).into_iter().chain(storage(etcd)))
        }
        Fact::Absent => findings.push(Finding::unchecked("etcd", "it is external")),
        Fact::Unknown(why) => findings.push(Finding::unchecked("etcd", why)),
    }
    match view.api.known() {
        Some(api) => findings
            .extend(nodes(api).into_iter().chain(status_entries(api)).chain(agents(api, own))),
        None => findings.push(Finding::unchecked(
            "Nodes, agents and kubeadm-config",
            "they are only in the API",
        )),
    }
    findings
}

fn servers(view: &ClusterView) -> Vec<Finding> {
    let down = view
        .servers
        .iter()
        .filter_map(|(address, server)| Some((address, server.trouble.clone()?)));
    let has_quorum = view.etcd.known().map(|etcd| etcd.survey.confirmed);
    let mut findings = Vec::new();
    if let Some(why) = view.api.why_unknown().filter(|_| view.is_turned_away) {
        let problem =
            Problem::new("the API server turns the kubeconfig's credential down").detail(why);
        let next =
            "it may have expired; on a control plane, pass --kubeconfig /etc/kubernetes/admin.conf";
        findings.push(Id::CredentialRejected.found(problem.next(next)));
    } else if let Some(why) = view.api.why_unknown() {
        let (summary, next) = match has_quorum {
            Some(true) => (
                "no API server is ready, although etcd has its quorum",
                "on each control plane, run: kubetide doctor",
            ),
            Some(false) => (
                "no API server is ready, because etcd has no quorum",
                "mend etcd first; if its voters are lost: kubetide recover",
            ),
            None => ("no API server is ready", "on each control plane, run: kubetide doctor"),
        };
        let mut evidence = Vec::from_iter(down.map(|(_, trouble)| trouble));
        evidence.extend(evidence.is_empty().then(|| why.to_owned()));
        findings.push(Id::ApiDown.found(Problem::new(summary).details(evidence).next(next)));
    } else {
        findings.extend(down.map(|(address, trouble)| {
            let problem =
                Problem::new(format!("the API server at {address} is not ready")).detail(trouble);
            Id::ApiDown.found(problem.next("on that host, run: kubetide doctor"))
        }));
        if let Some((endpoint, Some(trouble))) = &view.endpoint {
            let problem = Problem::new(format!(
                "the endpoint {endpoint} leads to no ready API server, although there is one"
            ));
            findings.push(
                Id::EndpointDown.found(
                    problem
                        .detail(trouble)
                        .next("mend what serves it, or move it: kubetide endpoint set ADDRESS"),
                ),
            );
        }
        if view.servers.is_empty() {
            findings.push(Finding::unchecked(
                "each API server",
                "their own addresses cannot be reached from here",
            ));
        }
    }
    let served = view.servers.iter().filter_map(|(address, server)| {
        Some((format!("what {address} serves"), server.certificate.as_ref()?))
    });
    findings.extend(host::expiry(served, view.now, &host::renew_on("that control plane")));
    findings
}

fn members(etcd: &EtcdView, api: Option<&ApiView>) -> Vec<Finding> {
    let survey = &etcd.survey;
    if let Err(problem) = quorum::check_quorum(survey) {
        return vec![Id::QuorumLost.found(problem)];
    }
    if let LockState::Taken(holder) = &survey.lock {
        let problem =
            Problem::new(format!("{holder} is changing etcd's members, so they were not checked"));
        return vec![
            Id::MembershipChanging.found(problem.next("run this again when it has ended")),
        ];
    }
    let mut findings =
        Vec::from_iter(survey.members.iter().filter_map(|probed| member(probed, etcd, api)));
    if let Some(api) = api {
        let with_member: Vec<_> = survey
            .members
            .iter()
            .filter_map(|probed| api.node_of(&probed.member))
            .map(|node| &node.name)
            .collect();
        let lone = api
            .nodes
            .iter()
            .filter(|node| node.is_control_plane() && !with_member.contains(&&node.name));
        findings.extend(lone.map(|Node { name, .. }| {
            let problem = Problem::new(format!("the control plane {name} has no etcd member"))
                .details(quorum::roster(survey));
            Id::NodeWithoutMember.found(problem.next(format!(
                "take it out, then reset its host and join again: kubetide remove {name}"
            )))
        }));
    }
    let voters = survey.voters().count();
    if voters.is_multiple_of(2) {
        let problem = Problem::new(format!(
            "etcd has {voters} voters, which survive no more failures than {}",
            voters - 1
        ));
        findings.push(Id::EvenVoters.found(
            problem.details(quorum::roster(survey)).next("add a control plane, or remove one"),
        ));
    }
    findings
}

fn member(probed: &Probed, etcd: &EtcdView, api: Option<&ApiView>) -> Option<Finding> {
    let Probed { member, health } = probed;
    let (name, evidence) =
        (member.label(), format!("member {} at {}: {health}", member.id, list(&member.peer_urls)));
    let remove = format!("kubetide remove {}", quorum::removal_name(probed));
    let remedy = Some(Remedy::RemoveMember(member.id));
    if member.learner {
        let problem = Problem::new(format!(
            "nobody is promoting the etcd learner {name}, and it blocks other joins"
        ));
        return Some(
            Id::AbandonedLearner.found(problem.detail(evidence).next(remove)).mended_by(remedy),
        );
    }
    if api.is_some_and(|api| api.node_of(member).is_none()) {
        let problem = Problem::new(format!("the etcd voter {name} has no Node")).detail(evidence);
        let is_gone = matches!(health, Health::Unreachable(_))
            && quorum::check_removal(&etcd.survey, member.id).is_ok();
        let next = if is_gone {
            remove
        } else {
            format!("restart its kubelet, to register it again; or take it out: {remove}")
        };
        return Some(
            Id::MemberWithoutNode.found(problem.next(next)).mended_by(remedy.filter(|_| is_gone)),
        );
    }
    (*health != Health::Healthy).then(|| {
        let problem =
            Problem::new(format!("the etcd voter {name} is down, and counts against quorum"))
                .detail(evidence);
        Id::DeadVoter
            .found(problem.next(format!("bring it back; or, if it is gone for good: {remove}")))
    })
}

fn storage(etcd: &EtcdView) -> Vec<Finding> {
    const MAKE_ROOM: &str =
        "free space with etcdctl compact and etcdctl defrag, or raise etcd's --quota-backend-bytes";
    let mut findings = Vec::new();
    // Every member reports every alarm.
    if let Some(stats) = etcd.stats.values().find(|stats| !stats.alarms.is_empty()) {
        let cure = if stats.alarms.iter().any(|alarm| alarm.contains("NOSPACE")) {
            MAKE_ROOM
        } else {
            "remove the member that it names"
        };
        let problem = Problem::new("etcd has raised an alarm, and takes no writes")
            .details(stats.alarms.clone());
        findings
            .push(Id::EtcdAlarm.found(problem.next(format!("{cure}; then: etcdctl alarm disarm"))));
    }
    let size = |probed: &Probed| {
        Some((probed.member.label(), etcd.stats.get(&probed.member.id)?.database_bytes))
    };
    let full = etcd
        .survey
        .members
        .iter()
        .filter_map(size)
        .filter(|(_, size)| *size >= etcd.quota_bytes / 5 * 4);
    let evidence = Vec::from_iter(
        full.map(|(name, size)| format!("{name}: {} of {}", bytes(size), bytes(etcd.quota_bytes))),
    );
    if !evidence.is_empty() {
        let problem =
            Problem::new("etcd's database is near the quota at which it stops taking writes");
        findings.push(Id::EtcdNearQuota.found(problem.details(evidence).next(MAKE_ROOM)));
    }
    findings
}

fn nodes(api: &ApiView) -> Vec<Finding> {
    const EXAMPLES: usize = 3;
    let mut findings = Vec::new();
    let unready: Vec<_> = api.nodes.iter().filter(|node| node.runs != Runs::All).collect();
    if !unready.is_empty() {
        let names = some_of(unready.iter().map(|node| &node.name));
        let reason = |node: &&Node| {
            format!(
                "{}: {}",
                node.name,
                node.trouble.as_deref().unwrap_or("its kubelet has never reported")
            )
        };
        let problem =
            Problem::new(format!("{} cannot run all pods: {names}", count(unready.len(), "node")));
        findings.push(
            Id::NodeNotReady.found(
                problem
                    .details(unready.iter().take(EXAMPLES).map(reason))
                    .next("on each, run: kubetide doctor"),
            ),
        );
    }
    let skew = |node: &Node| {
        Some((
            node.name.clone(),
            checks::version_skew(node.version.as_ref()?, api.version.as_ref()?)?,
        ))
    };
    let skewed: Vec<_> = api.nodes.iter().filter_map(skew).collect();
    if let Some((_, problem)) = skewed.first() {
        findings.push(Id::VersionSkew.found(
            problem.clone().detail(format!("on {}", some_of(skewed.iter().map(|(name, _)| name)))),
        ));
    }
    findings
}

fn status_entries(api: &ApiView) -> impl Iterator<Item = Finding> {
    let stale =
        api.status_entries.iter().filter(|name| !api.nodes.iter().any(|node| node.name == **name));
    stale.map(|name| {
        let problem =
            Problem::new(format!("kubeadm-config's ClusterStatus lists {name}, which is no Node"))
                .detail("an old kubeadm would look for etcd there")
                .next(format!("kubetide remove {name}"));
        Id::StaleClusterStatus
            .found(problem)
            .mended_by(Some(Remedy::DeleteStatusEntry(name.clone())))
    })
}

fn agents(api: &ApiView, own: Option<&NodeName>) -> Vec<Finding> {
    let Some(lease) = &api.agents else { return Vec::new() };
    let active = Vec::from_iter(
        lease.roster.iter().filter(|entry| entry.state.takes_part()).map(|entry| &entry.node),
    );
    let without = api.nodes.iter().filter(|node| {
        node.is_control_plane() && !active.is_empty() && !active.contains(&&node.name)
    });
    let finding = |Node { name, .. }: &Node| {
        let state = lease.entry(name).map(|entry| entry.state);
        let problem =
            Problem::new(format!("the control plane {name} has no agent that could take over"))
                .detail(format!("there are agents on {}", list(&active)))
                .details(state.map(|state| format!("its own is in the state {state}")))
                .next(format!("on {name}, run: kubetide agent install"));
        // One that was stopped, or told to stand by, is someone's decision.
        Id::AgentMissing
            .found(problem)
            .mended_by((own == Some(name) && state.is_none()).then_some(Remedy::InstallAgent))
    };
    without.map(finding).collect()
}
