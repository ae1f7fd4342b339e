//! One cluster through random operations, one or two at a time, under faults.

mod chore;
mod fault;
mod site;
pub mod story;

use std::ops::RangeInclusive;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::chore::Chore;
use self::site::Site;
use self::story::{Harm, Operation, Role, Roles, Round, Source};
use crate::Running;
use crate::cluster::{self, TIMEOUT};
use crate::floating::{self, ADDRESS, AddressLog};
use crate::{Host, Lab, Output, Traffic, reboots, wait_for};

const RESET: &str = "kubetide reset --yes";
/// A key in etcd that no restore may bring back.
const AFTER_BACKUP: &str = "/soak-after-backup";

/// Plays these rounds of a seed, which count from 1, on a cluster as the earlier ones would leave it.
pub fn run(lab: &Lab, seed: u64, numbers: RangeInclusive<usize>) -> Result<()> {
    play(lab, &story::part(seed, numbers))
        .with_context(|| format!("the story of `cargo xtask soak --seed {seed}` went wrong"))
}

/// Checks every promise after each round.
fn play(lab: &Lab, rounds: &[(usize, Round)]) -> Result<()> {
    let mut roles = rounds.first().context("there is no round to play")?.1.before;
    let mut holders = AddressLog::start(lab, ADDRESS)?;
    let mut site = Site::found(lab, &roles)?;
    let mut client = Traffic::writes(lab, site.with_role(&roles, Role::ControlPlane)[0])?;
    let (mut faults, mut writes) = (0, 0);
    for &(number, round) in rounds {
        println!("round {number}: {round}");
        let started = Instant::now();
        let mut play_and_check = || {
            let is_recovery = matches!(round.operation, Operation::Recover { .. });
            if is_recovery {
                // A recovery promises only the writes that its host has seen committed.
                client.pause();
                site.host(round.operation.actor()).etcdctl(["get", "/soak"])?;
            }
            faults += usize::from(play_round(&mut site, number, &round)?);
            let survivor = site.host(round.staying_control_planes()[0]);
            if is_recovery || round.chores().any(|(chore, _)| chore == Chore::RotateCa) {
                client.resume_writes(lab, survivor)?;
            }
            assert_as_planned(&site, &round.after)?;
            site.assert_foreign_files_intact()?;
            holders.assert_one_holder_at_a_time(1)?;
            client.check_and_prune(survivor)
        };
        writes += play_and_check().with_context(|| format!("round {number}: {round}"))?;
        roles = round.after;
        println!("round {number} took {:.1?}", started.elapsed());
    }
    writes += client.assert_no_write_lost(site.with_role(&roles, Role::ControlPlane)[0])?;
    println!("{faults} faults met a running command; of {writes} acknowledged writes none is lost");
    Ok(())
}

/// Returns whether a fault met the command.
fn play_round(site: &mut Site, number: usize, round: &Round) -> Result<bool> {
    let command = command_for(round.operation, site, number, round)?;
    let other = round.beside.map(|it| command_for(it, site, number, round)).transpose()?;
    round.operation.destroyed(&round.before).into_iter().try_for_each(|it| site.rebuild(it))?;
    let rebooted = round.chores().filter(|(chore, _)| *chore == Chore::Reboot);
    let rebooted =
        Vec::from_iter(rebooted.map(|(_, slot)| site.host(chore::next_node(&round.before, slot))));
    let work = || see_through(site, round, &command, other.as_ref());
    let was_struck = reboots::grant(&rebooted, |_| Ok(()), work)?;
    round.chores().try_for_each(|(chore, slot)| chore.follow_up(site.host(slot)))?;
    Ok(was_struck)
}

/// Does what an operator would: if a command fails, fixes the cause and runs it once more.
fn see_through(
    site: &Site,
    round: &Round,
    command: &String,
    other: Option<&String>,
) -> Result<bool> {
    let Round { operation, fault, beside, .. } = *round;
    let other = other.zip(beside.map(|it| site.host(it.actor())));
    let (actor, subject) = (site.host(operation.actor()), site.host(operation.subject()));
    let survivor = site.host(round.staying_control_planes()[0]);
    let mut was_struck = false;
    if fault.is_none() && other.is_none() {
        succeed(actor, command)?;
    } else {
        let running =
            other.as_ref().map(|(command, host)| host.spawn(command.split(' '))).transpose()?;
        let output = match fault {
            None => actor.run(command.split(' '))?,
            Some(fault) => {
                let outcome = fault::run_under(site, round, fault, command)?;
                was_struck = outcome.was_in_time;
                outcome.output
            }
        };
        show(actor, command, &output);
        let other_output = running.map(Running::wait).transpose()?;
        other
            .iter()
            .zip(&other_output)
            .for_each(|((command, host), output)| show(host, command, output));
        if !operation.is_repair() {
            await_recovery(site, round)?;
        }
        // A `remove` that has got as far as its own credentials has nothing left to run with.
        let is_done = output.code == 0
            || round.after[operation.actor()] == Role::Blank && site::assert_clean(actor).is_ok();
        let mut failed = Vec::from_iter((!is_done).then_some((command, actor)));
        failed.extend(other.filter(|_| other_output.is_some_and(|it| it.code != 0)));
        repeat(&failed)?;
    }
    match operation {
        Operation::Remove { host, from } if host != from => {
            succeed(subject, RESET)?;
            // Until its reset a removed host may register again, as one that has restarted does.
            if fault.is_some_and(|fault| fault.victim == host && fault.harm != Harm::Kill) {
                succeed(survivor, &remove(subject))?;
            }
        }
        Operation::Reset { .. } => succeed(survivor, &remove(subject))?,
        Operation::Recover { from: Source::Backup, .. } => {
            let found = actor.etcdctl(["get", AFTER_BACKUP])?;
            ensure!(found.is_empty(), "the restore has kept the old data: {found}");
        }
        _ => {}
    }
    Ok(was_struck)
}

