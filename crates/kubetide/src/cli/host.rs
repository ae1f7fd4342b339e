//! `kubetide host`: what `apply` runs on each host. It is internal, and may change.

use kubetide_core::engine::Failure;
use kubetide_core::node::NodeFacts;
use kubetide_core::plan::Plan;
use kubetide_core::planner::apply::install_kubelet;
use kubetide_core::planner::apply::reconfigure::{self, ReconfigureFacts};
use kubetide_core::step::{Change, KubeletInstall, KubeletStep, Step};
use kubetide_core::{Code, Fact, Refusal};
use kubetide_drivers::host_lock::HostLock;
use serde::de::DeserializeOwned;

use super::input;
use crate::engine::{self, Mode, Operation};
use crate::execute::Executor;
use crate::fleet::protocol_error;
use crate::output::Progress;
use crate::{observe, serve};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer a workstation's requests
    Serve,
    /// Apply the changed configuration from standard input
    Reconfigure,
    /// Run the script from standard input, and start the kubelet that it installs
    InstallKubelet,
}

pub async fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    match command {
        Command::Serve => serve::run().await,
        Command::Reconfigure => {
            let (change, _lock) = read_request()?;
            let outcome = engine::run(&Reconfiguring(change), Mode::Go, progress).await;
            outcome.map(drop).map_err(with_rollback_result)
        }
        Command::InstallKubelet => {
            let (order, _lock) = read_request()?;
            let installing = InstallingKubelet(order);
            engine::run(&installing, Mode::Go, progress).await.map(drop).map_err(|mut failure| {
                let first = failure.problems.first_mut().filter(|_| installing.0.restarts);
                first.into_iter().for_each(|it| {
                    it.details.push("the Node stays cordoned until an apply has finished it".into())
                });
                failure
            })
        }
    }
}

fn read_request<T: DeserializeOwned>() -> Result<(T, Option<HostLock>), Failure> {
    let order = serde_json::from_reader(std::io::stdin().lock()).map_err(|_| protocol_error())?;
    Ok((order, input::claim_host("apply", Mode::Go, &[])?))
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

struct Reconfiguring(Change);

impl Operation for Reconfiguring {
    type Facts = ReconfigureFacts;
    const ROLLS_BACK: bool = true;

    async fn observe(&self, executor: &Executor<'_>) -> Result<ReconfigureFacts, Failure> {
        Ok(observe::reconfigure::observe(&self.0.wanted, executor.lease()).await?)
    }

    fn plan(&self, facts: &ReconfigureFacts) -> Result<Plan, Refusal> {
        reconfigure::plan(&self.0, facts)
    }

    fn rollback(&self, facts: &ReconfigureFacts) -> Plan {
        reconfigure::rollback(facts)
    }
}

struct InstallingKubelet(KubeletInstall);

impl Operation for InstallingKubelet {
    /// Unset once the script has run. The node is absent on a host that has yet to join.
    type Facts = Option<Fact<NodeFacts>>;

    async fn observe(&self, executor: &Executor<'_>) -> Result<Self::Facts, Failure> {
        if executor.has_done(|step| matches!(step, Step::Kubelet(KubeletStep::Install(_)))) {
            return Ok(None);
        }
        Ok(Some(match self.0.restarts {
            true => Fact::Known(observe::this_node::observe(None, executor.lease()).await?),
            false => Fact::Absent,
        }))
    }

    fn plan(&self, facts: &Self::Facts) -> Result<Plan, Refusal> {
        let plan = facts.as_ref().map(|node| install_kubelet::plan(&self.0, node.known()));
        Ok(plan.transpose()?.unwrap_or_default())
    }
}
