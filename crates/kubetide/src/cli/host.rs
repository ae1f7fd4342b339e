//! `kubetide host`: what `apply` runs on each host. It is internal, and may change.

use kubetide_core::engine::Failure;
use kubetide_core::fleet::rotation::RotationOrder;
use kubetide_core::node::NodeFacts;
use kubetide_core::plan::After;
use kubetide_core::plan::Plan;
use kubetide_core::planner::apply::install_kubelet;
use kubetide_core::planner::apply::reconfigure::{self};
use kubetide_core::planner::{reboot, rotate};
use kubetide_core::state::{ROTATION, SET_ASIDE_DIR};
use kubetide_core::step::RebootStep;
use kubetide_core::step::{Change, KubeletInstall, KubeletStep, Step};
use kubetide_core::{Code, Fact};
use kubetide_drivers::host_lock::HostLock;
use kubetide_drivers::{network, state};
use serde::de::DeserializeOwned;

use super::input;
use crate::engine;
use crate::engine::{Mode, Operation};
use crate::execute::Executor;
use crate::fleet::protocol::Delivery;
use crate::fleet::protocol_error;
use crate::output::Progress;
use crate::supply::Supply;
use crate::{observe, serve, supply};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer a workstation's requests
    Serve,
    /// Apply the changed configuration from standard input
    Reconfigure {
        /// Only check it
        #[arg(long)]
        dry_run: bool,
    },
    /// Prepare this host with what has been sent
    Prepare,
    /// Run the script from standard input, and start the kubelet that it installs
    InstallKubelet,
    /// Carry out the stage of a rotation from standard input
    Rotate,
    /// Delete the record of a rotation, and the keys in it
    EndRotation,
    /// Run the script from standard input
    RunScript,
    /// Reboot, if etcd can spare this host's member
    Reboot,
    /// Delete kube-proxy's rules and interfaces
    ClearProxyRules,
    /// Answer one request for the metrics
    Metrics,
}

pub async fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    match command {
        Command::Serve => serve::run().await,
        Command::Reconfigure { dry_run } => {
            reconfigure(if dry_run { Mode::DryRun } else { Mode::Go }, progress).await
        }
        Command::Prepare => prepare(progress).await,
        Command::Rotate => rotate(progress).await,
        Command::EndRotation => Ok(state::discard(ROTATION)?),
        Command::RunScript => {
            let (script, _lock) = read_request(Mode::Go)?;
            take([RebootStep::RunScript(script).into()], progress).await
        }
        Command::Reboot => reboot(progress).await,
        Command::ClearProxyRules => {
            let removals = kubetide_core::network::of_kube_proxy(&network::observe(&[]).await);
            take(
                removals
                    .into_iter()
                    .map(|removal| Step::Network { removal, aside: SET_ASIDE_DIR.into() }),
                progress,
            )
            .await
        }
        Command::Metrics => super::maintain::metrics::serve(),
        Command::InstallKubelet => install_kubelet(progress).await,
    }
}

async fn reconfigure(mode: Mode, progress: &Progress) -> Result<(), Failure> {
    let (change, _lock) = read_request::<Change>(mode)?;
    let observe = async |executor: &Executor<'_>| {
        Ok(observe::reconfigure::observe(&change, executor.lease()).await?)
    };
    let operation =
        Operation { rollback: Some(&reconfigure::rollback), ..Operation::new(mode, progress) };
    let outcome = operation.run(observe, |facts| reconfigure::plan(&change, facts)).await;
    outcome.map(drop).map_err(with_rollback_result)
}

async fn prepare(progress: &Progress) -> Result<(), Failure> {
    let (Delivery { order, parts }, _lock) = read_request(Mode::Go)?;
    let outcome =
        super::prepare::converge(&order, &Supply::of_parts(parts), Mode::Go, progress).await;
    supply::discard_incoming();
    outcome.map(drop)
}

async fn install_kubelet(progress: &Progress) -> Result<(), Failure> {
    let (order, _lock) = read_request::<KubeletInstall>(Mode::Go)?;
    // Unset once the script has run. The node is absent on a host that has yet to join.
    let observe = async |executor: &Executor<'_>| {
        if executor.has_done(|step| matches!(step, Step::Kubelet(KubeletStep::Install(_)))) {
            return Ok(None);
        }
        Ok(Some(match order.restarts {
            true => Fact::Known(observe::this_node::observe(None, executor.lease()).await?),
            false => Fact::Absent,
        }))
    };
    let plan = |facts: &Option<Fact<NodeFacts>>| {
        let plan = facts.as_ref().map(|node| install_kubelet::plan(&order, node.known()));
        Ok(plan.transpose()?.unwrap_or_default())
    };
    let outcome = Operation::new(Mode::Go, progress).run(observe, plan).await;
    outcome.map(drop).map_err(|mut failure| {
        if let Some(first) = failure.problems.first_mut().filter(|_| order.restarts) {
            first.details.push("the Node stays cordoned until an apply has finished it".into());
        }
        failure
    })
}

async fn rotate(progress: &Progress) -> Result<(), Failure> {
    let (order, _lock) = read_request::<RotationOrder>(Mode::Go)?;
    let observe = async |executor: &Executor<'_>| {
        Ok(observe::rotation::observe(&order.rotation, executor.lease()).await?)
    };
    Operation::new(Mode::Go, progress)
        .run(observe, |facts| rotate::host::plan(&order, facts))
        .await
        .map(drop)
}

async fn reboot(progress: &Progress) -> Result<(), Failure> {
    let _lock = input::claim_host("reboot", Mode::Go, &[])?;
    let observe = async |executor: &Executor<'_>| match executor
        .has_done(|step| matches!(step, Step::Reboot(_)))
    {
        true => Ok(None),
        false => Ok(Some(observe::this_node::observe(None, executor.lease()).await?)),
    };
    Operation::new(Mode::Go, progress)
        .run(observe, |node| reboot::here(node.as_ref()))
        .await
        .map(drop)
}

async fn take(steps: impl IntoIterator<Item = Step>, progress: &Progress) -> Result<(), Failure> {
    let mut plan = Plan::default();
    plan.in_sequence(&After::START, "apply", steps);
    engine::run_once(plan, Mode::Go, progress).await.map(drop)
}

fn read_request<T: DeserializeOwned>(mode: Mode) -> Result<(T, Option<HostLock>), Failure> {
    let order = serde_json::from_reader(std::io::stdin().lock()).map_err(|_| protocol_error())?;
    Ok((order, input::claim_host("apply", mode, &[])?))
}

fn with_rollback_result(mut failure: Failure) -> Failure {
    let Some(problem) = failure.problems.first_mut().filter(|_| failure.changed) else {
        return failure;
    };
    if observe::unfinished::rollout().is_ok_and(|it| it.is_none_or(|it| !it.is_unverified())) {
        problem.code = Code::RolledBack;
        problem.details.push("the node is rolled back, and healthy".into());
        problem.next = Some("correct the file, then apply again".into());
    } else {
        problem.code = Code::RollbackFailed;
        problem.details.push("the node could not be rolled back".into());
        problem.next = Some("run there: kubetide doctor; the next apply tries again".into());
    }
    failure
}
