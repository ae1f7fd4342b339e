//! The findings about a cluster.

use crate::base::words::{bytes, count, list, some_of};
use crate::etcd::{Health, LockState, Port, Probed, quorum};
use crate::facts::{Node, Runs};
use crate::health::{ApiView, ClusterView, EtcdView, Finding, HostView, Remedy, checks, host};
use crate::kube::{Host, NodeName};
use crate::planner::remove::{self, NodeInCluster, Remove, RemoveFacts, Traces};
use crate::state::unfinished;
use crate::{Code, Fact, Problem, problem};

const ETCD_LOGS: &str = "/var/log/pods/kube-system_etcd-*/*/*.log";

/// `own` is this host, if it is a node.
pub(super) fn examine(view: &ClusterView, own: Option<&HostView>) -> Vec<Finding> {
    let mut findings = servers(view);
    match &view.etcd {
        Fact::Known(etcd) => {
            findings.extend(members(etcd, view, own).into_iter().chain(storage(etcd)))
        }
        Fact::Absent => findings.push(Finding::unchecked("etcd", "it is external")),
        Fact::Unknown(why) => findings.push(Finding::unchecked("etcd", why)),
    }
    match view.api.known() {
        Some(api) => findings.extend(
            nodes(api)
                .into_iter()
                .chain(status_entries(api))
                .chain(
                    api.nodes
                        .iter()
                        .filter_map(unfinished::of_node)
                        .map(|it| Code::Unfinished.found(it)),
                )
                .chain(agents(api, own.and_then(|host| host.name.as_ref()))),
        ),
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
    let has_quorum = view.etcd.known().map(|etcd| etcd.status.confirmed);
    let mut findings = Vec::new();
    if let Some(why) = view.api.why_unknown().filter(|_| view.is_unauthorized) {
        let problem =
            problem!(CredentialRejected, "the API server rejects the kubeconfig's credential")
                .detail(why);
        let next =
            "it may have expired; on a control plane, pass --kubeconfig /etc/kubernetes/admin.conf";
        findings.push(Code::CredentialRejected.found(problem.next(next)));
    } else if let Some(why) = view.api.why_unknown() {
        let (summary, next) = match has_quorum {
            Some(true) => (
                "no API server is ready, although etcd has its quorum",
                "on each control plane, run: kubetide doctor",
            ),
            Some(false) => (
                "no API server is ready, because etcd has no quorum",
                "fix etcd first; if its voters are lost: kubetide recover",
            ),
            None => ("no API server is ready", "on each control plane, run: kubetide doctor"),
        };
        let mut evidence = Vec::from_iter(down.map(|(_, trouble)| trouble));
        evidence.extend(evidence.is_empty().then(|| why.to_owned()));
        findings.push(
            Code::ApiDown.found(Problem::new(Code::ApiDown, summary).details(evidence).next(next)),
        );
    } else {
        findings.extend(down.map(|(address, trouble)| {
            let problem =
                problem!(ApiDown, "the API server at {address} is not ready").detail(trouble);
            Code::ApiDown.found(problem.next("on that host, run: kubetide doctor"))
        }));
        if let Some((endpoint, Some(trouble))) = &view.endpoint {
            let problem = problem!(
                EndpointDown,
                "the endpoint {endpoint} leads to no ready API server, although there is one"
            );
            findings.push(
                Code::EndpointDown.found(
                    problem
                        .detail(trouble)
                        .next("fix what serves it, or move it: kubetide endpoint set ADDRESS"),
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

fn members(etcd: &EtcdView, view: &ClusterView, own: Option<&HostView>) -> Vec<Finding> {
    let (status, api) = (&etcd.status, view.api.known());
    if let Err(problem) = quorum::check_quorum(status) {
        return vec![Code::QuorumLost.found(problem)];
    }
    if let LockState::Taken(holder) = &status.lock {
        let problem = problem!(
            MembershipChanging,
            "{holder} is changing etcd's members, so they were not checked"
        );
        return vec![
            Code::MembershipChanging.found(problem.next("run this again when that has finished")),
        ];
    }
    let mut findings =
        Vec::from_iter(status.members.iter().filter_map(|probed| member(probed, view, own)));
    if let Some(api) = api {
        let with_member: Vec<_> = status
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
            let problem =
                problem!(NodeWithoutMember, "the control plane {name} has no etcd member")
                    .details(quorum::roster(status));
            Code::NodeWithoutMember.found(problem.next(match remove_command(view, name.as_str()) {
                Some(remove) => {
                    format!("remove it, then reset its host and join again: {remove}")
                }
                None => format!(
                    "it cannot be removed yet; to see why: kubetide remove {name} --dry-run"
                ),
            }))
        }));
    }
    let voters = status.voters().count();
    if voters.is_multiple_of(2) {
        let problem = problem!(
            EvenVoters,
            "etcd has {voters} voters, which tolerate no more failures than {}",
            voters - 1
        );
        findings.push(Code::EvenVoters.found(
            problem.details(quorum::roster(status)).next("add a control plane, or remove one"),
        ));
    }
    findings
}

fn member(probed: &Probed, view: &ClusterView, own: Option<&HostView>) -> Option<Finding> {
    let (Probed { member, health }, api) = (probed, view.api.known());
    let (name, evidence) =
        (member.label(), format!("member {} at {}: {health}", member.id, list(&member.peer_urls)));
    let is_own = own.is_some_and(|host| {
        host.name.as_ref().is_some_and(|name| name.as_str() == member.name)
            || member.address().is_some_and(|address| host.machine.has_address(address))
    });
    let words = [quorum::removal_name(probed), member.id.to_string()];
    let remove = words.iter().find_map(|word| remove_command(view, word)).filter(|_| !is_own);
    let remedy = (!is_own).then_some(Remedy::RemoveMember(member.id));
    if member.learner {
        let problem = problem!(
            AbandonedLearner,
            "nobody is promoting the etcd learner {name}, and it blocks other joins"
        );
        let next = remove.unwrap_or("on its host, run the same join again".into());
        return Some(
            Code::AbandonedLearner.found(problem.detail(evidence).next(next)).fixed_by(remedy),
        );
    }
    if view.is_slow(probed) {
        let problem = problem!(Unchecked, "could not check the etcd voter {name}")
            .detail(evidence)
            .detail("it runs, so it is slow or hung");
        let next = "see whether its host is overloaded, then run again: kubetide doctor";
        return Some(Code::Unchecked.found(problem.next(next)));
    }
    if api.is_some_and(|api| api.node_of(member).is_none()) {
        const REGISTER: &str = "restart its kubelet, to register it again";
        let problem =
            problem!(MemberWithoutNode, "the etcd voter {name} has no Node").detail(evidence);
        let is_gone = matches!(health, Health::Unreachable(_)) && remove.is_some();
        let next = match remove {
            Some(remove) if is_gone => remove,
            Some(remove) => format!("{REGISTER}; or remove it: {remove}"),
            None => REGISTER.into(),
        };
        return Some(
            Code::MemberWithoutNode.found(problem.next(next)).fixed_by(remedy.filter(|_| is_gone)),
        );
    }
    (*health != Health::Healthy).then(|| {
        let problem =
            problem!(DeadVoter, "the etcd voter {name} is down, and counts against quorum")
                .detail(evidence);
        Code::DeadVoter.found(problem.next(match remove {
            Some(remove) => format!("bring it back; or, if it is gone for good: {remove}"),
            None => format!("bring it back; on {name}, read its log: tail {ETCD_LOGS}"),
        }))
    })
}

/// The command that removes the machine which `word` names, unless `remove` would refuse. Its pods
/// and volumes are ignored, since a flag overrides those refusals.
fn remove_command(view: &ClusterView, word: &str) -> Option<String> {
    let (etcd, api) = (view.etcd.known()?, view.api.known());
    let nodes = api.map_or(&[][..], |api| &api.nodes);
    let members = Vec::from_iter(etcd.status.members.iter().map(|it| it.member.clone()));
    let target = remove::resolve(word, nodes, &members).ok()?;
    let node = nodes.iter().find(|node| Some(&node.name) == target.node.as_ref());
    // A Node stays Ready for most of a minute after its host has died.
    let is_off = matches!(target.member.and_then(|id| etcd.ports.get(&id)), Some(Port::Silent(_)));
    let mut ready_apis = view.ready_apis();
    if view.servers.is_empty() {
        let ready = nodes.iter().filter(|node| node.is_control_plane() && node.ready);
        ready_apis.extend(ready.flat_map(|node| node.addresses.clone()));
    }
    let cluster = view.api.clone().map(|api| NodeInCluster {
        api: api.access,
        node: node.map(|node| Node { attached_volumes: Vec::new(), ..node.clone() }),
        is_live: node.is_some_and(|node| !node.is_silent) && !is_off,
        traces: Traces::default(),
        budgets: Vec::new(),
        ready_apis,
        endpoint: view.endpoint.as_ref().and_then(|(endpoint, _)| match endpoint.host {
            Host::Ip(address) => Some((endpoint.clone(), [address].into())),
            Host::Dns(_) => None,
        }),
        agents: api.agents,
    });
    let etcd = Fact::Known((etcd.access.clone(), etcd.status.clone()));
    let facts = RemoveFacts { target, etcd, cluster, ..RemoveFacts::default() };
    let flags = Remove { keep_node: api.is_none(), ..Remove::default() };
    let flag = if flags.keep_node { " --keep-node" } else { "" };
    remove::is_allowed(&flags, &facts).then(|| format!("kubetide remove {word}{flag}"))
}

fn storage(etcd: &EtcdView) -> Vec<Finding> {
    const MAKE_ROOM: &str =
        "free space with etcdctl compact and etcdctl defrag, or raise etcd's --quota-backend-bytes";
    let mut findings = Vec::new();
    // Every member reports every alarm.
    if let Some(stats) = etcd.stats.values().find(|stats| !stats.alarms.is_empty()) {
        let cure = if stats.alarms.iter().any(|alarm| alarm.contains("NOSPACE")) {
            MAKE_ROOM
        } else if etcd.status.voters().count() == 1 {
            "restore a backup with kubetide restore FILE"
        } else {
            "remove the member that it names"
        };
        let problem = problem!(EtcdAlarm, "etcd has raised an alarm, and rejects writes")
            .details(stats.alarms.clone());
        findings.push(
            Code::EtcdAlarm.found(problem.next(format!("{cure}; then: etcdctl alarm disarm"))),
        );
    }
    let size = |probed: &Probed| {
        Some((probed.member.label(), etcd.stats.get(&probed.member.id)?.database_bytes))
    };
    let full = etcd
        .status
        .members
        .iter()
        .filter_map(size)
        .filter(|(_, size)| *size >= etcd.quota_bytes / 5 * 4);
    let evidence = Vec::from_iter(
        full.map(|(name, size)| format!("{name}: {} of {}", bytes(size), bytes(etcd.quota_bytes))),
    );
    if !evidence.is_empty() {
        let problem =
            problem!(EtcdNearQuota, "etcd's database is near the quota at which it rejects writes");
        findings.push(Code::EtcdNearQuota.found(problem.details(evidence).next(MAKE_ROOM)));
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
            problem!(NodeNotReady, "{} cannot run all pods: {names}", count(unready.len(), "node"));
        findings.push(
            Code::NodeNotReady.found(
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
        findings.push(Code::VersionSkew.found(
            problem.clone().detail(format!("on {}", some_of(skewed.iter().map(|(name, _)| name)))),
        ));
    }
    findings
}

fn status_entries(api: &ApiView) -> impl Iterator<Item = Finding> {
    let stale =
        api.status_entries.iter().filter(|name| !api.nodes.iter().any(|node| node.name == **name));
    stale.map(|name| {
        let problem = problem!(
            StaleClusterStatus,
            "kubeadm-config's ClusterStatus lists {name}, which is not a Node"
        )
        .detail("an old kubeadm would look for etcd there")
        .next(format!("kubetide remove {name}"));
        Code::StaleClusterStatus
            .found(problem)
            .fixed_by(Some(Remedy::DeleteStatusEntry(name.clone())))
    })
}

fn agents(api: &ApiView, own: Option<&NodeName>) -> Vec<Finding> {
    let Some(lease) = &api.agents else { return Vec::new() };
    let active = Vec::from_iter(
        lease.roster.iter().filter(|entry| entry.state.is_candidate()).map(|entry| &entry.node),
    );
    let without = api.nodes.iter().filter(|node| {
        node.is_control_plane() && !active.is_empty() && !active.contains(&&node.name)
    });
    let finding = |Node { name, .. }: &Node| {
        let state = lease.entry(name).map(|entry| entry.state);
        let problem =
            problem!(AgentMissing, "the control plane {name} has no agent that could take over")
                .detail(format!("there are agents on {}", list(&active)))
                .details(state.map(|state| format!("its own agent is in the state {state}")))
                .next(format!("on {name}, run: kubetide agent install"));
        // One that was stopped, or told to stand by, is someone's decision.
        Code::AgentMissing
            .found(problem)
            .fixed_by((own == Some(name) && state.is_none()).then_some(Remedy::InstallAgent))
    };
    without.map(finding).collect()
}
