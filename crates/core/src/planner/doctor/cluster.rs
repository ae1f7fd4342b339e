//! The findings about a cluster.

use crate::base::words::{bytes, count, list, some_of};
use crate::etcd::AlarmKind;
use crate::etcd::{Health, LockState, Port, Probed, quorum};
use crate::facts::{Node, Runs};
use crate::health::duties::FailedDuty;
use crate::health::{
    ApiView, ClusterView, EtcdView, Finding, HostView, Remedy, checks, drift, host, unchecked,
};
use crate::kube::{Host, KubernetesVersion, NodeName};
use crate::planner::agent::local_endpoint::is_switched;
use crate::planner::remove::{self, NodeInCluster, Remove, RemoveFacts, Traces};
use crate::state::unfinished;
use crate::{Code, Fact, Problem, problem};

const ETCD_LOGS: &str = "/var/log/pods/kube-system_etcd-*/*/*.log";
const READ_API_LOG: &str =
    "read the log on its host: tail /var/log/pods/kube-system_kube-apiserver-*/*/*.log";

/// `own` is this host, if it is a node.
pub(super) fn examine(view: &ClusterView, own: Option<&HostView>) -> Vec<Finding> {
    let mut findings = Vec::from_iter(servers(view).into_iter().map(Finding::from));
    let mut problems = Vec::new();
    match &view.etcd {
        Fact::Known(etcd) => {
            findings.extend(members(etcd, view, own));
            findings.extend(storage(etcd));
            problems.extend(versions(etcd));
        }
        Fact::Absent => problems.push(unchecked("etcd", "it is external")),
        Fact::Unknown(why) => problems.push(unchecked("etcd", why)),
    }
    if let Some(api) = view.api.known() {
        findings.extend(status_entries(api));
        findings.extend(agents(api, own.and_then(|host| host.name.as_ref())));
        findings.extend(balancers(api));
        problems.extend(nodes(api));
        // This host's own record is newer, and does not need the API.
        let others = api
            .nodes
            .iter()
            .filter(|node| own.is_none_or(|it| it.name.as_ref() != Some(&node.name)));
        problems.extend(others.flat_map(FailedDuty::of_node).map(|it| it.problem()));
        problems.extend(calico_addresses(view));
        problems.extend(api.nodes.iter().filter_map(unfinished::of_node));
    } else {
        problems.push(unchecked("Nodes, agents and kubeadm-config", "they are only in the API"));
    }
    problems.extend(differences(view));
    findings.extend(problems.into_iter().map(Finding::from));
    findings
}

/// Calico takes an interface's first address by default, and the kernel lists the newest IPv6
/// address first, even a deprecated one.
fn calico_addresses(view: &ClusterView) -> Option<Problem> {
    let Host::Ip(endpoint) = view.endpoint.as_ref()?.0.host else { return None };
    let (key, variable) = match endpoint.is_ipv4() {
        true => ("projectcalico.org/IPv4Address", "IP_AUTODETECTION_METHOD"),
        false => ("projectcalico.org/IPv6Address", "IP6_AUTODETECTION_METHOD"),
    };
    let has_taken = |node: &&Node| {
        let taken = node.annotations.get(key).and_then(|it| it.split('/').next()?.parse().ok());
        taken == Some(endpoint) && !node.addresses.contains(&endpoint)
    };
    let names = some_of(view.nodes().iter().filter(has_taken).map(|node| &node.name));
    (!names.is_empty()).then(|| {
        problem!(CalicoAddress, "Calico takes the floating address, {endpoint}, for that of {names}")
            .detail("its pods are cut off when the address moves")
            .next(format!("set {variable}=kubernetes-internal-ip on calico-node, or nodeAddressAutodetection in its operator's Installation"))
    })
}

fn servers(view: &ClusterView) -> Vec<Problem> {
    let down = view
        .servers
        .iter()
        .filter_map(|(address, server)| Some((address, server.trouble.clone()?)));
    let has_quorum = view.etcd.known().map(|etcd| etcd.status.confirmed);
    let mut problems = Vec::new();
    if let Some(why) = view.api.why_unknown().filter(|_| view.is_unauthorized) {
        let problem =
            problem!(CredentialRejected, "the API server rejects the kubeconfig's credential");
        let next =
            "it may have expired; on a control plane, pass --kubeconfig /etc/kubernetes/admin.conf";
        problems.push(problem.detail(why).next(next));
    } else if let Some(why) = view.api.why_unknown() {
        let (summary, next) = match has_quorum {
            Some(true) => ("no API server is ready, although etcd has its quorum", READ_API_LOG),
            Some(false) => (
                "no API server is ready, because etcd has no quorum",
                "fix etcd first; if its voters are lost: kubetide recover",
            ),
            None => ("no API server is ready", READ_API_LOG),
        };
        let mut evidence = Vec::from_iter(down.map(|(_, trouble)| trouble));
        evidence.extend(evidence.is_empty().then(|| why.to_owned()));
        problems.push(Problem::new(Code::ApiDown, summary).details(evidence).next(next));
    } else {
        problems.extend(down.map(|(address, trouble)| {
            let problem = problem!(ApiDown, "the API server at {address} is not ready");
            problem.detail(trouble).next(READ_API_LOG)
        }));
        if let Some((endpoint, Some(trouble))) = &view.endpoint {
            let problem = problem!(
                EndpointDown,
                "the endpoint {endpoint} leads to no ready API server, although there is one"
            );
            let next = "fix what serves it, or move it: kubetide endpoint set ADDRESS";
            problems.push(problem.detail(trouble).next(next));
        }
        if view.servers.is_empty() {
            let why = "their own addresses cannot be reached from here";
            problems.push(unchecked("each API server", why));
        }
    }
    let served = view.servers.iter().filter_map(|(address, server)| {
        Some((format!("what {address} serves"), server.certificate.as_ref()?))
    });
    problems.extend(host::expiry(served, view.now, &host::renew_on("that control plane")));
    problems
}

