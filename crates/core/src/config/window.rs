//! The times at which `maintain` may restart or pause a component.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::{Time, Weekday};
use jiff::tz::Offset;

use crate::{Problem, problem};

const DAYS: [&str; 7] = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];

/// In UTC, so that it is the same on every host.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    /// On which it opens. Empty for every day.
    days: Vec<Weekday>,
    start: Time,
    end: Time,
}

impl Window {
    pub fn contains(&self, now: Timestamp) -> bool {
        let now = Offset::UTC.to_datetime(now);
        let opens_on = |day| self.days.is_empty() || self.days.contains(&day);
        let (has_opened, has_closed) = (now.time() >= self.start, now.time() >= self.end);
        if self.start < self.end {
            return opens_on(now.weekday()) && has_opened && !has_closed;
        }
        has_opened && opens_on(now.weekday()) || !has_closed && opens_on(now.weekday().previous())
    }
}

impl FromStr for Window {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let day = |word: &str| {
            let place = DAYS.iter().position(|day| day.eq_ignore_ascii_case(word))?;
            Weekday::from_monday_zero_offset(place as i8).ok()
        };
        let time = |text: &str| Time::strptime("%H:%M", text.trim().replace("24:00", "00:00")).ok();
        let read = || {
            let (days, hours) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
            let days = days.split([',', ' ']).filter(|word| !word.is_empty()).map(day);
            let (start, end) = hours.split_once('-')?;
            Some(Self { days: days.collect::<Option<_>>()?, start: time(start)?, end: time(end)? })
        };
        read().ok_or_else(|| {
            problem!(
                Usage,
                "{text:?} is not a window in UTC, such as 02:00-04:00 or Sat,Sun 22:00-04:00"
            )
        })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let days =
            Vec::from_iter(self.days.iter().map(|day| DAYS[day.to_monday_zero_offset() as usize]))
                .join(",");
        let [start, end] = [self.start, self.end].map(|time| time.strftime("%H:%M").to_string());
        f.write_str(format!("{days} {start}-{end}").trim_start())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_belongs_to_the_day_on_which_it_opens() {
        // The 7th is a Saturday.
        let is_open = |window: &str, time: &str| {
            window
                .parse::<Window>()
                .unwrap()
                .contains(format!("2026-03-{time}:00Z").parse().unwrap())
        };
        assert!(is_open("2:00-04:00", "09T02:00") && !is_open("02:00-04:00", "09T04:00"));
        assert!(is_open("Sat 22:00-04:00", "07T23:00") && is_open("Sat 22:00-04:00", "08T03:59"));
        assert!(!is_open("Sat 22:00-04:00", "07T03:00") && !is_open("Sat 22:00-04:00", "08T23:00"));
        assert!(is_open("sun 00:00-24:00", "08T23:59") && !is_open("sun 00:00-24:00", "09T00:00"));
        assert_eq!(
            "sat, Sun 2:00 - 4:30".parse::<Window>().unwrap().to_string(),
            "Sat,Sun 02:00-04:30"
        );
        for bad in ["night", "Mon-Fri 02:00-04:00", "02:00", "02:00-25:00", "02:00-04:00 CET"] {
            assert!(bad.parse::<Window>().is_err(), "{bad}");
        }
    }
}
