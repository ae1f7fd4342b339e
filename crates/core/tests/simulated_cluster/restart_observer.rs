//! Gathers facts for the operations that restart a member, as their observers do, and hands them to
//! the real planners.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use kubetide_core::etcd::{LocalMember, TwoVoters};
use kubetide_core::facts::{ContainerId, Unit};
use kubetide_core::kube::{Component, PARKED_LABEL, paths};
use kubetide_core::node::{NodeFacts, RunningPod};
use kubetide_core::plan::Plan;
use kubetide_core::planner::apply::install_kubelet;
use kubetide_core::planner::apply::reconfigure::{self, ReconfigureFacts};
use kubetide_core::planner::certs::renew::{self, CertificateUsers, RenewFacts};
use kubetide_core::planner::init::phase::{self, PhaseFacts};
use kubetide_core::planner::setup::SetupFacts;
use kubetide_core::planner::setup::existing::Existing;
use kubetide_core::planner::upgrade::{self, Upgrade, UpgradeFacts};
use kubetide_core::state::SavedFile;
use kubetide_core::state::upgrade::{Attempt, Swap};
use kubetide_core::step::{KubeletStep, RolloutStep, StateStep, Step};
use kubetide_core::{Fact, Refusal, Secret};

use crate::fixtures::{self, ETCD_PHASE, NEW_ETCD_TAG, OLD_ETCD_TAG};
use crate::host::Host;
use crate::scenario::Restart;
use crate::support;
use crate::world::World;

/// What one run remembers from one observation to the next.
#[derive(Default)]
pub struct RestartObserver {
    has_begun: bool,
    has_signed: bool,
    has_installed: bool,
    has_parked: bool,
    has_restarted_kubelet: bool,
    outdated: Option<Vec<ContainerId>>,
    first_manifests: Option<BTreeMap<Component, SavedFile>>,
}

impl RestartObserver {
    pub fn note_done(&mut self, step: &Step) {
        match step {
            Step::State(StateStep::BeginUpgrade(_)) => self.has_begun = true,
            Step::Renewal(_) => self.has_signed = true,
            Step::Kubelet(KubeletStep::Install(_)) => self.has_installed = true,
            Step::Rollout(RolloutStep::ParkPod { .. }) => self.has_parked = true,
            Step::Rollout(RolloutStep::RestartKubelet { .. }) => self.has_restarted_kubelet = true,
            _ => {}
        }
    }

    pub fn plan(&mut self, restart: Restart, index: usize, world: &World) -> Result<Plan, Refusal> {
        let (host, node) = (&world.hosts[index], || node_facts(index, world));
        match restart {
            // The planner would go on to compare the small manifests with rendered ones.
            Restart::Upgrade { is_resumed: true, .. } if host.attempt.is_none() => {
                Ok(Plan::default())
            }
            Restart::Upgrade { two_voters, .. } => {
                upgrade::plan(&intent(two_voters), &self.upgrade_facts(host, node()))
            }
            Restart::Renew => renew::plan(&fixtures::RENEWAL, &self.renew_facts(node())),
            Restart::Reconfigure => {
                reconfigure::plan(&fixtures::CHANGE, &reconfigure_facts(host, node()))
            }
            Restart::EtcdPhase => {
                let setup = SetupFacts {
                    stored: ETCD_PHASE.stored(Default::default(), false),
                    has_etcd_dir: true,
                    existing: Some(self.existing(node())),
                    ..SetupFacts::default()
                };
                let (dir, facts) =
                    (Path::new(paths::KUBERNETES_DIR), PhaseFacts { setup, cluster: None });
                phase::plan(ETCD_PHASE, &fixtures::INIT, dir, &facts)
            }
            Restart::InstallKubelet if self.has_installed => Ok(Plan::default()),
            Restart::InstallKubelet => {
                Ok(install_kubelet::plan(&fixtures::KUBELET_INSTALL, Some(&node()))?)
            }
        }
    }

    pub fn rollback(&mut self, restart: Restart, index: usize, world: &World) -> Plan {
        let (host, node) = (&world.hosts[index], || node_facts(index, world));
        match restart {
            Restart::Upgrade { two_voters, .. } => {
                upgrade::rollback(&intent(two_voters), &self.upgrade_facts(host, node()))
            }
            Restart::Reconfigure => reconfigure::rollback(&reconfigure_facts(host, node())),
            Restart::EtcdPhase => self.existing(node()).rollback(),
            Restart::Renew | Restart::InstallKubelet => Plan::default(),
        }
    }

