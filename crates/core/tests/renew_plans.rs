//! What `certs renew` plans, and what it refuses.
#![cfg(test)]

use std::fmt::Write;
use std::net::SocketAddr;

use insta::assert_snapshot;
use jiff::{SignedDuration, Timestamp};
use kubetide_core::agent::lease::{Entry, Lease, State};
use kubetide_core::config::{HostDefaults, InitConfig, InitFlags, KeyAlgorithm, Timeouts};
use kubetide_core::etcd::{Health, LocalMember, LockState, MemberId, MemberStatus, Probed};
use kubetide_core::facts::{Certificate, ContainerId, KeyState, Pair};
use kubetide_core::kube::{CORDONED_ANNOTATION, CaPin, Component, CriSocket, LEAVING_ANNOTATION};
use kubetide_core::node::{NodeFacts, RunningPod};
use kubetide_core::planner::certs::renew::{
    self, CertificateUsers, Inventory, RenewFacts, Renewable, Renewal,
};
use kubetide_core::render::certs::Authority;
use kubetide_core::render::{ControlPlaneNode, HostProfile, manifests};
use kubetide_core::state::SavedFile;
use kubetide_core::step::KeyPolicy;
use kubetide_core::{Fact, Refusal, Secret};

#[expect(dead_code, reason = "the other tests use the rest")]
mod support;

const POLICY: KeyPolicy =
    KeyPolicy { algorithm: KeyAlgorithm::Rsa2048, validity: std::time::Duration::from_hours(8760) };

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn pair(key: &str, days_left: i64) -> Fact<Pair> {
    let certificate = Certificate {
        organizations: Default::default(),
        pin: CaPin::from_spki_der(key.as_bytes()),
        common_name: "any".into(),
        is_ca: false,
        algorithm: None,
        not_before: Timestamp::UNIX_EPOCH,
        not_after: NOW + SignedDuration::from_hours(24 * days_left),
        dns_names: Vec::new(),
        ips: Vec::new(),
    };
    Fact::Known(Pair { certificate, key: KeyState::Matches, chains: true })
}

fn inventory(key: &str, days_left: i64) -> Inventory {
    let authorities = [Authority::Cluster, Authority::FrontProxy, Authority::Etcd];
    Inventory {
        certificates_dir: "/pki".into(),
        authorities: authorities.map(|authority| (authority, pair("ca", 3000))).into(),
        leaves: Renewable::all().map(|which| (which, pair(key, days_left))).collect(),
    }
}

fn take_key(inventory: &mut Inventory, authority: Authority) {
    let keyless = pair("ca", 3000).map(|ca| Pair { key: KeyState::Missing, ..ca });
    inventory.authorities.insert(authority, keyless);
}

fn api(machine: u8) -> SocketAddr {
    SocketAddr::new(support::address(machine), 6443)
}

fn control_plane() -> NodeFacts {
    let host = HostDefaults::default().for_any_host();
    let (config, _) = InitConfig::resolve(None, &InitFlags::default(), &host).unwrap();
    let (cluster, timeouts, host) = (&config.cluster, &config.timeouts, &HostProfile::default());
    let node = ControlPlaneNode { cluster, node: &config.node, api: api(1), timeouts, host };
    let file = |component| {
        let file = manifests::control_plane(&node, component, false);
        (file.path, SavedFile { mode: 0o600, contents: Secret::new(file.contents) })
    };
    let pod =
        |it| (it, RunningPod { container: container(it), uid: String::new(), is_stand_in: false });
    NodeFacts {
        files: Component::ALL.map(file).into(),
        pods: Fact::Known(Component::ALL.map(pod).into()),
        healthy: Component::ALL.map(|component| (component, true)).into(),
        object: Fact::Known(support::node("cp1", 1, true)),
        ..NodeFacts::new("cp1".parse().unwrap(), CriSocket::containerd(), Some(api(1)))
    }
}

fn container(component: Component) -> ContainerId {
    ContainerId(component.to_string())
}

/// `certs renew all --restart` on the first of some control planes, once the files are written.
struct Story {
    renewal: Renewal,
    inventory: Inventory,
    host: CertificateUsers,
}

