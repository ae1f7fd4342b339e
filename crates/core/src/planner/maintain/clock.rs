//! Whether this host's clock is fit to date a certificate by.

use jiff::{SignedDuration, Timestamp};

use crate::planner::certs::renew::Inventory;
use crate::state::maintenance::Boot;
use crate::{Problem, problem};

/// A new certificate is backdated by as much.
const TOLERANCE: SignedDuration = SignedDuration::from_mins(5);
/// A virtual machine that was paused makes a jump too, but a shorter one.
const LEAP: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Clone, Debug, Default)]
pub struct Clock {
    pub now: Timestamp,
    pub boot: Option<Boot>,
    /// The kernel says that NTP keeps it.
    pub is_synchronized: bool,
    /// How far it is ahead of each other host whose API server answers.
    pub ahead: Vec<SignedDuration>,
}

impl Clock {
    /// `first` is what the timer's first run noted. A long power-off looks like a wrong clock at
    /// boot, and only other hosts or an expired CA tell them apart.
    pub fn check(&self, first: Option<&Boot>, inventory: &Inventory) -> Result<(), Problem> {
        let wrong = |why: String| {
            let problem =
                problem!(ClockSkew, "this host's clock, {:.0}, is not trusted: {why}", self.now);
            Err(problem.next("set it; or if it is right: kubetide certs renew all --restart"))
        };
        let (agreeing, others): (Vec<&SignedDuration>, Vec<_>) =
            self.ahead.iter().partition(|it| it.abs() <= TOLERANCE);
        if self.is_synchronized || agreeing.len() > others.len() {
            return Ok(());
        }
        if let Some(ahead) = others.first().filter(|_| agreeing.is_empty()) {
            return wrong(format!(
                "it differs from the other hosts' by {} minutes",
                ahead.as_mins().abs()
            ));
        }
        let all = inventory
            .authorities
            .values()
            .chain(inventory.leaves.values())
            .filter_map(|it| it.known());
        if let Some(start) =
            all.map(|it| it.certificate.not_before).max().filter(|start| *start > self.now)
        {
            return wrong(format!("a certificate here was issued later, at {start}"));
        }
        let leap = first
            .zip(self.boot.as_ref())
            .filter(|(first, now)| first.id == now.id)
            .map(|(first, now)| first.at.duration_until(now.at));
        match leap.filter(|leap| *leap > LEAP) {
            Some(leap) => {
                wrong(format!("it has been set {} days ahead since the boot", leap.as_hours() / 24))
            }
            None => Ok(()),
        }
    }
}
