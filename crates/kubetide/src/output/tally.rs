//! Progress as counts, for a plan with too many hosts to give each step a line.

use std::collections::BTreeMap;
use std::time::Instant;

use kubetide_core::base::words::some_of;

use super::{Event, WAIT_REMINDER};

pub(super) struct Tally {
    total: usize,
    done: usize,
    failed: usize,
    busy: BTreeMap<usize, String>,
    next_line: Instant,
}

impl Tally {
    pub fn new(total: usize) -> Self {
        Self { total, done: 0, failed: 0, busy: BTreeMap::new(), next_line: Instant::now() }
    }

    /// Returns whether the event still deserves a line: a failure does, and so does a long wait.
    pub fn count(&mut self, event: &Event) -> bool {
        match event {
            Event::Started(step) => {
                let host = step.text.split_once(": ").map_or(step.text.as_str(), |(host, _)| host);
                self.busy.insert(step.id, host.into());
                false
            }
            Event::Finished { step, .. } => {
                self.done += usize::from(self.busy.remove(&step.id).is_some());
                false
            }
            Event::Failed { step, .. } => {
                self.failed += usize::from(self.busy.remove(&step.id).is_some());
                true
            }
            Event::Waiting { seconds, .. } => *seconds >= 3.0 * WAIT_REMINDER.as_secs_f64(),
            Event::Warning { .. } | Event::Error(_) | Event::Exit { .. } => true,
        }
    }

    pub fn line(&self) -> String {
        let Self { total, done, failed, .. } = self;
        let failed = if *failed > 0 { format!(", {failed} failed") } else { String::new() };
        let busy = if self.busy.is_empty() {
            String::new()
        } else {
            format!("; busy: {}", some_of(self.busy.values()))
        };
        format!("{done} of {total} steps done{failed}{busy}")
    }

    /// Where every update takes a line.
    pub fn line_if_due(&mut self) -> Option<String> {
        (Instant::now() >= self.next_line).then(|| {
            self.next_line = Instant::now() + WAIT_REMINDER;
            self.line()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::StepInfo;
    use super::*;

    #[test]
    fn only_failures_and_long_waits_get_a_line() {
        let steps = Vec::from_iter((0..4).map(|id| StepInfo {
            id,
            kind: "join",
            phase: "apply",
            text: format!("w{id}: join as a worker"),
        }));
        let mut tally = Tally::new(1000);
        assert!(steps.iter().all(|step| !tally.count(&Event::Started(step))));
        assert!(!tally.count(&Event::Finished { step: &steps[0], seconds: 60.0 }));
        assert!(tally.count(&Event::Failed { step: &steps[1], seconds: 1.0 }));
        let waiting = |seconds| Event::Waiting { step: &steps[2], reason: "its image", seconds };
        assert_eq!([3.0, 30.0].map(|seconds| tally.count(&waiting(seconds))), [false, true]);
        assert_eq!(tally.line(), "1 of 1000 steps done, 1 failed; busy: w2, w3");
    }
}
