//! The rules of the loop: observe, plan, execute, and again until the plan is empty.

use std::collections::BTreeSet;

use crate::Problem;
use crate::plan::{Plan, Task};
use crate::step::{Effect, PODS, RecoveryStep, StateStep, Step};
use crate::words::some_of;

/// Far more than any operation needs; a host that is still changing by then has another master.
const MAX_ROUNDS: usize = 16;

#[derive(Debug, Default)]
pub struct Rounds {
    /// What the first plan destroys, which is what the user saw.
    consent: Option<BTreeSet<String>>,
    executed: Vec<Vec<Task>>,
}

impl Rounds {
    pub fn is_first(&self) -> bool {
        self.consent.is_none()
    }

    /// Decides whether this plan may run, given that every earlier one succeeded.
    pub fn admit(&mut self, plan: &Plan) -> Result<(), Problem> {
        const AGAIN: &str = "run the command again";
        let destroys = plan.destroys();
        let consent = self.consent.get_or_insert_with(|| destroys.clone());
        if consent.contains(PODS) {
            let leavings = plan.tasks().iter().filter(|task| task.step.clears_up_after_pods());
            consent.extend(leavings.filter_map(|task| task.step.destroys()));
        }
        if !destroys.is_subset(consent) {
            let unseen = some_of(destroys.difference(consent));
            return Err(Problem::new(format!(
                "there is now more to remove than the plan showed: {unseen}"
            ))
            .next(AGAIN));
        }
        // A lock that was given back for a long wait has to be taken again.
        let is_lock = |task: &Task| task.step.summary().effect == Effect::Coordinates;
        if self.executed.len() == MAX_ROUNDS
            || self.executed.iter().any(|round| round == plan.round() && !round.iter().all(is_lock))
        {
            return Err(Problem::new(
                "these steps succeeded, yet a new look finds them still to do",
            )
            .details(plan.round().iter().map(|task| task.step.summary().text))
            .next(format!("see what undoes them, then {AGAIN}")));
        }
        self.executed.push(plan.round().to_vec());
        Ok(())
    }
}

/// Whether the plan only closes the journal. The look that led to it was the final check.
pub fn is_closing(plan: &Plan) -> bool {
    let [Task { step, .. }] = plan.tasks() else { return false };
    matches!(
        step,
        Step::State(StateStep::Finish | StateStep::Forget) | Step::Recovery(RecoveryStep::Finish)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::{Action, Removal};
    use crate::plan::After;
    use crate::step::{FileStep, KUBELET_FILES, KubeletStep};

    fn plan(steps: impl IntoIterator<Item = Step>) -> Plan {
        let mut plan = Plan::default();
        plan.then(&After::START, steps.into_iter().map(|step| Task::new("any", step)));
        plan
    }

    fn delete(what: &'static str, name: &str) -> Step {
        FileStep::Delete { what, dir: "/d".into(), entries: vec![name.into()] }.into()
    }

    #[test]
    fn a_later_round_may_destroy_only_what_the_first_showed() {
        let mut rounds = Rounds::default();
        rounds.admit(&plan([delete("logs", "a")])).unwrap();
        rounds.admit(&plan([delete("logs", "b"), KubeletStep::Restart.into()])).unwrap();
        let refusal = rounds.admit(&plan([delete("keys", "c")])).unwrap_err();
        assert!(refusal.summary.ends_with("than the plan showed: keys"), "{refusal}");
    }

    #[test]
    fn consent_to_end_the_pods_covers_what_they_make_meanwhile() {
        let action = Action::DestroyIpsets(vec!["KUBE-LOOP-BACK".into()]);
        let removal = Removal { owner: "kube-proxy".into(), evidence: String::new(), action };
        let rules = Step::Network { removal, aside: "/aside".into() };
        let later = plan([rules, delete(KUBELET_FILES, "pods")]);

        let mut with_pods = Rounds::default();
        with_pods.admit(&plan([KubeletStep::Stop.into()])).unwrap();
        with_pods.admit(&later).unwrap();
        assert!(with_pods.admit(&plan([delete("keys", "c")])).is_err());

        let mut without = Rounds::default();
        without.admit(&plan([delete("logs", "a")])).unwrap();
        assert!(without.admit(&later).is_err());
    }

    #[test]
    fn a_round_that_achieved_nothing_is_not_repeated() {
        let mut rounds = Rounds::default();
        rounds.admit(&plan([delete("logs", "a")])).unwrap();
        let refusal = rounds.admit(&plan([delete("logs", "a")])).unwrap_err();
        assert_eq!(refusal.details, ["delete logs in /d: a"]);
    }
}