    fn upgrade_facts(&self, host: &Host, node: NodeFacts) -> UpgradeFacts {
        let cluster = match node.object.why_unknown() {
            Some(why) => Fact::Unknown(why.into()),
            None => Fact::Known(fixtures::UPGRADED_CLUSTER.clone()),
        };
        UpgradeFacts {
            kubelet_args: Default::default(),
            now: Timestamp::UNIX_EPOCH,
            node,
            attempt: host.attempt.as_deref().cloned(),
            has_begun: self.has_begun,
            profile: Default::default(),
            accounts: Default::default(),
            has_ca_key: true,
            has_cgroup_v1: false,
            images: Default::default(),
            pulled: Default::default(),
            patched: Default::default(),
            certificates: Default::default(),
            backup: Fact::Absent,
            cluster,
        }
    }

    fn renew_facts(&mut self, node: NodeFacts) -> RenewFacts {
        let pods = node.pods.known().into_iter().flat_map(BTreeMap::values);
        let running = Vec::from_iter(pods.map(|pod| pod.container.clone()));
        let (inventory, outdated) = match self.has_signed {
            true => (fixtures::RENEWED.clone(), self.outdated.get_or_insert(running).clone()),
            false => (fixtures::RENEWAL.before.clone(), running),
        };
        let running = CertificateUsers {
            node,
            outdated,
            served: BTreeMap::new(),
            is_kubelet_down: false,
            was_kubelet_restarted: self.has_restarted_kubelet,
            has_kubelet_reported: false,
            is_agent_rejected: false,
        };
        RenewFacts { now: Timestamp::UNIX_EPOCH, inventory, running: Fact::Known(running) }
    }

    fn existing(&mut self, node: NodeFacts) -> Existing {
        let read = |component| Some((component, node.manifest(component)?.clone()));
        let first = || Component::ALL.into_iter().filter_map(read).collect();
        let manifests = self.first_manifests.get_or_insert_with(first).clone();
        Existing {
            node,
            since: Timestamp::UNIX_EPOCH,
            manifests,
            has_restarted: self.has_parked,
            has_data: true,
        }
    }
}

/// What an upgrade has saved if it was killed before its first restart.
pub fn saved_attempt(host: &Host) -> Attempt {
    let swap = |component: Component| {
        let pod = host.kubelet.pod(component);
        let old = pod.manifest.as_deref().filter(|text| text.contains(OLD_ETCD_TAG))?;
        let (before, after) = (saved(old), saved(&old.replace(OLD_ETCD_TAG, NEW_ETCD_TAG)));
        let old_pod = pod.container.as_ref().map(|it| it.pod_uid());
        Some((component.manifest_path(), Swap { before, after, old_pod }))
    };
    let swaps = Component::ALL.into_iter().filter_map(swap).collect();
    Attempt { kubelet_keys_created: None, version: fixtures::VERSION, renewal: None, swaps }
}

fn intent(two_voters: TwoVoters) -> Upgrade {
    Upgrade { two_voters, ..fixtures::UPGRADE.clone() }
}

fn reconfigure_facts(host: &Host, node: NodeFacts) -> ReconfigureFacts {
    let (certificates, ca_keys) = Default::default();
    ReconfigureFacts { node, rollout: host.rollout.as_deref().cloned(), certificates, ca_keys }
}

pub fn node_facts(index: usize, world: &World) -> NodeFacts {
    let (host, mut node, mut pods) = (&world.hosts[index], fixtures::NODE.clone(), BTreeMap::new());
    for component in Component::ALL {
        let pod = host.kubelet.pod(component);
        let Some(manifest) = &pod.manifest else { continue };
        node.files.insert(component.manifest_path(), saved(manifest));
        node.healthy.insert(component, world.is_healthy(index, component));
        pods.extend(pod.container.as_ref().map(|it| {
            let (container, uid) = (ContainerId(it.id.to_string()), it.pod_uid());
            (
                component,
                RunningPod { container, uid, is_stand_in: it.manifest.contains(PARKED_LABEL) },
            )
        }));
    }
    if node.healthy.get(&Component::ApiServer) != Some(&true) {
        node.object = Fact::Unknown("its API server is not ready".into());
    }
    let member = LocalMember {
        fails_probe: !world.is_healthy(index, Component::Etcd),
        is_only_member: host.known_members.len() == 1,
        ..LocalMember::new(support::etcd_access(), host.data(), world.etcd.status(index))
    };
    let kubelet = Fact::Known(Unit { active: host.kubelet.runs, enabled: true });
    NodeFacts { kubelet, pods: Fact::Known(pods), etcd: Some(member), ..node }
}

fn saved(text: &str) -> SavedFile {
    SavedFile { mode: 0o600, contents: Secret::new(text) }
}
