//! `kubetide remove`.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::config::ResetConfig;
use kubetide_core::engine::Failure;
use kubetide_core::kube::paths;
use kubetide_core::plan::Plan;
use kubetide_core::planner::remove::{self, Remove, RemoveFacts};
use kubetide_core::planner::reset::{Reset, ResetFacts};
use kubetide_core::state::reset::Evidence;
use kubetide_core::step::{NodeStep, Overrides, Step};
use kubetide_core::{Problem, Refusal};
use kubetide_drivers::host_lock::HostLock;
use kubetide_drivers::{machine, network};
use serde_json::json;

use super::input::{self, RunArgs, parse_duration};
use super::reset::{GRACE_PERIOD, parse_grace_period};
use crate::engine::{Mode, Operation, Outcome};
use crate::execute::Executor;
use crate::observe::remove::RemovalObserver;
use crate::observe::{self, admin, this_host};
use crate::output::{Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// A node's name, its exact address, or its etcd member ID
    node: String,
    /// Do not ask for confirmation; safety checks still apply
    #[arg(short, long)]
    yes: bool,
    /// How long the drain may take
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    timeout: Duration,
    /// Evict pods that no controller manages
    #[arg(long)]
    delete_unmanaged_pods: bool,
    /// Delete pods even if a PodDisruptionBudget forbids it
    #[arg(long)]
    ignore_disruption_budgets: bool,
    /// The host is off, so its StatefulSet pods and volumes may start elsewhere
    #[arg(long)]
    powered_off: bool,
    /// Remove only the etcd member
    #[arg(long)]
    keep_node: bool,
    /// On the departing host: the longest that a pod which is not evicted may take to stop
    #[arg(long, value_name = "DURATION", default_value = GRACE_PERIOD, value_parser = parse_grace_period)]
    grace_period: Duration,
    /// An admin kubeconfig [default: $KUBECONFIG, ~/.kube/config, /etc/kubernetes/admin.conf]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let mode = args.run.mode(args.yes);
    let (config, grace_period) = (ResetConfig::default(), args.grace_period);
    let reset = Reset { config, grace_period, destroy_cluster: false, abandon_etcd: false };
    let kubeconfig = match admin::kubeconfig(args.kubeconfig.as_deref()) {
        Ok(path) => path,
        // The credentials go last, so only the end of this host's reset can be left to do.
        Err(_) if is_being_reset() && is_named(&args.node).await => {
            let kubeconfig = paths::ADMIN_CONF.into();
            return super::reset::perform(reset, kubeconfig, mode, args.run.output, progress).await;
        }
        Err(problem) => return Err(Failure::usage(problem)),
    };
    let Args { timeout, delete_unmanaged_pods, ignore_disruption_budgets, powered_off, .. } = args;
    let overrides =
        Overrides { timeout, delete_unmanaged_pods, ignore_disruption_budgets, powered_off };
    let removal = Removal {
        remove: Remove { overrides, keep_node: args.keep_node },
        observer: RemovalObserver::new(args.node.clone(), kubeconfig.clone()),
        here: OnceCell::new(),
        kubeconfig,
        reset,
        mode,
    };
    let operation = Operation { rollback: Some(&rollback), ..Operation::new(mode, progress) };
    let observe = async |executor: &Executor<'_>| removal.observe(executor).await;
    let outcome = operation.run(observe, |facts| removal.plan(facts)).await?;
    let text = format!("{}{}", report::account(&outcome), conclusion(&args, &outcome));
    let target = &outcome.facts.0.target;
    let fields = json!({"node": target.node, "member": target.member});
    report::print(&outcome, args.run.output, progress, &text, fields)
}

fn is_being_reset() -> bool {
    observe::stored(Path::new(paths::DEFAULT_CA_CERT))
        .is_ok_and(|(stored, _)| Evidence::saved(&stored).is_some())
}

async fn is_named(word: &str) -> bool {
    matches!(this_host::identity().await, Ok(Some((name, _))) if name.as_str() == word)
}

fn conclusion(args: &Args, outcome: &Outcome<Facts>) -> String {
    let (facts, host) = &outcome.facts;
    let name = facts.label();
    match (outcome.log.changed, host) {
        (false, _) if args.keep_node => {
            format!("etcd has no member {}. Nothing was changed.", args.node)
        }
        (false, _) => {
            format!("The cluster has no node or etcd member {}. Nothing was changed.", args.node)
        }
        (true, Some(_)) => {
            format!("{name} has left the cluster, and this host is reset and checked.")
        }
        (true, None) if args.keep_node => format!("{name} has left etcd."),
        (true, None) => format!(
            "{name} has left the cluster. Its host keeps its credentials, and may register again,\nuntil you run there: kubetide reset"
        ),
    }
}

/// The cluster's, and on the departing host also that host's.
type Facts = (RemoveFacts, Option<ResetFacts>);

fn rollback((facts, host): &Facts) -> Plan {
    match host {
        Some(host) => remove::rollback_here(facts, host),
        None => remove::rollback(facts),
    }
}

struct Removal {
    remove: Remove,
    reset: Reset,
    kubeconfig: PathBuf,
    observer: RemovalObserver,
    mode: Mode,
    /// Set at the first observation. On the departing host, it holds that host's lock.
    here: OnceCell<Option<Option<HostLock>>>,
}

impl Removal {
    async fn observe(&self, executor: &Executor<'_>) -> Result<Facts, Failure> {
        let mut facts = if self.is_here() && !self.kubeconfig.exists() {
            // The reset has deleted it, and does so only once the cluster's half is done.
            self.observer.nothing_left()
        } else {
            self.observer.observe(executor.lease(), executor.progress).await?
        };
        facts.drained =
            executor.has_done(|step| matches!(step, Step::Node(.., NodeStep::Drain { .. })));
        if self.here.get().is_none() {
            let claim = || input::claim_host("remove", self.mode, &[]);
            let lock = self.is_this_host(&facts).await?.then(claim).transpose()?;
            self.here.get_or_init(|| lock);
        }
        if !self.is_here() {
            return Ok((facts, None));
        }
        let host = observe::reset::observe(&self.reset, &self.kubeconfig, executor.lease()).await?;
        Ok((facts, Some(host)))
    }

    fn plan(&self, (facts, host): &Facts) -> Result<Plan, Refusal> {
        match host {
            Some(host) => remove::plan_here(&self.remove, facts, &self.reset, host),
            None => remove::plan(&self.remove, facts),
        }
    }

    fn is_here(&self) -> bool {
        self.here.get().is_some_and(Option::is_some)
    }

    /// It must be of the same cluster, and its kubelet must have the node's name and, where the
    /// cluster still knows one, its address: two hosts may share a name, and networks an address.
    async fn is_this_host(&self, facts: &RemoveFacts) -> Result<bool, Problem> {
        if self.remove.keep_node || !machine::is_root() {
            return Ok(false);
        }
        let Some((name, ca_file)) = this_host::identity().await? else { return Ok(false) };
        let (addresses, own) = (facts.addresses(), network::addresses().await?);
        Ok(facts.target.node == Some(name)
            && (admin::trusts(&self.kubeconfig, &ca_file) || is_being_reset() && !ca_file.exists())
            && (addresses.is_empty() || own.iter().any(|address| addresses.contains(address))))
    }
}