impl Story {
    /// One letter for each member: `h` is healthy, and any other is down.
    fn new(members: &str) -> Self {
        let probed = members.chars().zip(1u8..).map(|(letter, machine)| Probed {
            member: support::member(MemberId(machine.into()), "cp", machine, false),
            health: if letter == 'h' { Health::Healthy } else { Health::Unreachable("off".into()) },
        });
        let status =
            MemberStatus { leader: Some(MemberId(1)), ..support::status(probed.collect()) };
        let inventory = inventory("new", 365);
        let served = |which, port| {
            let key = inventory.certificate(which).map(|it| it.pin.clone());
            (which, (SocketAddr::new(support::address(1), port), key))
        };
        let member =
            LocalMember::new(support::etcd_access(), Some(MemberId(1)), Fact::Known(status));
        let etcd = Some(LocalMember { is_only_member: members.len() == 1, ..member });
        let host = CertificateUsers {
            node: NodeFacts { etcd, ..control_plane() },
            outdated: Component::ALL.map(container).into(),
            served: [served(Renewable::API_SERVER, 6443), served(Renewable::ETCD_PEER, 2380)]
                .into(),
            is_kubelet_down: false,
            was_kubelet_restarted: false,
            has_kubelet_reported: false,
            is_agent_rejected: false,
        };
        let renewal = Renewal {
            wanted: Renewable::all().collect(),
            policy: Some(POLICY),
            token: None,
            restart: true,
            accepts_expired_ca: false,
            since: None,
            timeouts: Timeouts::default(),
            before: self::inventory("old", 10),
        };
        Self { renewal, inventory, host }
    }

    /// Before the first change.
    fn finding(mut self, inventory: Inventory) -> Self {
        (self.renewal.before, self.inventory) = (inventory.clone(), inventory);
        self
    }

    fn with_agents(mut self) -> Self {
        let entry = |machine: u8| Entry {
            heartbeat: None,
            node: format!("cp{machine}").parse().unwrap(),
            api: api(machine),
            address: None,
            state: State::Active,
        };
        self.host.node.agents =
            Some(Lease { roster: vec![entry(1), entry(2)], ..Lease::default() });
        self.host.node.ready_apis = [api(1).ip(), api(2).ip()].into();
        self
    }

    fn locked(mut self) -> Self {
        let member = self.host.node.etcd.as_mut().unwrap();
        member.status =
            member.status.clone().map(|it| MemberStatus { lock: LockState::Ours, ..it });
        self
    }

    fn restarted(mut self) -> Self {
        self.host.outdated.clear();
        self.host.has_kubelet_reported = true;
        self
    }

    fn without_etcds_answer(mut self, is_healthy: bool) -> Self {
        let member = self.host.node.etcd.as_mut().unwrap();
        (member.status, member.fails_probe) = (Fact::Unknown("timed out".into()), !is_healthy);
        self.host.node.healthy.insert(Component::Etcd, is_healthy);
        self
    }

    fn shown(&self) -> String {
        let (inventory, running) = (self.inventory.clone(), Fact::Known(self.host.clone()));
        let mut text = String::new();
        let mut say = |line: String| writeln!(text, "{line}").unwrap();
        match renew::plan(&self.renewal, &RenewFacts { now: NOW, inventory, running }) {
            Err(Refusal(problems)) => problems.iter().for_each(|it| say(format!("refused: {it}"))),
            Ok(plan) => {
                for (index, task) in plan.tasks().iter().enumerate() {
                    let later = if index < plan.round().len() { "" } else { "later: " };
                    say(format!("{later}{}", task.step.summary().text));
                }
                plan.warnings.iter().for_each(|it| say(format!("warning: {it}")));
                plan.kept.iter().for_each(|it| say(format!("stays: {}: {}", it.what, it.why)));
                plan.unchecked.iter().for_each(|it| say(format!("unchecked: {it}")));
            }
        }
        text
    }
}

#[test]
fn the_files_come_first_then_the_lock_and_one_restart_at_a_time() {
    let story = Story::new("hhh").with_agents();
    assert!(story.shown().starts_with("take etcd's membership lock\nlater: "));
    assert_snapshot!(story.finding(inventory("old", 10)).shown());
    assert_eq!(Story::new("hhh").with_agents().restarted().shown(), "");
}

#[test]
fn etcd_is_not_restarted_at_the_cost_of_a_quorum() {
    for (members, restarts) in [
        ("h", true),
        ("hh", false),
        ("hh-", false),
        ("-hh", true),
        ("hhhh-", true),
        ("hhh--", false),
    ] {
        let plan = Story::new(members).locked().shown();
        assert_eq!(plan.contains("restart etcd"), restarts, "{members}: {plan}");
        assert_eq!(plan.contains("stays: etcd"), !restarts, "{members}: {plan}");
        assert!(plan.contains("restart kube-apiserver"), "{members}: {plan}");
    }
    let unseen = Story::new("hhh").without_etcds_answer(true).shown();
    assert!(unseen.contains("stays: etcd") && !unseen.contains("lock"), "{unseen}");

    let mut story = Story::new("hh-").restarted();
    story.host.outdated.push(container(Component::Etcd));
    story.host.served.get_mut(&Renewable::ETCD_PEER).unwrap().1 = None;
    assert_snapshot!(story.shown());
}

