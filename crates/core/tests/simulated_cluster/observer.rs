//! Gathers facts for `remove`, `reset` and `join` as their observers do, and hands them to the real
//! planners.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::config::ResetConfig;
use kubetide_core::etcd::{Identity, MemberId};
use kubetide_core::facts::Unit;
use kubetide_core::kube::{ApiAccess, Component, CriSocket, MEMBER_ANNOTATION};
use kubetide_core::plan::{Plan, Task};
use kubetide_core::planner::join::{MembershipFacts, Suspect};
use kubetide_core::planner::remove::{self, RemoveFacts, Target};
use kubetide_core::planner::reset::{self, ApiServers, Reset, ResetFacts};
use kubetide_core::state::layout::{EtcdOnDisk, Layout, LayoutFacts};
use kubetide_core::step::{KubeletStep, NodeStep, Step};
use kubetide_core::{Fact, Refusal, Secret};

use crate::etcd::Peer;
use crate::host::{ADMIN_CONF, Host};
use crate::restart_observer::RestartObserver;
use crate::scenario::{Command, Operation, ResetFlag};
use crate::support::{self, Joiner};
use crate::world::{Registration, World};

/// What one run remembers from one observation to the next.
#[derive(Default)]
pub struct Observer {
    target: Option<Target>,
    is_live: Option<bool>,
    has_drained: bool,
    restart: RestartObserver,
    suspected_since: BTreeMap<MemberId, Duration>,
}

impl Observer {
    /// For steps that leave nothing to observe.
    pub fn note_done(&mut self, step: &Step) {
        self.has_drained |= matches!(step, Step::Node(.., NodeStep::Drain { .. }));
        self.restart.note_done(step);
    }

    pub fn plan(&mut self, operation: &Operation, world: &World) -> Result<Plan, Refusal> {
        match &operation.command {
            Command::Remove { word, flags, here: false } => {
                remove::plan(flags, &self.remove_facts(operation, word, world)?)
            }
            Command::Remove { word, flags, .. } if world.hosts[operation.host].has(ADMIN_CONF) => {
                let reset = reset_intent(operation);
                let host = reset_facts(operation, &reset, world)?;
                remove::plan_here(flags, &self.remove_facts(operation, word, world)?, &reset, &host)
            }
            Command::Remove { .. } | Command::Reset(_) => {
                let reset = reset_intent(operation);
                reset::plan(&reset, &reset_facts(operation, &reset, world)?)
            }
            Command::Join { replace_dead } => {
                let start = Task::new("kubelet-start", KubeletStep::Restart);
                Joiner::new(&operation.name, operation.machine, *replace_dead).plan(
                    &self.join_facts(operation, world),
                    (!world.hosts[operation.host].kubelet.runs).then_some(start),
                )
            }
            Command::Restart(restart) => self.restart.plan(*restart, operation.host, world),
        }
    }

    pub fn rollback(&mut self, operation: &Operation, world: &World) -> Plan {
        match &operation.command {
            Command::Remove { word, .. } if world.hosts[operation.host].journal.is_none() => {
                let facts = self.remove_facts(operation, word, world);
                facts.map(|facts| remove::rollback(&facts)).unwrap_or_default()
            }
            Command::Remove { .. } | Command::Reset(_) => Plan::default(),
            Command::Restart(restart) => self.restart.rollback(*restart, operation.host, world),
            Command::Join { replace_dead } => {
                let joiner = Joiner::new(&operation.name, operation.machine, *replace_dead);
                joiner.candidate(&self.join_facts(operation, world)).rollback()
            }
        }
    }

    fn remove_facts(
        &mut self,
        operation: &Operation,
        word: &str,
        world: &World,
    ) -> Result<RemoveFacts, Refusal> {
        let (status, ready_apis) = (world.etcd.status(operation.host), world.ready_apis());
        if self.target.is_none() {
            let nodes = world.nodes.values().filter_map(|it| it.node.clone());
            let nodes = Vec::from_iter(nodes.filter(|_| !ready_apis.is_empty()));
            let members = world.etcd.peers.iter().filter(|_| status.is_known()).map(Peer::member);
            self.target = Some(remove::resolve(word, &nodes, &Vec::from_iter(members))?);
        }
        let target = self.target.clone().unwrap_or_default();
        let cluster = if ready_apis.is_empty() {
            Fact::Unknown("no API server is ready".into())
        } else {
            let found = target.node.as_ref().and_then(|name| world.nodes.get(name.as_str()));
            let node = found.and_then(|it| it.node.clone());
            let is_on = found.is_some_and(|it| !world.off_since.contains_key(&it.machine));
            let is_live = *self.is_live.get_or_insert(node.is_some() && is_on);
            let traces = found.map(|it| it.traces.clone()).unwrap_or_default();
            Fact::Known(support::cluster_facts(node, traces, is_live, ready_apis))
        };
        let etcd = status.map(|status| (support::etcd_access(), status));
        Ok(RemoveFacts { target, etcd, cluster, drained: self.has_drained, ..Default::default() })
    }

