//! Watches the kubelet and the control plane's containers during a wait, so that it can fail fast.

use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::health::vitals::FailureDetector;
use kubetide_drivers::{machine, state};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::observe::host_view::vitals;

const PAUSE: Duration = Duration::from_secs(1);
/// While the kubelet runs, its log is read once in this many checks.
const LOG_EVERY: u32 = 5;

/// Concurrent waits share its checks.
pub struct CrashWatcher(Mutex<Watch>);

struct Watch {
    since: Timestamp,
    detector: FailureDetector,
    next_check: Instant,
    checks: u32,
    verdict: Option<Problem>,
}

impl CrashWatcher {
    pub fn new() -> Self {
        let (since, next_check) = (Timestamp::now(), Instant::now());
        let detector = FailureDetector::new(since);
        Self(Mutex::new(Watch { since, detector, next_check, checks: 0, verdict: None }))
    }

    /// Returns only on a fatal error.
    pub async fn cause(&self) -> Problem {
        loop {
            sleep(PAUSE).await;
            let mut watch = self.0.lock().await;
            if watch.verdict.is_none() && Instant::now() >= watch.next_check {
                watch.next_check = Instant::now() + PAUSE;
                watch.verdict = watch.check().await;
            }
            if let Some(problem) = &watch.verdict {
                return problem.clone();
            }
        }
    }
}

impl Watch {
    async fn check(&mut self) -> Option<Problem> {
        self.checks += 1;
        let stored = state::load().ok()?;
        let recorded = stored.record.map(|record| record.cri_socket);
        let socket = recorded.or_else(|| machine::cri_sockets().into_iter().next())?;
        let (vitals, is_runtime_up) =
            vitals(&socket, self.since, self.checks.is_multiple_of(LOG_EVERY)).await;
        let problem = self.detector.judge(&vitals, is_runtime_up)?;
        if stored.journal.is_none() {
            return Some(problem);
        }
        let advice =
            "if that needs another configuration, run kubetide reset before you start again";
        Some(Problem {
            next: problem.next.map(|next| format!("{next}\n        {advice}")),
            ..problem
        })
    }
}