/// Of two, one may have to wait for what the other has left unfinished.
fn repeat(failed: &[(&String, &Host)]) -> Result<()> {
    let again = |(command, host): &(&String, &Host)| succeed(host, command);
    match failed {
        [first, second] if again(first).is_err() => [second, first].into_iter().try_for_each(again),
        [_, second] => again(second),
        _ => failed.iter().try_for_each(again),
    }
}

fn command_for(operation: Operation, site: &Site, number: usize, round: &Round) -> Result<String> {
    let survivor = site.host(round.staying_control_planes()[0]);
    Ok(match operation {
        Operation::Join { role, .. } => site::join_command(survivor, role)?,
        Operation::Remove { host, .. } => remove(site.host(host)),
        Operation::Reset { .. } => RESET.into(),
        Operation::Replace { .. } => format!(
            "{} --replace-dead --dead-for 5s",
            site::join_command(survivor, Role::ControlPlane)?
        ),
        Operation::Recover { from, .. } => {
            let lost = operation.destroyed(&round.before);
            let lost = Vec::from_iter(lost.into_iter().map(|it| site.host(it).name())).join(",");
            let words = match from {
                Source::OwnData => "recover".into(),
                Source::Backup => {
                    succeed(survivor, &chore::backup_command(survivor)?)?;
                    survivor.etcdctl(["put", AFTER_BACKUP, "written"])?;
                    format!("restore {}", chore::ARCHIVE)
                }
            };
            format!("kubetide {words} --yes --powered-off {lost}")
        }
        Operation::Chore { chore, host } => chore.command(site, host, &round.before, number)?,
    })
}

fn remove(host: &Host) -> String {
    format!("kubetide remove {} --yes", host.name())
}

fn await_recovery(site: &Site, round: &Round) -> Result<()> {
    let stayers =
        Vec::from_iter(round.staying_control_planes().into_iter().map(|it| site.host(it)));
    floating::await_agents(&stayers)?;
    wait_for("the endpoint", TIMEOUT, || stayers[0].kubectl(["get", "--raw=/readyz"]).map(Some))
        .map(drop)
}

/// etcd's members are the control planes' Nodes, and a host that has left is clean.
fn assert_as_planned(site: &Site, roles: &Roles) -> Result<()> {
    let planes = site.with_role(roles, Role::ControlPlane);
    floating::await_agents(&planes)?;
    floating::holder(&planes, ADDRESS)?;
    planes.iter().try_for_each(|it| site::assert_secret_is_readable(it))?;
    for node in planes.iter().chain(&site.with_role(roles, Role::Worker)) {
        site::assert_balancer_knows(node, &planes)?;
    }
    let nodes = |selector: &str| {
        let get = ["get", "nodes", "-l", selector, "-ojsonpath={.items[*].metadata.name}"];
        wait_for("the Nodes", TIMEOUT, || planes[0].kubectl(get).map(Some))
    };
    for (what, found, role) in [
        ("etcd's members", cluster::members(planes[0])?, Role::ControlPlane),
        (
            "the control planes' Nodes",
            nodes("node-role.kubernetes.io/control-plane")?,
            Role::ControlPlane,
        ),
        ("the workers' Nodes", nodes("!node-role.kubernetes.io/control-plane")?, Role::Worker),
    ] {
        let planned = Vec::from_iter(site.with_role(roles, role).into_iter().map(Host::name));
        ensure!(found == planned.join(" "), "{what} are [{found}], and should be {planned:?}");
    }
    site.with_role(roles, Role::Blank).into_iter().try_for_each(site::assert_clean)
}

fn succeed(host: &Host, command: &str) -> Result<()> {
    let output = host.run(command.split(' '))?;
    show(host, command, &output);
    output.ok().map(drop).with_context(|| format!("`{command}` failed on {}", host.name()))
}

fn show(host: &Host, command: &str, output: &Output) {
    let transcript = format!("{}# {command}\n{output}", host.name());
    transcript.lines().for_each(|line| println!("    {line}"));
}
