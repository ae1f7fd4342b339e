//! `reset`: a host leaves its cluster, and keeps everything that was never the cluster's.

mod departure;
mod evidence;
mod files;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use departure::{DepartureFacts, is_settled, may_leave};
use ipnet::IpNet;
use jiff::Timestamp;

use self::departure::Departure;
use super::setup::phase::{PREFLIGHT, Phase, RECORD};
use crate::agent::lease::Duty;
use crate::base::words::{count, some_of};
use crate::config::ResetConfig;
use crate::facts::cgroups::{self, Cgroups};
use crate::facts::{Accounts, Runtime, Sandbox, SandboxId, Tier, Unit};
use crate::health::checks::is_ignored;
use crate::kube::paths::{self, DEFAULT_CNI_CONFIG_DIR};
use crate::kube::{ApiAccess, KUBELET_PORT};
use crate::network::{self, Inventory, Sandboxes};
use crate::plan::{After, Plan, Task};
use crate::render::rootless;
use crate::state::layout::Layout;
use crate::state::reset::Evidence;
use crate::state::{self, Journal, Membership, Once, Stored};
use crate::step::BalancerStep;
use crate::step::TimerStep;
use crate::step::api_endpoints::EndpointRemoval;
use crate::step::{AccountStep, AgentStep, FileStep, KubeletStep, PodStep, Retry, StateStep, Step};
use crate::{Code, Fact, Kept, Problem, Refusal, problem};

pub const PHASES: &[&str] = &[PREFLIGHT, LEAVE, CLEAN];
const LEAVE: &str = "remove-etcd-member";
const CLEAN: &str = "cleanup-node";

/// An API server takes itself out of the `kubernetes` Service within a moment of SIGTERM, but
/// then waits a minute for open watches to end. Those clients do better to be cut off.
const API_SERVER_GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Reset {
    pub config: ResetConfig,
    /// Caps each pod's own grace period.
    pub grace_period: Duration,
    pub destroy_cluster: bool,
    pub abandon_etcd: bool,
}

impl Reset {
    /// Leaving etcd destroys no evidence, and the host may live on: a journal would go stale.
    pub fn keeps_journal(&self) -> bool {
        !self.config.skip_phases.iter().any(|phase| phase == CLEAN)
    }
}

/// Makes a reset run only this phase. Cleaning up still asks etcd what has become of the member.
pub fn select(phase: Phase, config: &mut ResetConfig) {
    let others = [PREFLIGHT, CLEAN].into_iter().filter(|other| !phase.includes(other));
    config.skip_phases = others.map(String::from).collect();
    config.only_cleans = phase.includes(CLEAN);
}

#[derive(Clone, Debug, Default)]
pub struct ResetFacts {
    pub now: Timestamp,
    pub hostname: String,
    pub stored: Stored,
    pub membership: Membership,
    pub layout: Layout,
    pub kubelet: Fact<Unit>,
    /// The TCP ports on which something listens.
    pub ports: BTreeSet<u16>,
    pub runtime: Fact<Runtime>,
    pub sandboxes: Fact<Vec<Sandbox>>,
    /// Those that a network plugin works on or the runtime has a directory for, listed or not.
    pub begun_sandboxes: BTreeSet<SandboxId>,
    pub etcd: DepartureFacts,
    /// Set on a control plane, while another has a ready API server.
    pub api_servers: Option<ApiServers>,
    pub has_agent: bool,
    pub has_timer: bool,
    pub has_balancer: bool,
    pub accounts: Accounts,
    /// What no agent but this host's can do.
    pub sole_duty: Option<Duty>,
    pub network: Inventory,
    /// From the API, when it answers, and from kube-proxy's configuration.
    pub pod_subnets: Vec<IpNet>,
    pub cgroups: Fact<Cgroups>,
    pub mount_points: Vec<PathBuf>,
    /// Those of them whose file system has a server.
    pub remote_mounts: BTreeSet<PathBuf>,
    /// The layout's kubelet directories, with symlinks resolved.
    pub kubelet_roots: Vec<PathBuf>,
    /// The one of them that the usual directory leads to.
    pub kubelet_home: Option<PathBuf>,
    /// The one of the layout's PKI directories that the usual one leads to.
    pub pki_home: Option<PathBuf>,
    /// The names in each directory that matters and exists.
    pub directories: BTreeMap<PathBuf, Vec<PathBuf>>,
}

