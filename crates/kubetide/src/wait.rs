//! Every wait has a deadline, shows what it is waiting for, and ends early on a permanent cause.

use std::time::Duration;

use kubetide_core::codec::duration;
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::ApiError;
use kubetide_drivers::cri::CriError;
use kubetide_drivers::etcd::EtcdError;
use tokio::time::{Instant, sleep};

use crate::output::{Activity, Progress};

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Why one attempt did not end the wait.
pub enum NotYet {
    Because(String),
    /// The server has said how long to wait.
    Later(String, Duration),
    Never(Problem),
}

impl From<ApiError> for NotYet {
    fn from(error: ApiError) -> Self {
        match error.retry_after() {
            _ if error.is_permanent() => Self::Never(error.into()),
            Some(pause) => Self::Later(error.to_string(), pause),
            None => Self::Because(error.to_string()),
        }
    }
}

impl From<EtcdError> for NotYet {
    fn from(error: EtcdError) -> Self {
        Self::Because(error.to_string())
    }
}

impl From<CriError> for NotYet {
    fn from(error: CriError) -> Self {
        Self::Because(error.to_string())
    }
}

impl From<Problem> for NotYet {
    fn from(problem: Problem) -> Self {
        Self::Never(problem)
    }
}

pub fn because<T>(reason: impl Into<String>) -> Result<T, NotYet> {
    Err(NotYet::Because(reason.into()))
}

/// Shows a wait as a step of its own.
pub async fn step<T>(
    progress: &Progress,
    kind: &'static str,
    phase: &'static str,
    text: &str,
    limit: Duration,
    attempt: impl AsyncFnMut() -> Result<T, NotYet>,
) -> Result<T, Problem> {
    let work = async |activity: &Activity<'_>| until(activity, limit, attempt).await;
    progress.step(kind, phase, text.into(), work).await
}

/// Repeats `attempt` until it succeeds. Pauses grow with the time already spent, so that a short
/// wait ends promptly and a long one burdens nobody.
pub async fn until<T>(
    activity: &Activity<'_>,
    limit: Duration,
    mut attempt: impl AsyncFnMut() -> Result<T, NotYet>,
) -> Result<T, Problem> {
    let started = Instant::now();
    loop {
        let (reason, least) = match attempt().await {
            Ok(value) => return Ok(value),
            Err(NotYet::Never(problem)) => return Err(problem),
            Err(NotYet::Because(reason)) => (reason, Duration::ZERO),
            Err(NotYet::Later(reason, pause)) => (reason, pause),
        };
        if started.elapsed() >= limit {
            return Err(problem!(
                Timeout,
                "gave up after {}: {reason}",
                duration::format(Duration::from_secs_f64(limit.as_secs_f64().ceil()))
            ));
        }
        activity.waiting(&reason);
        let least = least.min(limit.saturating_sub(started.elapsed()));
        sleep((started.elapsed() / 40).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).max(least)).await;
    }
}
