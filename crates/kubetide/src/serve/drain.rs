//! Taking Nodes out of service for an upgrade or a reboot, and returning them to it.

use std::cell::OnceCell;

use kubetide_core::engine::Failure;
use kubetide_core::facts::{Budget, Node};
use kubetide_core::kube::CORDONED_ANNOTATION;
use kubetide_core::kube::{ApiAccess, KubernetesVersion, NodeName, UPGRADING_ANNOTATION};
use kubetide_core::node::drain::{self, DrainFacts};
use kubetide_core::node::vip;
use kubetide_core::step::{NodeStep, Overrides, Step};
use kubetide_core::{Code, Fact, Problem, problem};
use kubetide_drivers::api::Api;

use crate::engine::{Mode, Operation};
use crate::execute::Executor;
use crate::observe::{self, agent, nodes, this_node, with_retries};
use crate::output::Progress;

pub async fn run(
    access: &ApiAccess,
    names: &[NodeName],
    to: Option<&KubernetesVersion>,
    overrides: &Overrides,
    progress: &Progress,
) -> Result<(), Failure> {
    // Those that no earlier run had taken out of service, and that a failure returns to it.
    let untouched = OnceCell::<Vec<NodeName>>::new();
    let observe = async |executor: &Executor<'_>| {
        let (api, mut nodes) = (Api::connect(access).await?, Vec::new());
        for name in names {
            let pods = with_retries(async || nodes::traces(&api, name).await).await?.pods;
            nodes.push((node(access, name).await?, pods));
        }
        let unmarked = nodes.iter().filter(|(it, _)| {
            !it.annotations.contains_key(if to.is_some() {
                UPGRADING_ANNOTATION
            } else {
                CORDONED_ANNOTATION
            })
        });
        untouched.get_or_init(|| unmarked.map(|(node, _)| node.name.clone()).collect());
        Ok(DrainFacts {
            api: access.clone(),
            nodes,
            budgets: with_retries(async || api.list_as(Budget::ALL, Budget::from_object).await)
                .await?,
            has_evicted: executor
                .has_done(|it| matches!(it, Step::Node(.., NodeStep::Drain { .. }))),
        })
    };
    let rollback = |facts: &DrainFacts| {
        let is_ours = |node: &&Node| untouched.get().is_some_and(|all| all.contains(&node.name));
        drain::return_to_service(access, facts.nodes.iter().map(|(node, _)| node).filter(is_ours))
    };
    let operation = Operation { rollback: Some(&rollback), ..Operation::new(Mode::Go, progress) };
    operation.run(observe, |facts| drain::plan(to, overrides, facts)).await.map(drop)
}

pub async fn has_successor(access: &ApiAccess, name: &NodeName) -> Result<bool, Problem> {
    let api = Api::connect(access).await?;
    let Some(lease) = with_retries(async || agent::lease(&api).await).await? else {
        return Ok(false);
    };
    Ok(vip::has_successor(&lease, name, &this_node::ready_apis(access, &lease).await))
}

pub async fn node(access: &ApiAccess, name: &NodeName) -> Result<Node, Problem> {
    match observe::node(access, name).await {
        Fact::Known(node) => Ok(node),
        Fact::Unknown(reason) => Err(Problem::new(Code::ApiDown, reason)),
        Fact::Absent => Err(problem!(NotFound, "the Node {name} is gone")),
    }
}