fn differences(view: &ClusterView) -> Vec<Problem> {
    let servers = || view.servers.iter();
    let keys = servers()
        .filter_map(|(address, it)| Some((address.to_string(), it.signing_keys.as_ref()?)));
    let mut problems = Vec::from_iter(drift::file_differs("service account keys", keys));
    problems.extend(servers().filter_map(|(address, server)| {
        let problem = problem!(ControlPlanesDiffer, "the API server at {address} cannot read Secrets");
        Some(problem.detail(server.secrets_error.as_ref()?).next("give every control plane the same encryption configuration, with all of the keys that are in use"))
    }));
    if let Some((hosts, stored)) = &view.arguments {
        problems.extend(drift::between(hosts).into_iter().flatten());
        problems.extend(drift::unstored(&drift::manual_edits(hosts, stored)));
    }
    problems
}

fn members(etcd: &EtcdView, view: &ClusterView, own: Option<&HostView>) -> Vec<Finding> {
    let (status, api) = (&etcd.status, view.api.known());
    if let Err(problem) = quorum::check_quorum(status) {
        return vec![problem.into()];
    }
    if let LockState::Taken(holder) = &status.lock {
        let problem = problem!(
            MembershipChanging,
            "{holder} is changing etcd's members, so they were not checked"
        );
        return vec![problem.next("run this again when that has finished").into()];
    }
    let mut findings =
        Vec::from_iter(status.members.iter().filter_map(|probed| member(probed, view, own)));
    if let Some(api) = api {
        let owners = status.members.iter().filter_map(|probed| api.node_of(&probed.member));
        let with_member = Vec::from_iter(owners.map(|node| &node.name));
        let is_lone = |node: &&Node| node.is_control_plane() && !with_member.contains(&&node.name);
        for Node { name, .. } in api.nodes.iter().filter(is_lone) {
            let problem =
                problem!(NodeWithoutMember, "the control plane {name} has no etcd member");
            let next = match remove_command(view, name.as_str()) {
                Some(remove) => format!("remove it, then reset its host and join again: {remove}"),
                None => format!(
                    "it cannot be removed yet; to see why: kubetide remove {name} --dry-run"
                ),
            };
            findings.push(problem.details(quorum::roster(status)).next(next).into());
        }
    }
    let voters = status.voters().count();
    if voters.is_multiple_of(2) {
        let problem = problem!(
            EvenVoters,
            "etcd has {voters} voters, which tolerate no more failures than {}",
            voters - 1
        );
        let next = "add a control plane, or remove one";
        findings.push(problem.details(quorum::roster(status)).next(next).into());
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
    let words = [member.name_or_id(), member.id.to_string()];
    let remove = words.iter().find_map(|word| remove_command(view, word)).filter(|_| !is_own);
    let remedy = (!is_own).then_some(Remedy::RemoveMember(member.id));
    if member.learner {
        let problem = problem!(
            AbandonedLearner,
            "nobody is promoting the etcd learner {name}, and it blocks other joins"
        );
        let next = remove.unwrap_or("on its host, run the same join again".into());
        return Some(Finding::new(problem.detail(evidence).next(next), remedy));
    }
    if view.is_slow(probed) {
        let problem = problem!(Unchecked, "could not check the etcd voter {name}")
            .detail(evidence)
            .detail("it runs, so it is slow or hung");
        let next = format!(
            "see whether its host is overloaded; on {name}, read its log: tail {ETCD_LOGS}"
        );
        return Some(problem.next(next).into());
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
        return Some(Finding::new(problem.next(next), remedy.filter(|_| is_gone)));
    }
    let problem = problem!(DeadVoter, "the etcd voter {name} is down, and counts against quorum");
    let next = match remove {
        Some(remove) => format!("bring it back; or, if it is gone for good: {remove}"),
        None => format!("bring it back; on {name}, read its log: tail {ETCD_LOGS}"),
    };
    (*health != Health::Healthy).then(|| problem.detail(evidence).next(next).into())
}

/// The command that removes the machine which `word` names, unless `remove` would refuse. Its pods
/// and volumes are ignored, since a flag overrides those refusals.
fn remove_command(view: &ClusterView, word: &str) -> Option<String> {
    let (etcd, nodes) = (view.etcd.known()?, view.nodes());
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
    let flags = Remove { keep_node: !view.api.is_known(), ..Remove::default() };
    let flag = if flags.keep_node { " --keep-node" } else { "" };
    remove::is_allowed(&flags, &facts).then(|| format!("kubetide remove {word}{flag}"))
}

fn storage(etcd: &EtcdView) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !etcd.alarms().is_empty() {
        let is_full = etcd.has_alarm(AlarmKind::NoSpace);
        let next = match etcd.status.voters().count() {
            _ if is_full => "compact, defragment and disarm, or raise its quota; --fix does that",
            1 => "restore a backup with kubetide restore FILE; then: kubetide etcd alarms --disarm",
            _ => "remove the member that it names; then: kubetide etcd alarms --disarm",
        };
        let problem = problem!(EtcdAlarm, "etcd has raised an alarm, and rejects writes")
            .details(etcd.alarms().to_vec());
        findings.push(Finding::new(problem.next(next), is_full.then_some(Remedy::MakeRoom)));
    }
    let if_full = |Probed { member, .. }: &Probed| {
        let stats = etcd.stats.get(&member.id)?;
        let (size, quota) = (stats.database_bytes, etcd.quota_of(stats));
        let line = format!("{}: {} of {}", member.label(), bytes(size), bytes(quota));
        (size >= quota / 5 * 4).then_some(line)
    };
    let evidence = Vec::from_iter(etcd.status.members.iter().filter_map(if_full));
    if !evidence.is_empty() {
        let problem =
            problem!(EtcdNearQuota, "etcd's database is near the quota at which it rejects writes");
        let next = "delete objects or raise etcd's --quota-backend-bytes, unless this frees enough: kubetide etcd defrag";
        findings.push(problem.details(evidence).next(next).into());
    }
    findings
}

