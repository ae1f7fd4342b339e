//! Which plans the loop may run, given those that it has run.

use std::collections::BTreeSet;

use crate::base::words::some_of;
use crate::plan::{Plan, Task};
use crate::step::{Effect, PODS, RecoveryStep, StateStep, Step};
use crate::{Problem, problem};

/// How often a round may repeat the same steps with only details changed, such as timestamps.
/// Rounds that make progress are not counted, so a rolling operation may have any number.
const MAX_REPEATS: usize = 8;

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
            let cleanup = plan.tasks().iter().filter(|task| task.step.clears_up_after_pods());
            consent.extend(cleanup.filter_map(|task| task.step.destroys()));
        }
        if !destroys.is_subset(consent) {
            let unseen = some_of(destroys.difference(consent));
            return Err(problem!(
                Changed,
                "there is now more to remove than the plan showed: {unseen}"
            )
            .next(AGAIN));
        }
        if let Some(task) = plan.tasks().iter().find(|task| task.step.is_plain_manifest_write()) {
            let step = task.step.summary().text;
            return Err(problem!(Internal, "the plan would {step} without the quorum check")
                .next("report this as a bug in kubetide"));
        }
        // A lock that was released for a long wait has to be taken again.
        let is_lock = |task: &Task| task.step.summary().effect == Effect::Coordinates;
        let texts = |round: &[Task]| Vec::from_iter(round.iter().map(|it| it.step.summary().text));
        let repeats = self.executed.iter().filter(|round| texts(round) == texts(plan.round()));
        if repeats.count() == MAX_REPEATS
            || self.executed.iter().any(|round| round == plan.round() && !round.iter().all(is_lock))
        {
            return Err(problem!(
                Changed,
                "these steps succeeded, but their changes are not in effect"
            )
            .details(texts(plan.round()))
            .next(format!("see what undoes them, then {AGAIN}")));
        }
        self.executed.push(plan.round().to_vec());
        Ok(())
    }
}

/// Whether the plan only closes the journal. The observation before it was the final check.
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
    fn rounds_that_make_progress_have_no_limit() {
        let mut rounds = Rounds::default();
        for host in 0..100 {
            rounds.admit(&plan([delete("logs", &host.to_string())])).unwrap();
        }
    }

    #[test]
    fn no_manifest_is_written_like_any_other_file() {
        let (path, contents) =
            ("/etc/kubernetes/manifests/etcd.yaml".into(), crate::Secret::new(""));
        let write = FileStep::Write { path, mode: 0o600, contents };
        assert!(Rounds::default().admit(&plan([write.into()])).is_err());
    }

    #[test]
    fn a_round_that_achieved_nothing_is_not_repeated() {
        let mut rounds = Rounds::default();
        rounds.admit(&plan([delete("logs", "a")])).unwrap();
        let refusal = rounds.admit(&plan([delete("logs", "a")])).unwrap_err();
        assert_eq!(refusal.details, ["delete logs in /d: a"]);
    }
}