#[test]
fn a_dead_control_plane_gets_its_kubelet_back_first() {
    let mut story = Story::new("h");
    story.host.is_kubelet_down = true;
    let Fact::Known(pods) = &mut story.host.node.pods else { panic!() };
    pods.remove(&Component::ApiServer);
    story.host.node.healthy.insert(Component::ApiServer, false);
    story.host.is_agent_rejected = true;
    assert_snapshot!(story.shown());
}

#[test]
fn without_a_quorum_nothing_waits_for_what_other_hosts_must_do() {
    let mut story = Story::new("h--").without_etcds_answer(false);
    story.host.was_kubelet_restarted = true;
    assert_snapshot!(story.shown());
    let alone = Story::new("h").without_etcds_answer(false).restarted();
    assert_eq!(alone.shown(), "wait for etcd\n");
}

#[test]
fn the_address_goes_only_to_a_ready_successor_and_a_second_run_takes_it_back() {
    let mut story = Story::new("hhh").with_agents();
    story.host.node.ready_apis.remove(&api(2).ip());
    assert!(!story.shown().contains("agent"));

    let mut story = story.restarted();
    let mut note = |key: &str| {
        let Fact::Known(node) = &mut story.host.node.object else { panic!() };
        node.annotations.insert(key.into(), "true".into());
        story.shown()
    };
    assert!(note(LEAVING_ANNOTATION).ends_with("let API clients use cp1 again\n"));
    assert_eq!(note(CORDONED_ANNOTATION), "");
}

#[test]
fn what_is_missing_or_external_is_skipped() {
    let mut found = inventory("old", -1);
    take_key(&mut found, Authority::Cluster);
    found
        .leaves
        .retain(|which, _| !which.name.starts_with("etcd") && !which.name.contains("admin"));
    found.authorities.insert(Authority::FrontProxy, pair("ca", 30));
    let mut story = Story::new("h").finding(found);
    assert_snapshot!(story.shown());
    story.renewal.restart = false;
    assert_snapshot!(story.shown());
}

#[test]
fn an_expired_ca_or_a_damaged_file_is_refused() {
    let mut found = inventory("old", -1);
    found.authorities.insert(Authority::Cluster, pair("ca", -1));
    found.leaves.insert(Renewable::ETCD_PEER, Fact::Unknown("it is empty".into()));
    let mut story = Story::new("h").finding(found);
    assert_snapshot!(story.shown());
    (story.renewal.wanted, story.renewal.restart) = (vec![Renewable::API_SERVER], false);
    story.renewal.accepts_expired_ca = true;
    assert!(story.shown().starts_with("renew /pki/apiserver.crt\nwarning: the CA /pki/ca.crt"));
}

#[test]
fn a_worker_needs_a_token() {
    let mut found = inventory("old", -1);
    take_key(&mut found, Authority::Cluster);
    let mut story = Story::new("h").finding(found);
    (story.host.node.files, story.host.node.etcd, story.host.node.api) = Default::default();
    story.renewal.wanted = vec![Renewable::KUBELET];
    assert_snapshot!(story.shown());
    story.renewal.token = "abcdef.0123456789abcdef".parse().ok();
    assert_snapshot!(story.shown());
}

#[test]
fn an_upgrade_renews_only_what_this_hosts_cas_have_signed() {
    let mut found = inventory("old", 10);
    take_key(&mut found, Authority::Etcd);
    found.leaves.retain(|which, _| which.name != "super-admin.conf");
    let foreign = pair("old", 10).map(|leaf| Pair { chains: false, ..leaf });
    found.leaves.insert(Renewable::API_SERVER, foreign);
    let users = Component::ALL.map(Some).into_iter().chain([None]);
    let lines = users.map(|user| {
        let steps = renew::for_upgrade(&found, user, POLICY);
        format!("{user:?}: {:?}\n", Vec::from_iter(steps.iter().map(|step| step.summary().text)))
    });
    assert_snapshot!(String::from_iter(lines));
}

#[test]
fn without_the_configuration_a_certificate_keeps_its_key_type_and_lifetime() {
    let validity = std::time::Duration::from_hours(90 * 24);
    let old = Certificate {
        organizations: Default::default(),
        pin: CaPin::from_spki_der(b"key"),
        common_name: String::new(),
        is_ca: false,
        algorithm: Some(KeyAlgorithm::EcdsaP384),
        not_before: Timestamp::UNIX_EPOCH - std::time::Duration::from_mins(5),
        not_after: Timestamp::UNIX_EPOCH + validity,
        dns_names: Vec::new(),
        ips: Vec::new(),
    };
    assert_eq!(KeyPolicy::like(&old), KeyPolicy { algorithm: KeyAlgorithm::EcdsaP384, validity });
}
