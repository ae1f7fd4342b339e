//! `remove`, `reset` and `join`, one at a time.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::{Ending, Fault, Odds, run_alone};
use crate::invariants;
use crate::observer::Observer;
use crate::scenario::Command;
use crate::simulation::Simulation;

const FAULTY: Odds = Odds { fault: 150, kill: 0, disturbance: 70 };

const KINDS_OF_STEP: &str = "add-learner cordon create-folder delete-files delete-node \
    delete-node-remains delete-status-entry discard-file drain forget lock move-leader note-member \
    promote-learner remove-api-endpoint remove-api-server remove-etcd remove-host-pods \
    remove-learner remove-member remove-pods save-snapshot set-aside start-kubelet stop-kubelet \
    uncordon unlock watch-member write-file write-journal";

#[test]
fn an_undisturbed_run_succeeds_or_is_refused_before_any_change() {
    let done = (0..600).filter(|seed| succeeds_undisturbed(*seed)).count();
    assert!((100..500).contains(&done), "{done} of 600 runs succeeded, and the rest were refused");
}

#[test]
fn whatever_interrupts_a_command_running_it_again_finishes_the_job() {
    let mut faults = BTreeMap::<_, BTreeSet<_>>::new();
    for seed in 0..2000 {
        let mut simulation = Simulation::single(seed);
        interrupt(&simulation);
        finish(&mut simulation);
        for (kind, seen) in simulation.faults.take() {
            faults.entry(kind).or_default().extend(seen);
        }
    }
    let all = KINDS_OF_STEP.split(' ').map(|kind| (kind, Fault::ALL.into()));
    assert_eq!(faults, all.collect(), "each kind of step must meet each fault");
}

fn succeeds_undisturbed(seed: u64) -> bool {
    let mut simulation = Simulation::single(seed);
    simulation.world.get_mut().etcd.lock.holders.clear();
    let before = simulation.world.get_mut().clone();
    let ending = run_alone(&simulation, 0, Odds::NONE);
    let after = simulation.world.get_mut();
    if ending == Ending::Done {
        invariants::check_endpoints(&before, after);
    } else {
        assert_eq!(ending, Ending::Refused);
        assert_eq!(after.state(), before.state(), "the refusal came after a change");
    }
    ending == Ending::Done
}

fn interrupt(simulation: &Simulation) {
    let runs = simulation.random.borrow_mut().u8(..6);
    for _ in 0..runs {
        if run_alone(simulation, 0, FAULTY) == Ending::Done {
            break;
        }
        if simulation.happens(200) {
            simulation.note(0, "(the host reboots)");
            simulation.world.borrow_mut().reboot(0);
        }
    }
}

fn finish(simulation: &mut Simulation) {
    let mut ending = run_alone(simulation, 0, Odds::NONE);
    if ending == Ending::Refused {
        simulation.note(0, "(the operator repairs the cluster)");
        let (world, machine) = (simulation.world.get_mut(), simulation.operations[0].machine);
        world.repair(machine);
        if let Command::Remove { flags, .. } = &mut simulation.operations[0].command {
            // It is refused for a member that is well.
            flags.keep_node &= world.etcd.at(machine).is_none();
        }
        ending = run_alone(simulation, 0, Odds::NONE);
    }
    let (operation, world) = (&simulation.operations[0], &*simulation.world.borrow());
    if ending == Ending::Refused && invariants::is_hopeless(operation, world) {
        return;
    }
    assert_eq!(ending, Ending::Done);
    let again = Observer::default().plan(operation, world).expect("a finished job is not refused");
    assert_eq!(again.tasks(), [], "there is more to do after success");
}
