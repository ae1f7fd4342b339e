//! What a seed decides: the rounds, before any of them runs.

use super::chore::Chore;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

/// A place for a host, with an address of its own.
pub type Slot = usize;

pub const SLOTS: usize = 6;
const MOST_CONTROL_PLANES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Blank,
    Worker,
    ControlPlane,
}

pub type Roles = [Role; SLOTS];

const AT_FIRST: Roles = {
    use Role::{Blank, ControlPlane, Worker};
    [ControlPlane, ControlPlane, ControlPlane, Worker, Blank, Blank]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Join {
        host: Slot,
        role: Role,
    },
    /// `remove` on `from`, which may be the host itself. Else the host is then reset.
    Remove {
        host: Slot,
        from: Slot,
    },
    /// `reset`, and then `remove` on another host.
    Reset {
        host: Slot,
    },
    /// A control plane is destroyed, and another joins, perhaps in the same slot.
    Replace {
        dead: Slot,
        host: Slot,
    },
    /// Every other control plane is destroyed, and this one goes on alone.
    Recover {
        host: Slot,
        from: Source,
    },
    /// On a control plane.
    Chore {
        chore: Chore,
        host: Slot,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    OwnData,
    Backup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Kill,
    PowerOff,
    Cut,
    FullDisk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub harm: Harm,
    pub victim: Slot,
    /// It strikes this long after the command has begun this many steps. With none, before it runs.
    pub steps: usize,
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Round {
    pub operation: Operation,
    pub fault: Option<Fault>,
    /// Starts at the same time, on another host.
    pub beside: Option<Operation>,
    pub before: Roles,
    pub after: Roles,
}

/// Some of a seed's rounds, with their numbers.
pub fn part(seed: u64, numbers: RangeInclusive<usize>) -> Vec<(usize, Round)> {
    (1..=*numbers.end()).zip(rounds(seed)).filter(|(number, _)| numbers.contains(number)).collect()
}

/// Never ends. Each operation is seen through, so no round depends on how a fault fell.
fn rounds(seed: u64) -> impl Iterator<Item = Round> {
    let (mut dice, mut roles) = (Rng::with_seed(seed), AT_FIRST);
    std::iter::repeat_with(move || {
        let operation = loop {
            if let Some(operation) = Operation::draw(&mut dice, &roles) {
                break operation;
            }
        };
        let fault = Fault::draw(&mut dice, operation, &roles);
        let after = operation.applied_to(roles);
        // A little over a third, since a repair runs alone.
        let beside = (dice.u8(..8) < 3 && !operation.is_repair())
            .then(|| (0..100).find_map(|_| operation.draw_beside(&mut dice, &roles)))
            .flatten();
        let round = Round {
            operation,
            fault,
            beside,
            before: roles,
            after: beside.map_or(after, |it| it.applied_to(after)),
        };
        roles = round.after;
        round
    })
}

pub fn with_role(roles: &Roles, role: Role) -> Vec<Slot> {
    (0..SLOTS).filter(|&slot| roles[slot] == role).collect()
}

impl Operation {
    /// `None` if the one drawn is not possible now.
    fn draw(dice: &mut Rng, roles: &Roles) -> Option<Self> {
        let planes = with_role(roles, Role::ControlPlane);
        let role = dice.choice([Role::Worker, Role::ControlPlane, Role::ControlPlane])?;
        let blank = dice.choice(with_role(roles, Role::Blank));
        let leaver = dice.choice(with_role(roles, role));
        // Three is the size that most clusters have, so the story leans toward it.
        let may_leave = role == Role::Worker || planes.len() > dice.choice([1, 2, 2, 3])?;
        let may_join = role == Role::Worker || planes.len() < MOST_CONTROL_PLANES;
        Some(match dice.u8(..13) {
            0..3 if may_join => Self::Join { host: blank?, role },
            3 if may_leave => Self::Remove { host: leaver?, from: dice.choice(planes)? },
            4 if may_leave && role == Role::ControlPlane => {
                Self::Remove { host: leaver?, from: leaver? }
            }
            5 | 6 if may_leave => Self::Reset { host: leaver? },
            7 if planes.len() >= 3 && role == Role::ControlPlane => {
                Self::Replace { dead: leaver?, host: dice.choice([leaver, blank])?? }
            }
            8 if planes.len() >= 2 && dice.u8(..3) == 0 => Self::Recover {
                host: dice.choice(planes)?,
                from: dice.choice([Source::OwnData, Source::Backup])?,
            },
            9.. => {
                Self::Chore { chore: Chore::draw(dice, [roles; 2])?, host: dice.choice(planes)? }
            }
            _ => return None,
        })
    }

    /// A chore on a control plane that stays, or a join.
    fn draw_beside(self, dice: &mut Rng, roles: &Roles) -> Option<Self> {
        let after = self.applied_to(*roles);
        let other = match dice.u8(..3) {
            0 => Self::Join {
                host: dice.choice(with_role(roles, Role::Blank))?,
                role: dice.choice([Role::Worker, Role::ControlPlane])?,
            },
            _ => Self::Chore {
                chore: Chore::draw(dice, [roles, &after])?,
                host: dice.choice(with_role(roles, Role::ControlPlane))?,
            },
        };
        let is_apart = ![self.actor(), self.subject()].contains(&other.subject())
            && !self.destroyed(roles).contains(&other.subject())
            && !other.is_repair();
        let fits = |one: Self, other: Self| match (one, other) {
            (Self::Chore { chore, .. }, Self::Chore { chore: other, .. }) => {
                !(chore.has_file() && other.has_file())
            }
            (Self::Chore { chore, .. }, Self::Join { role: Role::Worker, .. }) => !chore.has_file(),
            (Self::Chore { chore, .. }, _) => !chore.has_file() && !chore.stops_etcd(),
            _ => true,
        };
        let planes = with_role(&other.applied_to(after), Role::ControlPlane).len();
        (is_apart && fits(self, other) && fits(other, self) && planes <= MOST_CONTROL_PLANES)
            .then_some(other)
    }

    fn applied_to(self, mut roles: Roles) -> Roles {
        self.destroyed(&roles).into_iter().for_each(|slot| roles[slot] = Role::Blank);
        match self {
            Self::Join { host, role } => roles[host] = role,
            Self::Chore { .. } | Self::Recover { .. } => {}
            Self::Remove { host, .. } | Self::Reset { host } => roles[host] = Role::Blank,
            Self::Replace { host, .. } => roles[host] = Role::ControlPlane,
        }
        roles
    }

    /// The host that comes or goes, or is worked on.
    pub fn subject(self) -> Slot {
        let (Self::Join { host, .. }
        | Self::Remove { host, .. }
        | Self::Reset { host }
        | Self::Replace { host, .. }
        | Self::Recover { host, .. }
        | Self::Chore { host, .. }) = self;
        host
    }

    /// The control planes that are lost before the command runs.
    pub fn destroyed(self, roles: &Roles) -> Vec<Slot> {
        match self {
            Self::Replace { dead, .. } => vec![dead],
            Self::Recover { host, .. } => {
                with_role(roles, Role::ControlPlane).into_iter().filter(|&it| it != host).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Its host is broken until the command has succeeded.
    pub fn is_repair(self) -> bool {
        matches!(self, Self::Recover { .. } | Self::Chore { chore: Chore::SetAddress, .. })
    }

    /// The host on which the first command runs.
    pub fn actor(self) -> Slot {
        if let Self::Remove { from, .. } = self { from } else { self.subject() }
    }
}

impl Fault {
    fn draw(dice: &mut Rng, operation: Operation, roles: &Roles) -> Option<Self> {
        use Harm::{Cut, FullDisk, Kill, PowerOff};
        // One round in six has no fault.
        let harm = *[Kill, Kill, PowerOff, Cut, FullDisk].get(dice.usize(..6))?;
        let bystander = dice.choice(with_role(roles, Role::ControlPlane))?;
        let victim = match (harm, operation) {
            (Kill, _) => operation.actor(),
            // A control plane is down already.
            (_, Operation::Replace { .. } | Operation::Chore { chore: Chore::Reboot, .. }) => {
                operation.actor()
            }
            _ if operation.is_repair() => operation.actor(),
            _ => dice.choice([operation.actor(), operation.subject(), bystander])?,
        };
        // About as many as the command has.
        let most_steps = match operation {
            Operation::Chore { chore, .. } => chore.steps(),
            Operation::Join { role: Role::Worker, .. } => 18,
            Operation::Join { .. } | Operation::Replace { .. } => 50,
            Operation::Remove { host, from } if host != from => 9,
            Operation::Reset { host } if roles[host] == Role::Worker => 14,
            Operation::Remove { .. } | Operation::Reset { .. } | Operation::Recover { .. } => 26,
        };
        let is_early = harm != Kill && dice.u8(..4) == 0;
        let can_be_early = harm != PowerOff || victim != operation.actor();
        let steps = if is_early && can_be_early { 0 } else { dice.usize(1..=most_steps) };
        let longest_delay = dice.choice([0, 20, 200, 1000])?;
        Some(Self { harm, victim, steps, delay: Duration::from_millis(dice.u64(..=longest_delay)) })
    }
}

impl Round {
    /// Those that are control planes throughout. There is always one.
    pub fn staying_control_planes(&self) -> Vec<Slot> {
        let mut slots = with_role(&self.after, Role::ControlPlane);
        let destroyed = self.operation.destroyed(&self.before);
        slots.retain(|slot| self.before[*slot] == Role::ControlPlane && !destroyed.contains(slot));
        slots
    }

    /// Each with the host that runs it.
    pub fn chores(&self) -> impl Iterator<Item = (Chore, Slot)> {
        [Some(self.operation), self.beside].into_iter().filter_map(|it| match it? {
            Operation::Chore { chore, host } => Some((chore, host)),
            _ => None,
        })
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |slot: Slot, roles: &Roles| match roles[slot] {
            Role::ControlPlane => format!("the control plane in slot {slot}"),
            Role::Worker | Role::Blank => format!("the worker in slot {slot}"),
        };
        let describe = |operation| match operation {
            Operation::Join { host, .. } => format!("join {}", named(host, &self.after)),
            Operation::Remove { host, from } => {
                format!("from slot {from}, remove {}", named(host, &self.before))
            }
            Operation::Reset { host } => format!("reset {}", named(host, &self.before)),
            Operation::Replace { dead, host } => {
                format!("replace {} by one in slot {host}", named(dead, &self.before))
            }
            Operation::Recover { host, from } => format!("recover in slot {host} from {from:?}"),
            Operation::Chore { chore, host } => format!("{chore:?} in slot {host}"),
        };
        write!(f, "{}", describe(self.operation))?;
        if let Some(beside) = self.beside {
            write!(f, ", and at once {}", describe(beside))?;
        }
        write!(f, " ({} voting)", with_role(&self.before, Role::ControlPlane).len())?;
        match self.fault {
            None => Ok(()),
            Some(Fault { harm, victim, steps: 0, .. }) => {
                write!(f, "; {harm:?} in slot {victim} beforehand")
            }
            Some(Fault { harm, victim, steps, delay }) => {
                write!(f, "; {harm:?} in slot {victim}, {delay:?} into step {steps}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::mem::discriminant;

    use super::*;

    #[test]
    fn a_seed_tells_one_story_in_which_every_fault_meets_every_operation() {
        let story = || Vec::from_iter(rounds(7).take(1500));
        assert_eq!(story(), story());
        let kinds = |round: Round| {
            (discriminant(&round.operation), round.fault.map(|fault| discriminant(&fault.harm)))
        };
        assert_eq!(HashSet::<_>::from_iter(story().into_iter().map(kinds)).len(), 6 * 5);
        let pairs = story().iter().filter(|round| round.beside.is_some()).count();
        assert!((470..540).contains(&pairs), "{pairs} of 1,500 rounds have two operations");
        let sizes = story().into_iter().map(|it| with_role(&it.after, Role::ControlPlane).len());
        assert_eq!(HashSet::<_>::from_iter(sizes), HashSet::from([1, 2, 3, 4]));
    }
}
