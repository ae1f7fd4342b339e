//! Taking Nodes out of service for an upgrade, and putting them back.

use futures::future::join_all;
use kubetide_core::agent::LEAVING_ANNOTATION;
use kubetide_core::facts::Node;
use kubetide_core::fleet::UPGRADING_ANNOTATION;
use kubetide_core::names::NodeName;
use kubetide_core::planner::apply::upgrade::{eviction, is_behind};
use kubetide_core::render::objects::ObjectRef;
use kubetide_core::step::{ApiAccess, CORDONED_ANNOTATION, ClusterStep, NodeStep, Overrides, Step};
use kubetide_core::version::KubernetesVersion;
use kubetide_core::{Fact, Problem};
use serde_json::json;

use super::take;
use crate::failure::{Failure, refusal};
use crate::observe::{self, reports};
use crate::output::Progress;

pub struct Service<'a> {
    pub access: &'a ApiAccess,
    pub progress: &'a Progress,
}

impl Service<'_> {
    /// All are cordoned before the first eviction, so that no pod moves from one to another.
    pub async fn drain(
        &self,
        names: &[NodeName],
        to: &KubernetesVersion,
        overrides: &Overrides,
    ) -> Result<(), Failure> {
        let mut untouched = Vec::new();
        let work = async {
            let mut nodes = Vec::new();
            for name in names {
                let node = self.node(name).await?;
                untouched
                    .extend((!node.annotations.contains_key(UPGRADING_ANNOTATION)).then_some(name));
                let cordon = (!node.unschedulable).then(|| self.on(name, NodeStep::Cordon));
                take([self.mark(name, Some(to))].into_iter().chain(cordon), self.progress).await?;
                nodes.push(node);
            }
            let evictions = nodes.iter().map(|node| self.evict(node, overrides));
            join_all(evictions).await.into_iter().collect::<Result<(), Failure>>()
        };
        let Err(mut failure) = work.await else { return Ok(()) };
        for name in untouched {
            failure.problems.extend(self.put_back(name).await.err());
        }
        Err(failure)
    }

    async fn evict(&self, node: &Node, overrides: &Overrides) -> Result<(), Failure> {
        let (pods, budgets) = reports::workload(self.access, &node.name).await?;
        let step = eviction(node, &pods, &budgets, overrides).map_err(refusal)?;
        Ok(take(step.map(|step| self.on(&node.name, step)), self.progress).await?)
    }

    pub async fn hand_over(&self, name: &NodeName) -> Result<(), Problem> {
        if !reports::has_successor(self.access, name).await? {
            self.progress.warn(&format!("no agent can take the floating address from {name}"));
            return Ok(());
        }
        let steps = [NodeStep::AskAgentAside, NodeStep::AwaitHandOver];
        take(steps.map(|step| self.on(name, step)), self.progress).await
    }

    /// One look. The workstation does the waiting.
    pub async fn check_kubelet(
        &self,
        name: &NodeName,
        to: Option<&KubernetesVersion>,
        must_be_ready: bool,
    ) -> Result<(), Problem> {
        let node = self.node(name).await?;
        if let Some(has) = node.version.filter(|has| to.is_some_and(|to| is_behind(Some(has), to)))
        {
            return Err(Problem::new(format!("its Node reports {has}")));
        }
        if node.is_silent || must_be_ready && !node.ready {
            return Err(Problem::new(node.trouble.unwrap_or("it is not Ready".into())));
        }
        Ok(())
    }

    /// The mark goes last, so that a second run finds the Node if this one is cut short.
    pub async fn put_back(&self, name: &NodeName) -> Result<(), Problem> {
        let node = self.node(name).await?;
        let ours = [
            (LEAVING_ANNOTATION, NodeStep::RecallAgent),
            (CORDONED_ANNOTATION, NodeStep::Uncordon),
        ];
        let ours = ours.into_iter().filter(|(mark, _)| node.annotations.contains_key(*mark));
        let steps = ours.map(|(_, step)| self.on(name, step));
        take(steps.chain([self.mark(name, None)]), self.progress).await
    }

    async fn node(&self, name: &NodeName) -> Result<Node, Problem> {
        match observe::node(self.access, name).await {
            Fact::Known(node) => Ok(node),
            Fact::Unknown(reason) => Err(Problem::new(reason)),
            Fact::Absent => Err(Problem::new(format!("the Node {name} is gone"))),
        }
    }

    fn on(&self, name: &NodeName, step: NodeStep) -> Step {
        self.access.on_node(name, step)
    }

    fn mark(&self, name: &NodeName, to: Option<&KubernetesVersion>) -> Step {
        let node = ObjectRef::node(name);
        let patch = json!({"metadata": {"annotations": {UPGRADING_ANNOTATION: to}}});
        let what = format!("note on {name} how far its upgrade is");
        self.access.step(ClusterStep::Patch { what, patches: vec![(node, patch)] })
    }
}
