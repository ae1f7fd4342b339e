//! Events on a terminal: a live line for each running step, and a lasting one when it ends.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::{Event, StepInfo, plain, to_stderr};

#[derive(Default)]
pub(super) struct Terminal {
    area: MultiProgress,
    running: RefCell<BTreeMap<usize, ProgressBar>>,
    count: RefCell<Option<ProgressBar>>,
}

impl Terminal {
    pub fn show(&self, event: &Event) {
        match event {
            Event::Started(step) => {
                let style = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}");
                let line = self.area.add(ProgressBar::new_spinner());
                line.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
                line.set_message(step.text.clone());
                line.enable_steady_tick(Duration::from_millis(120));
                self.running.borrow_mut().insert(step.id, line);
            }
            Event::Waiting { step, reason, .. } => {
                if let Some(line) = self.running.borrow().get(&step.id) {
                    line.set_message(format!("{}: {reason}", step.text));
                }
            }
            Event::Finished { step, seconds } => self.end(step, '✓', *seconds),
            Event::Failed { step, seconds } => self.end(step, '✗', *seconds),
            Event::Warning { .. } | Event::Error(_) | Event::Exit { .. } => {
                plain::line(event, false).into_iter().for_each(|line| self.print(&line));
            }
        }
    }

    /// A step that succeeds leaves no line behind.
    pub fn show_counted(&self, event: &Event, count: &str) {
        let first = || self.area.insert(0, ProgressBar::new_spinner());
        self.count.borrow_mut().get_or_insert_with(first).set_message(count.to_owned());
        match event {
            Event::Finished { step, .. } => self.clear(self.running.borrow_mut().remove(&step.id)),
            _ => self.show(event),
        }
    }

    pub fn end_count(&self, count: &str) {
        self.clear(self.count.take());
        self.print(count);
    }

    fn clear(&self, line: Option<ProgressBar>) {
        if let Some(line) = line {
            line.finish_and_clear();
            self.area.remove(&line);
        }
    }

    fn end(&self, step: &StepInfo, mark: char, seconds: f64) {
        self.clear(self.running.borrow_mut().remove(&step.id));
        let time = if seconds >= 1.0 { format!(" ({seconds:.1} s)") } else { String::new() };
        self.print(&format!("{mark} {}{time}", step.text));
    }

    fn print(&self, line: &str) {
        self.area.suspend(|| to_stderr(&format!("{line}\n")));
    }
}
