//! A plan: steps, what each needs first, and the kubeadm phase that it belongs to.

use std::collections::BTreeSet;

use crate::state::Once;
use crate::step::Step;
use crate::{Kept, Problem};

/// A task's place in its plan. A task only ever needs tasks before it.
pub type TaskId = usize;

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub step: Step,
    pub phase: &'static str,
    pub needs: BTreeSet<TaskId>,
    /// Why this may be destroyed.
    pub evidence: Option<String>,
    /// What the journal records once the step has succeeded.
    pub once: Option<Once>,
}

impl Task {
    pub fn new(phase: &'static str, step: impl Into<Step>) -> Self {
        Self { step: step.into(), phase, needs: BTreeSet::new(), evidence: None, once: None }
    }

    #[must_use]
    pub fn because(mut self, evidence: impl Into<String>) -> Self {
        self.evidence = Some(evidence.into());
        self
    }

    #[must_use]
    pub fn once(mut self, mark: Once) -> Self {
        self.once = Some(mark);
        self
    }
}

/// A point in a plan that later tasks can come after.
#[derive(Clone, Debug, Default)]
pub struct After(BTreeSet<TaskId>);

impl After {
    pub const START: Self = Self(BTreeSet::new());

    #[must_use]
    pub fn and(&self, other: &Self) -> Self {
        Self(&self.0 | &other.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    tasks: Vec<Task>,
    /// Tasks from here on are a forecast: they are shown, but planned again before they run.
    horizon: Option<TaskId>,
    skipped: Vec<String>,
    pub warnings: Vec<String>,
    /// Commands that the operator should run next.
    pub advice: Vec<String>,
    pub kept: Vec<Kept>,
    /// What only a reboot clears.
    pub needs_reboot: Vec<String>,
    /// What could not be checked. While there is any, even an empty plan is not success.
    pub unchecked: Vec<Problem>,
}

impl Plan {
    /// A plan that drops the tasks of these phases and their sub-phases, as if they were done.
    pub fn skipping(phases: &[String]) -> Self {
        Self { skipped: phases.to_vec(), ..Self::default() }
    }

    pub fn skips(&self, phase: &str) -> bool {
        self.skipped.iter().any(|skipped| is_within(phase, skipped))
    }

    /// Adds tasks that may run together. The point returned comes after `after` even if there are
    /// none, so an order holds however much of it is already done.
    pub fn then(&mut self, after: &After, tasks: impl IntoIterator<Item = Task>) -> After {
        let first = self.tasks.len();
        for task in tasks {
            if !self.skips(task.phase) {
                self.tasks.push(Task { needs: after.0.clone(), ..task });
            }
        }
        let added: BTreeSet<_> = (first..self.tasks.len()).collect();
        if added.is_empty() { after.clone() } else { After(added) }
    }

    /// Like [`Self::then`], for tasks that change the facts on which the rest depend. If there are
    /// any, the round ends with them.
    pub fn then_replan(&mut self, after: &After, tasks: impl IntoIterator<Item = Task>) -> After {
        let tasks = Vec::from_iter(tasks);
        if tasks.is_empty() {
            return after.clone();
        }
        let done = self.then(after, tasks);
        self.replan();
        done
    }

    /// Adds steps that run one after the other.
    pub fn in_sequence(
        &mut self,
        after: &After,
        phase: &'static str,
        steps: impl IntoIterator<Item = Step>,
    ) -> After {
        steps
            .into_iter()
            .fold(after.clone(), |done, step| self.then(&done, [Task::new(phase, step)]))
    }

    /// The point after every task so far.
    pub fn end(&self) -> After {
        After((0..self.tasks.len()).collect())
    }

    /// Says that the tasks so far change the facts on which the rest depend.
    pub fn replan(&mut self) {
        if self.horizon.is_none() && !self.tasks.is_empty() {
            self.horizon = Some(self.tasks.len());
        }
    }

    /// Adds the plan of an operation that runs after this one.
    pub fn append(&mut self, other: Self) {
        self.replan();
        for task in other.tasks {
            self.then(&self.end(), [task]);
        }
        self.kept.extend(other.kept);
    }

    /// Drops every task, and keeps what the plan has to report.
    pub fn clear(&mut self) {
        self.tasks.clear();
        self.horizon = None;
    }

    /// Everything that is expected to happen.
    pub fn tasks(&self) -> &[Task] {
        &self.tasks
    }

    /// What runs before the next observation.
    pub fn round(&self) -> &[Task] {
        &self.tasks[..self.horizon.unwrap_or(self.tasks.len())]
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// What the plan destroys, in the terms that the user consents to.
    pub fn destroys(&self) -> BTreeSet<String> {
        self.tasks.iter().filter_map(|task| task.step.destroys()).collect()
    }
}

/// Whether `phase` is `parent` or one of its sub-phases.
pub fn is_within(phase: &str, parent: &str) -> bool {
    phase.strip_prefix(parent).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::KubeletStep;

    fn task(phase: &'static str) -> Option<Task> {
        Some(Task::new(phase, KubeletStep::Stop))
    }

    #[test]
    fn order_survives_empty_and_skipped_stages() {
        let mut plan = Plan::skipping(&["certs".into()]);
        let first = plan.then(&After::START, task("preflight"));
        let nothing = plan.then(&first, None);
        let skipped = plan.then(&nothing, task("certs/ca"));
        plan.then(&skipped, task("certs-and-more"));
        let needs: Vec<_> = plan.tasks().iter().map(|task| task.needs.clone()).collect();
        assert_eq!(needs, [BTreeSet::new(), BTreeSet::from([0])]);
    }

    #[test]
    fn a_round_ends_at_the_first_observation_that_follows_a_task() {
        let mut plan = Plan::default();
        for _ in 0..3 {
            plan.replan();
            plan.then(&After::START, task("any"));
        }
        assert_eq!((plan.round().len(), plan.tasks().len()), (1, 3));
    }
}