#[derive(Clone, Debug)]
pub struct ApiServers {
    /// The address that this host's advertises, and that the host still has.
    pub own: IpAddr,
    /// The others that are ready, and the way to one of them.
    pub ready: BTreeSet<IpAddr>,
    pub access: ApiAccess,
}

impl ResetFacts {
    pub fn has_api_server_pod(&self) -> bool {
        !self.pods(Tier::ApiServer).is_empty()
    }

    /// Empty if the runtime did not answer.
    fn listed(&self) -> impl Iterator<Item = &Sandbox> {
        self.sandboxes.known().into_iter().flatten()
    }

    fn pods(&self, tier: Tier) -> Vec<Sandbox> {
        self.listed().filter(|pod| pod.is_kubelets() && pod.tier() == tier).cloned().collect()
    }

    fn kubelet_may_run(&self) -> bool {
        self.kubelet.known().map_or(!self.kubelet.is_absent(), |unit| unit.active)
    }

    /// Whether a kubelet has run here, and so may have left pods with the runtime.
    pub fn has_had_pods(&self) -> bool {
        self.kubelet_roots.iter().flat_map(|root| self.entries(root)).any(|name| name == "pods")
    }

    fn entries(&self, dir: impl AsRef<Path>) -> &[PathBuf] {
        self.directories.get(dir.as_ref()).map_or(&[], Vec::as_slice)
    }
}

pub fn plan(reset: &Reset, facts: &ResetFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::skipping(&reset.config.skip_phases);
    extend(&mut plan, &After::START, reset, facts, &|_, after| after.clone())?;
    Ok(plan)
}

/// Adds a reset to a plan. `before_wipe` adds what needs the kubelet gone and the credentials kept.
pub(super) fn extend(
    plan: &mut Plan,
    after: &After,
    reset: &Reset,
    facts: &ResetFacts,
    before_wipe: &dyn Fn(&mut Plan, &After) -> After,
) -> Result<(), Refusal> {
    check_kubelet(reset, facts)?;
    let departure = departure::decide(reset, facts)?;
    let evidence = Evidence::gather(facts, departure.fate());
    let journal = evidence.journal(facts);
    let steps = Steps { reset, facts, departure: &departure, journal, evidence };

    let locked = plan.then_replan(after, departure.lock(facts));
    let saved = plan.then(&locked, steps.save_evidence());
    let saved = plan.then(
        &saved,
        facts
            .has_timer
            .then(|| Task::new(CLEAN, TimerStep::Remove).because("it maintains this node")),
    );
    // With no peer to hand it to, the address must last as long as the pods that may use it.
    let has_peers = matches!(departure, Departure::Leave { .. }) && facts.sole_duty.is_none();
    let vip_released = plan.then(&saved, steps.remove_agent().filter(|_| has_peers));
    let handed_over = plan.then(&vip_released, departure.hand_over(facts));
    let quiet = steps.stop_kubelet(plan, &handed_over);
    let released = steps.release_volumes(plan, &quiet);
    let unplugged = plan.then(&released, steps.remove_networked_pods());
    let emptied = plan.then(&unplugged, steps.remove_pods(Tier::HostNetwork));
    let closed = plan.then(&emptied, steps.remove_pods(Tier::ApiServer));
    let unbound = plan.then(&closed, steps.remove_agent().filter(|_| !has_peers));
    let left = departure.leave(plan, &unbound);
    let unlisted = plan.then(&left, steps.remove_endpoint());
    let stopped = plan.then(&unlisted, steps.remove_pods(Tier::Etcd));
    let podless = steps.abandon_stuck_pods(plan, &stopped);
    let cleaned = steps.clean_network(plan, &podless);
    // Nothing waits for it: a cgroup that will not go must not keep the keys on the disk.
    steps.delete_cgroups(plan, &podless);
    let cleaned = plan.then(&cleaned, steps.delete_accounts());
    let signed_off = before_wipe(plan, &cleaned);
    steps.clean_files(plan, &podless, &signed_off);
    let balancer = Task::new(CLEAN, BalancerStep::Remove).because("it serves this node's kubelet");
    plan.then(&signed_off, facts.has_balancer.then_some(balancer));

    steps.close(plan);
    steps.report(plan);
    Ok(())
}