    fn join_facts(&mut self, operation: &Operation, world: &World) -> MembershipFacts {
        let (etcd, host) = (&world.etcd, &world.hosts[operation.host]);
        let mut facts = support::membership_facts(etcd.status(operation.host));
        facts.on_disk = on_disk(host);
        facts.has_manifest = host.has(Component::Etcd.manifest_path());
        facts.local_pods = Vec::from_iter(host.sandbox_of(Component::Etcd));
        if !etcd.has_quorum() {
            return facts;
        }
        let describe = |it: &Registration| {
            let silence = world.silence_of(it.machine);
            Some(support::suspect_node(it.node.as_ref()?, it.traces.clone(), silence))
        };
        let is_unfit = |peer: &Peer| peer.learner || !peer.running;
        self.suspected_since.retain(|id, _| etcd.peer(*id).is_some_and(is_unfit));
        for peer in etcd.peers.iter().filter(|peer| is_unfit(peer)) {
            let watched = world.now - *self.suspected_since.entry(peer.id).or_insert(world.now);
            let node = world.nodes.get(&peer.name).and_then(|it| describe(it));
            facts.suspects.insert(peer.id, Suspect { watched, node });
        }
        for (name, it) in world.nodes.iter() {
            let noted = it.node.as_ref().and_then(|node| node.annotations.get(MEMBER_ANNOTATION));
            let is_listed = etcd.peers.iter().any(|peer| peer.name == *name);
            facts.orphans.extend(describe(it).filter(|_| noted.is_some() && !is_listed));
        }
        facts
    }
}

fn reset_intent(operation: &Operation) -> Reset {
    let skipped = operation.has(ResetFlag::SkipEtcd).then(|| "remove-etcd-member".into());
    Reset {
        config: ResetConfig { skip_phases: Vec::from_iter(skipped), ..ResetConfig::default() },
        grace_period: ResetConfig::GRACE_PERIOD,
        abandon_etcd: operation.has(ResetFlag::AbandonEtcd),
        destroy_cluster: operation.has(ResetFlag::DestroyCluster),
    }
}

fn reset_facts(operation: &Operation, reset: &Reset, world: &World) -> Result<ResetFacts, Refusal> {
    let host = &world.hosts[operation.host];
    let mut facts = ResetFacts {
        now: Timestamp::UNIX_EPOCH + world.now,
        kubelet: Fact::Known(Unit { active: host.kubelet.runs, enabled: true }),
        sandboxes: Fact::Known(host.sandboxes()),
        kubelet_roots: vec!["/var/lib/kubelet".into()],
        kubelet_home: Some("/var/lib/kubelet".into()),
        directories: host.directories(),
        ..ResetFacts::default()
    };
    facts.stored.journal = host.journal.as_deref().cloned();
    let mut layout_facts = LayoutFacts {
        sockets: vec![CriSocket::containerd()],
        has_api_certificate: host.has("/etc/kubernetes/pki/apiserver.crt"),
        has_member_certificate: host.has("/etc/kubernetes/pki/etcd/healthcheck-client.crt"),
        default_etcd_data: on_disk(host),
        ..LayoutFacts::default()
    };
    for path in [Component::Etcd, Component::ApiServer].map(Component::manifest_path) {
        let text = host.files.get(&path).map(|(_, text)| Secret::new(&**text));
        layout_facts.files.0.extend(text.map(|text| (path, text)));
    }
    facts.layout = Layout::locate(&reset.config, &facts.stored, &layout_facts)?;
    if facts.layout.stacked_etcd().is_some() {
        facts.etcd.on_disk = on_disk(host);
        if !reset.destroy_cluster && reset::is_settled(&facts).is_none() {
            facts.etcd.status = world.etcd.status(operation.host);
            facts.etcd.has_only_ready_api =
                world.ready_apis() == [support::address(host.machine)].into();
            let own = support::address(host.machine);
            let (ready, access) =
                (&world.ready_apis() - &[own].into(), ApiAccess::file(ADMIN_CONF));
            facts.api_servers = (!ready.is_empty()).then_some(ApiServers { own, ready, access });
        }
    }
    Ok(facts)
}

fn on_disk(host: &Host) -> Option<EtcdOnDisk> {
    host.has_data.then(|| EtcdOnDisk {
        identity: host.member.map(|member| Identity { member, cluster: support::CLUSTER }),
        members: Some(host.known_members.iter().map(Peer::member).collect()),
    })
}
