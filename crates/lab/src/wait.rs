//! Waiting for a condition.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// Asks until `probe` gives a value. An error counts as "not yet"; the last is shown on failure.
pub fn wait_for<T>(
    what: &str,
    deadline: Duration,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    let mut last_error = String::new();
    loop {
        match probe() {
            Ok(Some(value)) => return Ok(value),
            Ok(None) => {}
            Err(error) => last_error = format!("; last error: {error:#}"),
        }
        if start.elapsed() >= deadline {
            bail!("gave up after {deadline:?} waiting for {what}{last_error}");
        }
        // Quick things are seen quickly, and slow ones do not lose their cores to the probe.
        sleep((start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(500)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_retried_and_the_last_is_shown() {
        let mut answers = vec![Ok(Some(7)), Ok(None), Err(anyhow::anyhow!("early"))];
        assert_eq!(wait_for("it", Duration::MAX, || answers.pop().unwrap()).unwrap(), 7);
        let error = wait_for::<()>("it", Duration::ZERO, || bail!("refused")).unwrap_err();
        assert_eq!(error.to_string(), "gave up after 0ns waiting for it; last error: refused");
    }
}
