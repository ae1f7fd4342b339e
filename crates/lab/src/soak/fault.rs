//! Running a command while something goes wrong.

use std::time::Duration;

use anyhow::{Result, bail};

use super::site::Site;
use super::story::{Fault, Harm, Role, Round, with_role};
use crate::{Host, Output, Running, wait_for};

/// How long a fault lasts, unless the command ends first. It outlasts an election, the agents'
/// Lease and the timeout of any one request.
const LASTS: Duration = Duration::from_secs(12);
/// After this long without a commit, etcd is not merely electing a leader.
const NO_QUORUM: Duration = Duration::from_secs(30);

pub struct Outcome {
    pub output: Output,
    /// The fault came before the command had ended.
    pub was_in_time: bool,
}

/// Strikes, sees that quorum outlives what kubetide then does, and lifts the fault again.
pub fn run_under(site: &Site, round: &Round, fault: Fault, command: &str) -> Result<Outcome> {
    let (actor, victim) = (site.host(round.operation.actor()), site.host(fault.victim));
    let is_early = fault.steps == 0;
    if is_early {
        strike(fault.harm, victim, None)?;
    }
    let mut running = actor.spawn(command.split(' '))?;
    skip_steps(&mut running, fault.steps)?;
    let was_in_time = is_early || !running.ends_within(fault.delay)?;
    if !is_early {
        strike(fault.harm, victim, Some(&running))?;
    }
    let witness = quorum_witness(site, round, fault);
    running.ends_within(LASTS)?;
    if let Some(witness) = witness
        && let Err(error) = wait_for("etcd to commit", NO_QUORUM, || commit(witness).map(Some))
    {
        running.kill()?;
        bail!("quorum outlived the fault, but not the command: {error:#}\n{}", running.wait()?);
    }
    lift(fault.harm, victim)?;
    Ok(Outcome { output: running.wait()?, was_in_time })
}

fn skip_steps(running: &mut Running, mut steps: usize) -> Result<()> {
    while steps > 0
        && let Some(line) = running.next_line()?
    {
        // The lines about a wait or an end give a time.
        let begins = line.starts_with('[') && !line.contains(" s): ") && !line.ends_with(" s");
        steps -= usize::from(begins);
    }
    Ok(())
}

fn strike(harm: Harm, victim: &Host, running: Option<&Running>) -> Result<()> {
    match harm {
        Harm::Kill => running.map_or(Ok(()), Running::kill),
        Harm::PowerOff => victim.power_off(),
        Harm::Cut => victim.cut(),
        Harm::FullDisk => victim.fill_disk(),
    }
}

fn lift(harm: Harm, victim: &Host) -> Result<()> {
    match harm {
        Harm::Kill => Ok(()),
        Harm::PowerOff => victim.boot(),
        Harm::Cut => victim.heal(),
        Harm::FullDisk => victim.free_disk(),
    }
}

/// A control plane that stays and is unharmed, if the fault alone has left etcd its quorum.
fn quorum_witness<'a>(site: &'a Site, round: &Round, fault: Fault) -> Option<&'a Host> {
    let is_down =
        |slot| slot == fault.victim && (fault.harm != Harm::Kill || round.operation.is_repair());
    let stayers = round.staying_control_planes();
    let witness = site.host(stayers.iter().copied().find(|&slot| !is_down(slot))?);
    let destroyed = round.operation.destroyed(&round.before);
    let has_majority = |roles| {
        let voters = with_role(roles, Role::ControlPlane);
        let is_up = |&&slot: &&_| !is_down(slot) && !destroyed.contains(&slot);
        2 * voters.iter().filter(is_up).count() > voters.len()
    };
    let (before, after) = (has_majority(&round.before), has_majority(&round.after));
    // In between it depends on how far the command had come, and a full disk may stop a member late.
    let has_quorum = before
        && (after
            || fault.harm != Harm::FullDisk
                && (fault.steps == 0 || (0..3).any(|_| commit(witness).is_ok())));
    has_quorum.then_some(witness)
}

fn commit(control_plane: &Host) -> Result<()> {
    control_plane.etcdctl(["put", "--command-timeout=2s", "/soak", "alive"]).map(drop)
}
