//! What `remove` and a control plane's `join` plan and refuse. Each step shows those it waits for.

mod support;

use std::time::Duration;

use insta::assert_snapshot;
use kubetide_core::agent::lease::{Entry, Lease, State};
use kubetide_core::base::words::list;
use kubetide_core::etcd::{
    ClusterId, EtcdUrl, Health, Identity, LockState, Member, MemberId, MemberStatus, Probed,
};
use kubetide_core::facts::{Budget, Node, Pod, Selector};
use kubetide_core::kube::LOCAL_ENDPOINT_ANNOTATION;
use kubetide_core::kube::{CORDONED_ANNOTATION, MEMBER_ANNOTATION};
use kubetide_core::plan::Plan;
use kubetide_core::planner::join::{MembershipFacts, Suspect};
use kubetide_core::planner::remove::{self, NodeInCluster, Remove, RemoveFacts, Traces};
use kubetide_core::state::layout::EtcdOnDisk;
use kubetide_core::step::{ClusterStep, Step};
use kubetide_core::{Fact, Refusal};

use self::support::{DEAD_FOR, Joiner, address, node, pod};

fn id(machine: u8) -> MemberId {
    MemberId(0xe0 + u64::from(machine))
}

fn voter(machine: u8) -> Member {
    support::member(id(machine), &format!("cp{machine}"), machine, false)
}

/// One letter for each of cp1, cp2 and so on: a Voter or a Learner, in lower case if it is down.
/// cp1 leads.
fn etcd(members: &str) -> MemberStatus {
    let probe = |(machine, letter): (u8, char)| Probed {
        member: Member { learner: letter.eq_ignore_ascii_case(&'l'), ..voter(machine) },
        health: match letter.is_uppercase() {
            true => Health::Healthy,
            false => Health::Unreachable("no answer".into()),
        },
    };
    let members = (1..).zip(members.chars()).map(probe).collect();
    MemberStatus { leader: Some(id(1)), ..support::status(members) }
}

fn usual_traces() -> Traces {
    let pods = vec![pod("web", Some("ReplicaSet")), pod("cni", Some("DaemonSet"))];
    Traces { pods, has_lease: true, ..Traces::default() }
}