/// k3s and its like leave the same files and rules as the cluster does, and are not ours to stop.
fn check_kubelet(reset: &Reset, facts: &ResetFacts) -> Result<(), Problem> {
    let check = format!("Port-{KUBELET_PORT}");
    if facts.kubelet_may_run()
        || !facts.ports.contains(&KUBELET_PORT)
        || is_ignored(&reset.config.ignore_preflight_errors, &check)
    {
        return Ok(());
    }
    Err(problem!(PortInUse, "the kubelet's port is in use, but not by kubelet.service [{check}]")
        .detail("another kubelet, such as k3s's, would lose its pods' files and network while it runs")
        .next(format!("stop what `ss -ltnp sport {KUBELET_PORT}` shows; if that is not a kubelet: kubetide reset --ignore-preflight-errors={check}")))
}

struct Steps<'a> {
    reset: &'a Reset,
    facts: &'a ResetFacts,
    departure: &'a Departure,
    journal: Journal,
    evidence: Evidence,
}

impl Steps<'_> {
    fn save_evidence(&self) -> Option<Task> {
        (self.reset.keeps_journal() && self.facts.stored.journal.as_ref() != Some(&self.journal))
            .then(|| Task::new(RECORD, StateStep::WriteJournal(Box::new(self.journal.clone()))))
    }

    fn remove_agent(&self) -> Option<Task> {
        self.facts.has_agent.then(|| {
            Task::new(CLEAN, AgentStep::Remove).because("it serves this host's API server")
        })
    }

    fn delete_accounts(&self) -> Option<Task> {
        let has = &self.facts.accounts;
        let users =
            Vec::from_iter(rootless::users().into_iter().filter(|it| has.users.contains_key(*it)));
        let groups = Vec::from_iter(rootless::groups().filter(|it| has.groups.contains_key(*it)));
        (!users.is_empty() || !groups.is_empty()).then(|| {
            Task::new(CLEAN, AccountStep::Delete { users, groups })
                .because("RootlessControlPlane makes these names")
        })
    }

    /// The list of pods is final only once the kubelet has stopped, and the runtime has answered and
    /// finished what the kubelet last asked of it.
    fn stop_kubelet(&self, plan: &mut Plan, after: &After) -> After {
        let (facts, socket) = (self.facts, self.facts.layout.socket());
        let more = "the files, interfaces and rules that it and its pods make until then go too";
        let stop = Task::new(CLEAN, KubeletStep::Stop).because(more);
        let stopped = plan.then_replan(after, facts.kubelet_may_run().then_some(stop));

        let wait = Task::new(CLEAN, PodStep::AwaitRuntime { socket: socket.clone() });
        let is_silent = facts.sandboxes.why_unknown().is_some();
        let answered = plan.then_replan(&stopped, is_silent.then_some(wait));

        let mut sandboxes = facts.begun_sandboxes.clone();
        sandboxes.retain(|id| facts.listed().all(|pod| pod.id != *id));
        let is_starting = !sandboxes.is_empty() && facts.has_had_pods();
        let dir = facts.runtime.known().and_then(|runtime| runtime.sandbox_dir.clone());
        let wait = Task::new(CLEAN, PodStep::AwaitUnlisted { socket, sandboxes, dir });
        plan.then_replan(&answered, is_starting.then_some(wait))
    }

    fn remove_networked_pods(&self) -> Option<Task> {
        let asked = self.journal.done.contains(&Once::PodNetworkAsked);
        let task = self.remove_pods(Tier::OwnNetwork).filter(|_| !asked)?;
        Some(task.once(Once::PodNetworkAsked))
    }

    fn remove_pods(&self, tier: Tier) -> Option<Task> {
        let pods = Some(self.facts.pods(tier)).filter(|pods| !pods.is_empty())?;
        let socket = self.facts.layout.socket();
        let grace_cap = match tier {
            Tier::ApiServer => self.reset.grace_period.min(API_SERVER_GRACE),
            _ => self.reset.grace_period,
        };
        // A hung plugin can keep containerd from describing itself.
        let is_containerd = match self.facts.runtime.known() {
            Some(runtime) => runtime.name == "containerd",
            None => socket.path().ends_with("containerd.sock"),
        };
        let has_plugin = tier == Tier::OwnNetwork;
        let retry =
            if has_plugin && !is_containerd { Retry::ProvesNothing } else { Retry::Releases };
        let step = PodStep::Remove { socket, tier, pods, grace_cap, retry };
        Some(Task::new(CLEAN, step).because("started by the kubelet"))
    }

    /// An API server that hangs, has crashed or is too slow for its grace period has not done this
    /// itself, and the next host's network plugin would be sent to it.
    fn remove_endpoint(&self) -> Option<Task> {
        let facts = self.facts;
        let servers = facts.api_servers.as_ref()?;
        let phase = match self.departure {
            Departure::Leave { .. } => LEAVE,
            _ => facts.has_api_server_pod().then_some(CLEAN)?,
        };
        let stacked = facts.layout.stacked_etcd().filter(|_| facts.etcd.has_quorum());
        let removal = EndpointRemoval {
            addresses: [servers.own].into(),
            ready: servers.ready.clone(),
            etcd: stacked.map(|stacked| facts.etcd.access(stacked)),
        };
        Some(Task::new(phase, removal.step(&servers.access)?))
    }

    /// This comes after leaving etcd because it starts by deleting the kubelet's configuration:
    /// a reboot must start no pod on the stand-in network, but until then it must bring etcd back.
    fn abandon_stuck_pods(&self, plan: &mut Plan, after: &After) -> After {
        let is_pod_step = |task: &Task| matches!(task.step, Step::Pods(_) | Step::Etcd(..));
        if plan.tasks().iter().any(is_pod_step) {
            // Teardown changes the network, and shows which pods are stuck.
            plan.replan();
        }
        let pods = evidence::stuck_pods(self.facts);
        // A hung plugin can keep containerd from describing itself, so the saved directories serve.
        let Evidence { runtime_cni_dir, cni_plugin_dirs, .. } = &self.evidence;
        if pods.is_empty() {
            return after.clone();
        }
        let disarm = Task::new(CLEAN, FileStep::Discard { path: paths::KUBELET_CONFIG.into() })
            .because("a reboot must start no pod on the stand-in network");
        let mut settings = self.facts.kubelet_home.iter().flat_map(|dir| self.facts.entries(dir));
        let is_armed = settings.any(|name| Path::new(paths::KUBELET_CONFIG).ends_with(name));
        let disarmed = plan.then(after, is_armed.then_some(disarm));
        let step = PodStep::AbandonNetwork {
            socket: self.facts.layout.socket(),
            pods,
            config_dir: runtime_cni_dir.clone().unwrap_or(DEFAULT_CNI_CONFIG_DIR.into()),
            plugin_dirs: cni_plugin_dirs.clone(),
        };
        let abandon = Task::new(CLEAN, step).because("their plugin did not release them");
        plan.then_replan(&disarmed, [abandon])
    }

    fn clean_network(&self, plan: &mut Plan, after: &After) -> After {
        let baseline = self.facts.stored.record.as_ref().map(|record| &record.before.network);
        let mut evidence = self.evidence.network.clone();
        if self.facts.sandboxes.why_unknown().is_some() {
            // Only a forecast, and not journaled: none of this runs before the runtime has answered.
            evidence.merge(network::Evidence::gather(&self.facts.network, &Sandboxes::default()));
        }
        let verdicts = network::judge(&self.facts.network, &evidence, baseline);
        let aside = state::set_aside_dir("cni", self.journal.started);
        let mut done = after.clone();
        for removal in verdicts.removals {
            for directory in removal.directories() {
                let paths = vec![directory.clone()];
                done = plan.then(&done, self.unmount(&directory, paths));
            }
            let evidence = removal.evidence.clone();
            let step = Step::Network { removal, aside: aside.clone() };
            done = plan.then(&done, [Task::new(CLEAN, step).because(evidence)]);
        }
        plan.kept.extend(verdicts.kept);
        plan.needs_reboot = verdicts.needs_reboot;
        plan.warnings.extend(verdicts.unchecked);
        plan.unchecked.extend(verdicts.unknown.into_iter().map(|it| Problem::new(Code::Io, it)));
        done
    }

    /// Stopping a slice kills what is in it, so one that holds someone else's process stays.
    fn delete_cgroups(&self, plan: &mut Plan, after: &After) {
        if let Some(why) = self.facts.cgroups.why_unknown().filter(|_| !plan.skips(CLEAN)) {
            let problem = problem!(Io, "cannot read the pods' cgroups: {why}");
            plan.unchecked.push(problem.next("fix the cause, then run again: kubetide reset"));
        }
        let Some(found) = self.facts.cgroups.known() else { return };
        let tops = cgroups::tops(self.facts.layout.cgroup_root.as_deref());
        let mut kill = Vec::new();
        let paths = if plan.tasks().iter().any(|task| matches!(task.step, Step::Pods(_))) {
            // Only a forecast: who owns the processes is known only once the pods are gone.
            found.present(&tops)
        } else {
            let mut rest = found.clone();
            kill = rest.take_processes_of(&self.removed_pods());
            let verdict = rest.judge(&tops);
            plan.kept.extend(verdict.in_use.iter().map(|(path, ids)| {
                // The next reset will not know this kubelet's cgroupRoot.
                let is_found_again = cgroups::tops(None).iter().any(|top| path.starts_with(top));
                let next =
                    if is_found_again { "run again: kubetide reset" } else { "reboot to remove it" };
                let why = format!(
                    "it still holds a process (PID {}) of no pod that reset has removed; once that has ended, {next}",
                    some_of(ids)
                );
                Kept::new(format!("the cgroup /{}, and those above it", path.display()), why)
            }));
            verdict.empty
        };
        if paths.is_empty() {
            return;
        }
        let step = KubeletStep::DeleteCgroups { slices: found.slices_in(&paths), paths, kill };
        let why = "the kubelet made them; one that holds someone else's process stays";
        plan.then(after, [Task::new(CLEAN, step).because(why)]);
    }

    /// The UIDs of the kubelet's pods that the runtime has stopped listing. One may still have a
    /// process: a containerd that restarts can take a slow shim for a leaked one, and forget its task.
    fn removed_pods(&self) -> BTreeSet<&String> {
        let Some(listed) = self.facts.sandboxes.known() else { return BTreeSet::new() };
        let is_gone = |uid: &&String| !listed.iter().any(|pod| pod.uid() == Some(uid));
        self.evidence.pod_uids.iter().filter(is_gone).collect()
    }

    /// With nothing else to do, the journal is not worth writing, and the last step is to drop it.
    /// A kubelet that has left no trace is one that waits for a join, in its usual restart loop.
    fn close(&self, plan: &mut Plan) {
        let is_idle =
            |task: &Task| matches!(task.step, Step::State(_) | Step::Kubelet(KubeletStep::Stop));
        if !plan.tasks().iter().all(is_idle) {
            return;
        }
        plan.clear();
        let is_state = |name: &PathBuf| name.extension().is_some_and(|ending| ending == "json");
        if plan.unchecked.is_empty() && self.facts.entries(state::STATE_DIR).iter().any(is_state) {
            plan.then(&After::START, [Task::new(CLEAN, StateStep::Forget)]);
        }
    }

    fn report(&self, plan: &mut Plan) {
        let foreign = self.facts.listed().filter(|pod| !pod.is_kubelets());
        plan.kept.extend(
            foreign.map(|pod| Kept::new(format!("sandbox {pod}"), "the kubelet did not start it")),
        );
        plan.warnings.extend(self.departure.warning(self.facts));
        let abandoned = &self.evidence.abandoned_pods;
        if !abandoned.is_empty() {
            plan.warnings.push(format!(
                "the network plugin did not release {} ({}). If the cluster lives on, its pod \
                 network may still hold their addresses or endpoints",
                count(abandoned.len(), "pod"),
                some_of(abandoned)
            ));
        }
    }
}
