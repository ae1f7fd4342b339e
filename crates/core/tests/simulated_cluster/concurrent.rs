//! Any two operations at once, on different hosts.

use std::cell::Cell;
use std::collections::BTreeSet;

use futures::FutureExt;

use crate::backend::{Ending, Odds, run, run_alone};
use crate::quorum::Loss;
use crate::scenario::{Command, Kind, WEIGHTS};
use crate::simulation::{Case, Simulation};

const SEEDS: u64 = 10_000;
const FAULTY: Odds = Odds { fault: 40, kill: 4, disturbance: 10 };

/// The quorum is checked at each change, in [`Simulation::change`].
#[test]
fn no_step_costs_etcd_its_quorum_and_a_rerun_finishes_or_refuses() {
    let mut reached = BTreeSet::new();
    for seed in 0..SEEDS {
        let simulation = Simulation::pair(seed);
        finish(&simulation, race(&simulation));
        reached.extend(simulation.cases.take());
    }
    let missed = Vec::from_iter(cases_to_reach().filter(|case| !reached.contains(case)));
    assert_eq!(missed, [], "no scenario reached these");
}

/// Otherwise the test above could pass because its runs never really meet.
#[test]
fn without_the_lock_the_same_scenarios_lose_the_quorum() {
    let loses_quorum = |seed: &u64| {
        let mut simulation = Simulation::pair(*seed);
        simulation.world.get_mut().etcd.lock.is_broken = true;
        race(&simulation);
        simulation.cases.take().contains(&Case::LostQuorum(Loss::Forbidden))
    };
    // From the end, since the first seeds are the slow ones.
    let losses = (SEEDS - 500..SEEDS).filter(loses_quorum).count();
    assert!(losses >= 3, "only {losses} of 500 scenarios lost the quorum");
}

/// Each operation starts at some time, and is run again if it is killed or fails.
fn race(simulation: &Simulation) -> [Ending; 2] {
    let endings = [Ending::Killed; 2].map(Cell::new);
    let operator = async |host: usize| {
        simulation.sleep(simulation.operations[host].delay).await;
        let mut ending = run(simulation, host, FAULTY).await;
        if ending == Ending::Killed {
            simulation.reach(Case::RerunAfterKill);
        }
        if matches!(ending, Ending::Killed | Ending::Failed) {
            simulation.sleep_up_to(12).await;
            ending = run(simulation, host, Odds::NONE).await;
        }
        endings[host].set(ending);
    };
    simulation.schedule(vec![operator(0).boxed_local(), operator(1).boxed_local()]);
    endings.map(Cell::into_inner)
}

/// A rerun may fail for a member that is down, or for the other operation. Alone, and on a repaired
/// cluster, it may not.
fn finish(simulation: &Simulation, endings: [Ending; 2]) {
    for operation in simulation.operations.iter().filter(|it| endings[it.host] == Ending::Failed) {
        simulation.note(operation.host, "(the operator repairs the cluster)");
        simulation.world.borrow_mut().repair(operation.machine);
        let ending = run_alone(simulation, operation.host, Odds::NONE);
        // The other operation may have removed this member as dead, or reset those that it needs.
        let etcd = &simulation.world.borrow().etcd;
        let is_lost = etcd.at(operation.machine).is_none() || !etcd.has_quorum();
        let cannot_restart = is_lost && matches!(operation.command, Command::Restart(_));
        assert!(
            ending != Ending::Failed || cannot_restart,
            "the rerun neither finishes nor refuses"
        );
    }
}

fn cases_to_reach() -> impl Iterator<Item = Case> {
    let kinds = WEIGHTS.map(|(kind, _)| kind);
    let of_kind = move |kind| {
        let others = kinds.into_iter().filter(move |other| kind <= *other);
        let own = [Case::ChangedEtcd(kind), Case::WaitedForLock(kind)];
        // A renewal leaves etcd running instead.
        let refused = (kind != Kind::Renew).then_some(Case::Refused(kind));
        others.map(move |other| Case::Overlap(kind, other)).chain(own).chain(refused)
    };
    let losses = [Loss::SoleVoter, Loss::AcceptedPause, Loss::Overridden, Loss::DeathAfterCheck];
    kinds.into_iter().flat_map(of_kind).chain(losses.map(Case::LostQuorum)).chain([
        Case::WaitedForLapse,
        Case::RefusedByPermit,
        Case::RolledBack,
        Case::RerunAfterKill,
        Case::UpgradeBegan,
    ])
}