fn show(plan: Result<Plan, Refusal>) -> String {
    let plan = match plan {
        Ok(plan) => plan,
        Err(Refusal(problems)) => {
            return problems.iter().map(|problem| format!("refused: {problem}\n")).collect();
        }
    };
    let mut lines = Vec::new();
    for (id, task) in plan.tasks().iter().enumerate() {
        if id == plan.round().len() {
            lines.push("-- look again; the rest is a forecast".into());
        }
        let needs = if task.needs.is_empty() { "nothing".into() } else { list(&task.needs) };
        lines.push(format!("{id:2} after {needs}: {}", task.step.summary().text));
        lines.extend(task.evidence.iter().map(|why| format!("     because {why}")));
    }
    lines.extend(plan.kept.iter().map(|it| format!("stays: {}\n     because {}", it.what, it.why)));
    lines.extend(plan.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn cases<const N: usize>(cases: [(&str, String); N]) -> String {
    cases.map(|(title, shown)| format!("# {title}\n{shown}")).join("\n")
}

struct Removal {
    flags: Remove,
    etcd: Fact<MemberStatus>,
    cluster: NodeInCluster,
}

impl Removal {
    /// Machines from 20 up are workers. A control plane is as live as its member.
    fn of(machine: u8, members: &str) -> Self {
        let status = etcd(members);
        let healthy = status.members.iter().filter(|probed| probed.is_healthy_voter());
        let ready = healthy.filter_map(|probed| probed.member.address()).collect();
        let is_live = status.member(id(machine)).is_none_or(Probed::is_healthy_voter);
        let name = if machine < 20 { format!("cp{machine}") } else { format!("w{machine}") };
        let node = node(&name, machine, machine < 20);
        let cluster = support::cluster_facts(Some(node), usual_traces(), is_live, ready);
        Self { flags: Remove::default(), etcd: Fact::Known(status), cluster }
    }

    fn node(&mut self) -> &mut Node {
        self.cluster.node.as_mut().expect("it has a Node")
    }

    fn facts(&self) -> RemoveFacts {
        let members = self.etcd.known().into_iter().flat_map(|status| &status.members);
        let members = Vec::from_iter(members.map(|probed| probed.member.clone()));
        let nodes = self.cluster.node.as_slice();
        RemoveFacts {
            target: remove::resolve(nodes[0].name.as_str(), nodes, &members).expect("one machine"),
            etcd: self.etcd.clone().map(|status| (support::etcd_access(), status)),
            cluster: Fact::Known(self.cluster.clone()),
            ..RemoveFacts::default()
        }
    }

    fn shown(&self) -> String {
        show(remove::plan(&self.flags, &self.facts()))
    }

    fn after(&mut self, change: impl FnOnce(&mut Self)) -> String {
        change(self);
        self.shown()
    }
}

#[test]
fn removing_a_live_worker() {
    let mut removal = Removal::of(21, "VVV");
    let usual = removal.shown();
    assert_snapshot!(usual);
    assert_eq!(removal.after(|it| it.etcd = Fact::Unknown("no keys".into())), usual);
}

#[test]
fn removing_a_live_leader() {
    assert_snapshot!(Removal::of(1, "VVV").shown());
}

#[test]
fn removing_a_dead_control_plane() {
    assert_snapshot!(Removal::of(3, "VVv").shown());
}

#[test]
fn removing_a_dead_node_with_pinned_work() {
    let mut removal = Removal::of(3, "VVv");
    removal.cluster.traces.pods.push(pod("db-0", Some("StatefulSet")));
    removal.node().attached_volumes.push("disk-1".into());
    assert_snapshot!(cases([
        ("with no flag", removal.shown()),
        ("--keep-node", removal.after(|it| it.flags.keep_node = true)),
        (
            "--powered-off",
            removal
                .after(|it| (it.flags.keep_node, it.flags.overrides.powered_off) = (false, true))
        ),
    ]));
}

#[test]
fn flags_that_do_not_fit_the_node() {
    assert_snapshot!(cases([
        (
            "--powered-off, live",
            Removal::of(2, "VVV").after(|it| it.flags.overrides.powered_off = true)
        ),
        ("--keep-node, a worker", Removal::of(21, "VVV").after(|it| it.flags.keep_node = true)),
    ]));
}

#[test]
fn removing_a_dead_member_without_the_api() {
    let cluster = Fact::Unknown("connection refused".into());
    let facts = RemoveFacts { cluster, ..Removal::of(3, "VVv").facts() };
    let plan = |keep_node| show(remove::plan(&Remove { keep_node, ..Remove::default() }, &facts));
    assert_snapshot!(cases([("with no flag", plan(false)), ("--keep-node", plan(true))]));
}

#[test]
fn what_blocks_a_drain() {
    let budget = |name: &str, app: &str, disruptions_allowed, healthy| Budget {
        namespace: "shop".into(),
        name: name.into(),
        selector: Some(Selector { match_labels: pod(app, None).labels, ..Selector::default() }),
        disruptions_allowed,
        healthy,
        expected: 2,
    };
    let mut removal = Removal::of(21, "VVV");
    let finished = Pod { ending: true, ..pod("finished", None) };
    removal.cluster.traces.pods.extend([pod("bare", None), pod("db", Some("Job")), finished]);
    let mending = budget("fixing", "web", 0, 1);
    removal.cluster.budgets =
        vec![budget("strict", "db", 0, 2), budget("lax", "web", 1, 2), mending.clone()];
    assert_snapshot!(cases([
        ("with no flag", removal.shown()),
        (
            "--delete-unmanaged-pods",
            removal.after(|it| it.flags.overrides.delete_unmanaged_pods = true)
        ),
        (
            "and --ignore-disruption-budgets",
            removal.after(|it| it.flags.overrides.ignore_disruption_budgets = true)
        ),
        (
            "a budget that time may satisfy",
            Removal::of(21, "VVV").after(|it| it.cluster.budgets.push(mending))
        ),
    ]));
}

#[test]
fn a_rollback_undoes_only_its_own_cordon() {
    let mut removal = Removal::of(21, "VVV");
    removal.node().unschedulable = true;
    assert!(remove::rollback(&removal.facts()).is_empty());
    removal.node().annotations.insert(CORDONED_ANNOTATION.into(), "true".into());
    assert_eq!(show(Ok(remove::rollback(&removal.facts()))), " 0 after nothing: uncordon w21\n");
}

#[test]
fn removing_the_last_control_plane() {
    let only_api = |it: &mut Removal| it.cluster.ready_apis = [address(1)].into();
    assert_snapshot!(cases([
        ("the only member", Removal::of(1, "V").shown()),
        ("beside a learner", Removal::of(1, "VL").shown()),
        ("the only ready API server", Removal::of(1, "VVV").after(only_api)),
    ]));
}

#[test]
fn the_arithmetic_of_quorum() {
    let lost = Fact::Known(MemberStatus { confirmed: false, ..etcd("Vvv") });
    let unknown = Fact::Unknown("timed out".into());
    assert_snapshot!(cases([
        ("a healthy one of three, with one down", Removal::of(2, "VVv").shown()),
        ("a learner is no help", Removal::of(2, "VVvL").shown()),
        ("a healthy one of five, with two down", Removal::of(2, "VVVvv").shown()),
        ("a healthy one of four, with one down", Removal::of(2, "VVVv").shown()),
        ("quorum is gone already", Removal::of(3, "Vvv").after(|it| it.etcd = lost)),
        ("etcd cannot be asked", Removal::of(3, "VVv").after(|it| it.etcd = unknown)),
    ]));
}

#[test]
fn removing_the_node_that_is_the_endpoint() {
    let at = |members, machines: &[u8]| {
        let addresses = machines.iter().copied().map(address).collect();
        let endpoint = ("api.example:6443".parse().unwrap(), addresses);
        Removal::of(3, members).after(|it| it.cluster.endpoint = Some(endpoint))
    };
    assert_snapshot!(cases([("live", at("VVV", &[3])), ("dead", at("VVv", &[3]))]));
    assert_eq!(at("VVV", &[2, 3]), Removal::of(3, "VVV").shown(), "the name has another address");
}

#[test]
fn the_only_agent_stays_while_the_balancers_need_it() {
    let with_agents = |machines: &[u8]| {
        let entry = |machine: &u8| Entry {
            node: format!("cp{machine}").parse().unwrap(),
            api: (address(*machine), 6443).into(),
            address: None,
            state: State::Active,
            heartbeat: None,
        };
        Removal::of(3, "VVV").after(|it| {
            it.cluster.agents =
                Some(Lease { roster: machines.iter().map(entry).collect(), ..Lease::default() });
            it.node().annotations.insert(LOCAL_ENDPOINT_ANNOTATION.into(), "true".into());
        })
    };
    const REFUSAL: &str = "could take over the balancers' list of API servers from cp3";
    assert!(with_agents(&[3]).contains(REFUSAL), "{}", with_agents(&[3]));
    assert!(!with_agents(&[2, 3]).contains(REFUSAL));
}

#[test]
fn removing_a_control_plane_with_external_etcd() {
    assert_snapshot!(Removal::of(1, "VVV").after(|it| it.etcd = Fact::Absent));
}

#[test]
fn only_an_api_server_that_cannot_serve_leaves_the_service() {
    let endpoint = |removal: &Removal| {
        let plan = remove::plan(&removal.flags, &removal.facts()).unwrap();
        plan.tasks().iter().find_map(|task| match &task.step {
            Step::Cluster(_, ClusterStep::RemoveEndpoints(it)) => {
                Some((list(&it.addresses), it.etcd.is_some()))
            }
            _ => None,
        })
    };
    let external = |members| Removal { etcd: Fact::Absent, ..Removal::of(3, members) };
    let mut shares_an_address = Removal::of(3, "VVv");
    shares_an_address.node().addresses.extend([address(2), address(33)]);
    assert_eq!(endpoint(&shares_an_address), Some(("198.18.0.3, 198.18.0.33".into(), true)));
    assert_eq!(endpoint(&external("VVv")), Some(("198.18.0.3".into(), false)));
    assert_eq!(endpoint(&external("VVV")), None);
    assert_eq!(endpoint(&Removal::of(21, "VVV")), None);
}

#[test]
fn removing_what_is_left_in_an_old_cluster() {
    let mut removal = Removal::of(3, "VVv");
    removal.cluster.traces.has_status_entry = true;
    let mut facts = removal.facts();
    removal.cluster.node = None;
    removal.cluster.traces = Traces { has_status_entry: true, ..Traces::default() };
    let whole = show(remove::plan(&removal.flags, &facts));
    facts.cluster = Fact::Known(removal.cluster);
    facts.etcd = Fact::Known((support::etcd_access(), etcd("VV")));
    let rest = show(remove::plan(&removal.flags, &facts));
    assert_snapshot!(cases([("all of it", whole), ("only the ClusterStatus entry", rest)]));
}

#[test]
fn which_machine_a_word_stands_for() {
    let mut noted = node("cp6", 6, true);
    noted.annotations.insert(MEMBER_ANNOTATION.into(), id(6).to_string());
    let nodes = [
        node("cp2", 2, true),
        node("cp21", 21, true),
        node("cp4", 44, true),
        node("renamed", 5, true),
        noted,
    ];
    let members = [2, 21, 3, 4, 5].map(voter);
    let resolve = |word| match remove::resolve(word, &nodes, &members) {
        Ok(target) => format!("Node [{}], member [{}]\n", list(target.node), list(target.member)),
        Err(problem) => show(Err(problem.into())),
    };
    assert_snapshot!(cases([
        ("198.18.0.2, with which another address starts", resolve("198.18.0.2")),
        ("198.18.0.21", resolve("198.18.0.21")),
        ("CP2, a name in capitals", resolve("CP2")),
        ("e2, a member ID", resolve("e2")),
        ("e, a part of one", resolve("e")),
        ("cp3, whose Node is gone", resolve("cp3")),
        ("e6, a removed member that its Node remembers", resolve("e6")),
        ("cp4, a Node and a member at different addresses", resolve("cp4")),
        ("e4, that member", resolve("e4")),
        ("renamed, a Node at the address of a member with another name", resolve("renamed")),
    ]));
}

fn finds(members: &str) -> MembershipFacts {
    support::membership_facts(Fact::Known(etcd(members)))
}

/// cp3 has been watched, and its kubelet has been silent, for so many seconds.
fn finds_suspect(members: &str, watched: u64, silent: u64, traces: Traces) -> MembershipFacts {
    let node = support::suspect_node(&node("cp3", 3, true), traces, Duration::from_secs(silent));
    let mut facts = finds(members);
    let suspect = Suspect { watched: Duration::from_secs(watched), node: Some(node) };
    facts.suspects.insert(id(3), suspect);
    facts
}

fn joins(name: &str, machine: u8, facts: &MembershipFacts) -> String {
    show(Joiner::new(name, machine, false).plan(facts, None))
}

#[test]
fn joining_a_healthy_cluster() {
    let locked = MemberStatus { lock: LockState::Ours, ..etcd("VV") };
    assert_snapshot!(cases([
        ("the first look", joins("new", 9, &finds("VV"))),
        ("under the lock", joins("new", 9, &support::membership_facts(Fact::Known(locked)))),
    ]));
}

#[test]
fn joining_beside_a_dead_voter() {
    let replaces = |watched, silent, traces| {
        let facts = finds_suspect("VVv", watched, silent, traces);
        show(Joiner::new("new", 9, true).plan(&facts, None))
    };
    let pinned = Traces { pods: vec![pod("db-0", Some("StatefulSet"))], ..usual_traces() };
    let dead = DEAD_FOR.as_secs();
    assert_snapshot!(cases([
        ("with no flag", joins("new", 9, &finds_suspect("VVv", 0, dead, usual_traces()))),
        ("--replace-dead, too early", replaces(0, 20, usual_traces())),
        ("--replace-dead", replaces(0, dead, usual_traces())),
        ("--replace-dead, with pinned work", replaces(0, dead, pinned)),
        ("--replace-dead, while its kubelet reports", replaces(2 * dead, 5, usual_traces())),
    ]));
}

#[test]
fn joining_at_a_members_address_or_under_its_name() {
    let dead = finds_suspect("VVv", 0, 0, usual_traces());
    assert_snapshot!(cases([
        ("a dead member's address and name", joins("cp3", 3, &dead)),
        ("a dead member's address", joins("new", 3, &dead)),
        ("a live member's address", joins("new", 3, &finds("VVV"))),
        ("a live member's name", joins("cp3", 9, &finds("VVV"))),
    ]));
}

#[test]
fn joining_beside_a_learner() {
    let abandoned = |lock| {
        let status = MemberStatus { lock, joining: Some(EtcdUrl::peer(address(3))), ..etcd("VVl") };
        joins("new", 9, &support::membership_facts(Fact::Known(status)))
    };
    let stuck = finds_suspect("VVL", DEAD_FOR.as_secs(), 0, usual_traces());
    assert_snapshot!(cases([
        ("that a killed join left", abandoned(LockState::Free)),
        ("whose join still holds the lock", abandoned(support::taken_lock())),
        ("that may be kubeadm's", joins("new", 9, &finds("VVL"))),
        ("that nobody promotes", joins("new", 9, &stuck)),
    ]));
}

#[test]
fn joining_with_data_on_disk() {
    let with_data = |members, cluster| {
        let identity = Some(Identity { member: id(3), cluster });
        MembershipFacts { on_disk: Some(EtcdOnDisk { identity, members: None }), ..finds(members) }
    };
    let learners = with_data("VVL", support::CLUSTER);
    let rollback = |facts| show(Ok(Joiner::new("cp3", 3, false).candidate(facts).rollback()));
    let voters = with_data("VVV", support::CLUSTER);
    assert_eq!(rollback(&voters), "", "a voter stays");
    assert_snapshot!(cases([
        ("another cluster's", joins("cp3", 3, &with_data("VV", ClusterId(8)))),
        ("its own learner's", joins("cp3", 3, &learners)),
        ("its own learner's, in retreat", rollback(&learners)),
        ("its own voter's", joins("cp3", 3, &voters)),
    ]));
}

#[test]
fn joining_an_etcd_that_cannot_take_a_member() {
    let with = |status| joins("new", 9, &support::membership_facts(status));
    assert_snapshot!(cases([
        ("no quorum", with(Fact::Known(MemberStatus { confirmed: false, ..etcd("Vvv") }))),
        ("no answer", with(Fact::Unknown("timed out".into()))),
    ]));
}

#[test]
fn a_drain_names_the_pods_that_lose_their_empty_dirs() {
    let pod = |name, kind, volume: &str| {
        let owners = serde_json::json!([{"controller": true, "kind": kind}]);
        let metadata = serde_json::json!({"namespace": "shop", "name": name, "uid": name, "ownerReferences": owners});
        Pod::from_object(
            &serde_json::json!({"metadata": metadata, "spec": {"volumes": [{volume: {}}]}}),
        )
        .unwrap()
    };
    let pods = [
        pod("cache", "ReplicaSet", "emptyDir"),
        pod("web", "ReplicaSet", "secret"),
        pod("log", "DaemonSet", "emptyDir"),
    ];
    let warnings = kubetide_core::node::drain::predict(&Default::default(), &pods, &[]).unwrap();
    assert_eq!(warnings, ["the drain deletes the emptyDir data of shop/cache"]);
}

#[test]
fn a_join_that_fails_as_a_voter_leaves_if_the_others_can_do_without_it() {
    let leave = |others_health: Health| {
        let voter = |machine: u8, health| Probed {
            member: support::member(
                MemberId(machine.into()),
                &format!("cp{machine}"),
                machine,
                false,
            ),
            health,
        };
        let members =
            vec![voter(1, Health::Healthy), voter(2, others_health), voter(3, Health::Healthy)];
        let facts = MembershipFacts {
            has_manifest: true,
            ..support::membership_facts(Fact::Known(support::status(members)))
        };
        let plan = support::Joiner::new("cp3", 3, false).candidate(&facts).leave();
        Vec::from_iter(plan.tasks().iter().map(|task| task.step.summary().kind))
    };
    assert_eq!(
        leave(Health::Healthy)[..4],
        ["lock", "move-leader", "remove-member", "stop-kubelet"]
    );
    assert_eq!(leave(Health::Unreachable("off".into())), [""; 0]);
}