fn versions(etcd: &EtcdView) -> Option<Problem> {
    let version =
        |it: &Probed| Some((it.member.label(), etcd.stats.get(&it.member.id)?.version.clone()?));
    let versions = Vec::from_iter(etcd.status.members.iter().filter_map(version));
    let minor = |version: &KubernetesVersion| (version.major(), version.minor());
    let newest = versions.iter().map(|(_, version)| minor(version)).max()?;
    let behind = list(versions.iter().filter(|(_, it)| minor(it) < newest).map(|(name, _)| name));
    (!behind.is_empty()).then(|| {
        problem!(EtcdVersionSkew, "etcd is only half upgraded to {}.{}", newest.0, newest.1)
            .details(versions.iter().map(|(name, version)| format!("{name} runs {version}")))
            .next(format!("on {behind}, one at a time: kubetide upgrade node"))
    })
}

fn nodes(api: &ApiView) -> Vec<Problem> {
    const EXAMPLES: usize = 3;
    let mut problems = Vec::new();
    let unready: Vec<_> = api.nodes.iter().filter(|node| node.runs != Runs::All).collect();
    if !unready.is_empty() {
        let names = some_of(unready.iter().map(|node| &node.name));
        let reason = |node: &&Node| {
            let trouble = node.trouble.as_deref().unwrap_or("its kubelet has never reported");
            format!("{}: {trouble}", node.name)
        };
        let problem =
            problem!(NodeNotReady, "{} cannot run all pods: {names}", count(unready.len(), "node"));
        let examples = unready.iter().take(EXAMPLES).map(reason);
        let next = match unready.iter().all(|node| node.runs == Runs::HostNetwork) {
            true => {
                "apply a pod network; if there is one, see why its pods do not run: kubectl get pods -A -owide"
            }
            false => "on each, read the kubelet's log: journalctl -u kubelet",
        };
        problems.push(problem.details(examples).next(next));
    }
    let skew = |node: &Node| checks::version_skew(node.version.as_ref()?, api.version.as_ref()?);
    if let Some(problem) = api.nodes.iter().find_map(skew) {
        let skewed = api.nodes.iter().filter(|node| skew(node).is_some());
        problems.push(problem.detail(format!("on {}", some_of(skewed.map(|node| &node.name)))));
    }
    problems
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
        Finding::new(problem, Some(Remedy::DeleteStatusEntry(name.clone())))
    })
}

/// Such as a node that kubeadm has joined. Its kube-proxy may have no way to the API.
fn balancers(api: &ApiView) -> Option<Finding> {
    let (with, without): (Vec<_>, Vec<_>) = api.nodes.iter().partition(|node| is_switched(node));
    (!with.is_empty() && !without.is_empty()).then(|| {
        problem!(
            AgentMissing,
            "these nodes lack the local endpoint, which others have: {}",
            some_of(without.iter().map(|node| &node.name))
        )
        .next("on each node that differs from the cluster's setting, run: kubetide agent install")
        .into()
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
        let remedy = (own == Some(name) && state.is_none()).then_some(Remedy::InstallAgent);
        Finding::new(problem, remedy)
    };
    without.map(finding).collect()
}
