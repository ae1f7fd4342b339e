//! `remove`, `reset` and `join` on made-up clusters of one to seven members, through the real
//! planners, rounds and guard. A failure prints its seed and all that led to it.

mod etcd;
mod host;
mod look;
mod promises;
mod run;
mod steps;
mod story;
#[path = "../support/mod.rs"]
mod support;
mod world;

use std::collections::{BTreeMap, BTreeSet};

use self::etcd::Lock;
use self::look::Lookout;
use self::run::{Ending, Mishap, Odds, Simulation};

const CALM: Odds = Odds { mishap: 0, surprise: 0 };
const STORMY: Odds = Odds { mishap: 15, surprise: 10 };

const KINDS_OF_STEP: &str = "add-learner cordon create-folder delete-files delete-node \
    delete-node-remains delete-status-entry discard-file drain forget lock move-leader note-member \
    promote-learner remove-api-endpoint remove-api-server remove-etcd remove-host-pods \
    remove-learner remove-member remove-pods save-snapshot set-aside start-kubelet stop-kubelet \
    uncordon unlock watch-member write-file write-journal";

#[test]
fn an_undisturbed_run_succeeds_or_is_refused_before_any_change() {
    let (mut done, mut refused) = (0, 0);
    for seed in 0..600 {
        let mut simulation = Simulation::new(seed);
        simulation.world.etcd.lock = Lock::Free;
        let before = simulation.world.clone();
        match simulation.run(CALM) {
            Ending::Done => {
                promises::check_endpoints(&before, &simulation.world);
                done += 1;
            }
            ending => {
                assert_eq!(ending, Ending::Refused);
                assert_eq!(
                    simulation.world.state(),
                    before.state(),
                    "the refusal came after a change"
                );
                refused += 1;
            }
        }
    }
    assert!(done > 100 && refused > 100, "{done} runs succeeded and {refused} were refused");
}

#[test]
fn whatever_interrupts_a_command_running_it_again_finishes_the_job() {
    let mut mishaps = BTreeMap::<_, BTreeSet<_>>::new();
    for seed in 0..2000 {
        let mut simulation = Simulation::new(seed);
        weather_storms(&mut simulation);
        finish(&mut simulation);
        for (kind, seen) in &simulation.mishaps {
            mishaps.entry(*kind).or_default().extend(seen.iter().copied());
        }
    }
    let all = KINDS_OF_STEP.split(' ').map(|kind| (kind, Mishap::ALL.into()));
    assert_eq!(mishaps, all.collect(), "each kind of step must meet each mishap");
}

fn weather_storms(simulation: &mut Simulation) {
    for _ in 0..simulation.random.u8(..6) {
        if simulation.run(STORMY) == Ending::Done {
            break;
        }
        if simulation.random.u8(..5) == 0 {
            simulation.note("the host reboots");
            simulation.world.reboot_host();
        }
    }
}

fn finish(simulation: &mut Simulation) {
    let mut ending = simulation.run(CALM);
    if ending == Ending::Refused {
        simulation.note("the operator mends the cluster");
        simulation.world.mend(simulation.story.machine);
        if let story::Command::Remove { flags, .. } = &mut simulation.story.command {
            // It is refused for a node that is well.
            flags.keep_node = false;
        }
        ending = simulation.run(CALM);
    }
    let Simulation { story, world, .. } = &*simulation;
    if ending == Ending::Refused && promises::is_hopeless(story, world) {
        return;
    }
    assert_eq!(ending, Ending::Done);
    let again = Lookout::default().plan(story, world).expect("a finished job is not refused");
    assert_eq!(again.tasks(), [], "there is more to do after success");
}
