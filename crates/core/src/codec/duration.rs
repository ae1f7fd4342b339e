//! Durations as Go writes them: `1h30m`, `1.5s`, `0`.

use std::time::Duration;

use crate::{Problem, problem};

const SECOND: u128 = 1_000_000_000;

pub fn parse(text: &str) -> Result<Duration, Problem> {
    nanoseconds(text).map(Duration::from_nanos).ok_or_else(|| {
        problem!(Usage, "{text:?} is not a duration such as 90s, 10m or 24h")
            .detail("the largest unit is h, and a duration cannot be negative")
    })
}

fn nanoseconds(text: &str) -> Option<u64> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let digits = |text: &str| if text.is_empty() { Some(0) } else { text.parse::<u128>().ok() };
    let mut total: u128 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let scale = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3600 * SECOND,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
            return None;
        }
        // Later digits are below a nanosecond in every unit.
        let fraction = &fraction[..fraction.len().min(18)];
        let part = digits(fraction)? * scale / 10u128.pow(fraction.len() as u32);
        total = total.checked_add(digits(whole)?.checked_mul(scale)?)?.checked_add(part)?;
        if tail.is_empty() {
            // Go's durations are signed 64-bit numbers.
            return i64::try_from(total).ok().map(i64::unsigned_abs);
        }
        rest = tail;
    }
}

pub fn format(duration: Duration) -> String {
    let nanos = duration.as_nanos();
    let decimal = |value: u128, places: u32| {
        let scale = 10u128.pow(places);
        let text = format!("{}.{:02$}", value / scale, value % scale, places as usize);
        text.trim_end_matches('0').trim_end_matches('.').to_owned()
    };
    let seconds = decimal(nanos % (60 * SECOND), 9);
    match (nanos, duration.as_secs() / 3600, duration.as_secs() / 60 % 60) {
        (1..1_000, ..) => format!("{nanos}ns"),
        (1_000..1_000_000, ..) => format!("{}µs", decimal(nanos, 3)),
        (1_000_000..SECOND, ..) => format!("{}ms", decimal(nanos, 6)),
        (_, 0, 0) => format!("{seconds}s"),
        (_, 0, minutes) => format!("{minutes}m{seconds}s"),
        (_, hours, minutes) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_as_go_does() {
        for (text, canonical) in [
            ("0", "0s"),
            ("24h", "24h0m0s"),
            ("90s", "1m30s"),
            ("1.5h", "1h30m0s"),
            (".5s", "500ms"),
        ] {
            assert_eq!(format(parse(text).unwrap()), canonical);
        }
        for bad in ["", "5", "1d", "-1s", "s", ".s", "1.2.3s", "1h5", "9999999999h"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn what_is_written_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let duration = Duration::from_nanos(random.u64(..) >> random.u32(1..64));
            assert_eq!(parse(&format(duration)), Ok(duration));
        }
    }
}
