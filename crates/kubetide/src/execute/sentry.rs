//! Watches the kubelet and the control plane's containers during a wait, to end it once it is hopeless.

use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::health::vitals::Vigil;
use kubetide_drivers::{machine, state};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::observe::host_view::vitals;

const PAUSE: Duration = Duration::from_secs(1);
/// While the kubelet runs, its log is read at every so many looks.
const LOG_EVERY: u32 = 5;

/// Waits that run together share its looks.
pub struct Sentry(Mutex<Watch>);

struct Watch {
    since: Timestamp,
    vigil: Vigil,
    next_look: Instant,
    looks: u32,
    verdict: Option<Problem>,
}

impl Sentry {
    pub fn new() -> Self {
        Self(Mutex::new(Watch::new()))
    }

    /// Never returns while there is hope.
    pub async fn cause(&self) -> Problem {
        loop {
            sleep(PAUSE).await;
            let mut watch = self.0.lock().await;
            if watch.verdict.is_none() && Instant::now() >= watch.next_look {
                watch.next_look = Instant::now() + PAUSE;
                watch.verdict = watch.look().await;
            }
            if let Some(problem) = &watch.verdict {
                return problem.clone();
            }
        }
    }
}

impl Watch {
    fn new() -> Self {
        let since = Timestamp::now();
        Self { since, vigil: Vigil::new(since), next_look: Instant::now(), looks: 0, verdict: None }
    }

    async fn look(&mut self) -> Option<Problem> {
        self.looks += 1;
        let stored = state::load().ok()?;
        let recorded = stored.record.map(|record| record.cri_socket);
        let socket = recorded.or_else(|| machine::cri_sockets().into_iter().next())?;
        let (vitals, is_runtime_up) =
            vitals(&socket, self.since, self.looks.is_multiple_of(LOG_EVERY)).await;
        let problem = self.vigil.judge(&vitals, is_runtime_up)?;
        if stored.journal.is_none() {
            return Some(problem);
        }
        let advice =
            "if that takes another configuration, run kubetide reset before you start again";
        Some(Problem {
            next: problem.next.map(|next| format!("{next}\n        {advice}")),
            ..problem
        })
    }
}
